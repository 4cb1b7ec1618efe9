"""PyTorch modules that train with autograd and export to the custom operators."""

from onnxdrop.extras import require

require("torch", "torch", "onnxdrop.torch")

from onnxdrop.torch._dropout import Dropout  # noqa: E402
from onnxdrop.torch._replace import replace_dropout  # noqa: E402
from onnxdrop.torch._window import WindowSparse  # noqa: E402

__all__ = ["Dropout", "WindowSparse", "replace_dropout"]
