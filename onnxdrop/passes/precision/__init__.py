"""Run a model's large products in 8 bits or in half precision. Its inputs, outputs and dropout masks stay the same."""

from collections.abc import Collection

from onnxdrop import model_io
from onnxdrop.passes.precision.conv import FusedLayers, can_fuse
from onnxdrop.passes.precision.float16 import to_float16
from onnxdrop.passes.precision.int8 import to_int8
from onnxdrop.passes.precision.rewrite import Rewrite

__all__ = ["with_fused_layers", "with_precision"]


def with_precision(
    model: model_io.Model, precision: str, portable: bool = False, spared: Collection[str] = ()
) -> tuple[model_io.Model, int]:
    """A new model, and the number of its products that were changed.

    Args:
        precision: "int8" or "float16".
        portable: write the form that suits any processor, and not the fastest for this one. Both round alike.
        spared: the weights of products and convolutions that are not to run in 8 bits.
    """
    if precision not in ("int8", "float16"):
        raise ValueError(f"precision must be 'int8' or 'float16', but is {precision!r}.")
    rewrite = Rewrite(model, precision)
    changed = to_int8(rewrite, portable, spared) if precision == "int8" else to_float16(rewrite)
    return (rewrite.finished(), changed) if changed else (model.copy(), 0)


def with_fused_layers(model: model_io.Model) -> model_io.Model:
    """The model with its sampled convolutions on onnxdrop's float32 kernels, which only a CPU has."""
    if not can_fuse(model.proto):
        return model
    rewrite = Rewrite(model, "fused")
    rewrite.infer_shapes()
    rewrite.each_graph(FusedLayers(rewrite, lambda *_: False).convert)
    return rewrite.finished()
