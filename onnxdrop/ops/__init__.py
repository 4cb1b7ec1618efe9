"""Typed builders for the custom operators' nodes. Each writes every attribute, as a model-local function needs."""

from onnxdrop.ops._dropout import dropout, dropout_apply, dropout_grad, dropout_mask, opset_import, seed
from onnxdrop.ops._window import Fragment, window_sparse, window_sparse_accumulate, window_sparse_grad

__all__ = [
    "Fragment",
    "dropout",
    "dropout_apply",
    "dropout_grad",
    "dropout_mask",
    "opset_import",
    "seed",
    "window_sparse",
    "window_sparse_accumulate",
    "window_sparse_grad",
]
