"""Typed builders for the custom operators' nodes. Each writes every attribute, as a model-local function needs."""

from onnxdrop.ops._dropout import dropout, dropout_apply, dropout_grad, dropout_mask, opset_import, seed

__all__ = ["dropout", "dropout_apply", "dropout_grad", "dropout_mask", "opset_import", "seed"]
