"""Dropout for PyTorch whose backward pass recomputes the mask."""

import contextlib
import functools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from onnx import NodeProto, TensorProto, helper

from onnxdrop import ops, schema
from onnxdrop.errors import InputError, OptionError
from onnxdrop.runtime.eager import Buffer, run_node
from onnxdrop.torch._export import export_node

_FLOATS = {
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
}
_TYPES = {**_FLOATS, torch.int64: TensorProto.INT64, torch.bool: TensorProto.BOOL}


class Dropout(torch.nn.Module):
    """Like `torch.nn.Dropout`, but keeps 32 bytes of keys for the backward pass instead of a mask.

    `variant` is "inverted", "classic" or "alpha". One draw is shared along `shared_axes`: (2, 3) drops the channels of
    images. Both of PyTorch's ONNX exporters write the operator `ai.onnxdrop.Dropout`, inactive in eval mode.
    """

    def __init__(self, p: float = 0.5, *, variant: str = "inverted", shared_axes: Sequence[int] = ()) -> None:
        super().__init__()
        self.p = _checked_rate(p)
        self.variant = variant
        node = ops.dropout("x", "ratio", "keys", "active", "y", variant=variant, shared_axes=shared_axes)
        self.shared_axes = tuple(helper.get_node_attr_value(node, schema.SHARED_AXES))

    def forward(self, x: torch.Tensor, keys: torch.Tensor | None = None) -> torch.Tensor:
        """`keys`, int64 [R, 4], fixes the masks of R equal parts of axis 0. Otherwise PyTorch draws one key."""
        if x.dtype not in _FLOATS:
            raise InputError(f"Dropout takes float32, float64, float16 or bfloat16, but got {x.dtype}.")
        if keys is not None and keys.dtype != torch.int64:
            raise InputError(f"keys must be int64, but is {keys.dtype}.")
        if torch.onnx.is_in_onnx_export():
            return self._exported(x, keys)
        if not self.training and self.variant != "classic":
            return x
        if keys is None:
            # Eval mode draws nothing, and so must leave the generator alone.
            keys = torch.randint(2**62, (1, 4), device=x.device) if self.training else torch.zeros(1, 4).long()
        y: torch.Tensor = _dropout(x, keys, self.p, self.training, self.variant, list(self.shared_axes), False)
        return y

    def extra_repr(self) -> str:
        return f"p={self.p}, variant={self.variant!r}, shared_axes={self.shared_axes}"

    def _exported(self, x: torch.Tensor, keys: torch.Tensor | None) -> torch.Tensor:
        if keys is None:
            # Exporters merge equal nodes that they do not know to be random, so all calls may end up with one Seed.
            # RandomUniform tells them apart. It would not do alone: it repeats itself in each new session.
            seed = export_node(schema.DOMAIN, schema.SEED, [], {"seed": -1}, x.new_zeros((), dtype=torch.int64))
            keys = torch.cat([seed.reshape(1, 1), (torch.rand(1, 3, device=x.device) * 2**24).long()], dim=1)
        attributes = {
            schema.SITE: 0,
            schema.BATCH_AXIS: 0,
            schema.SHARED_AXES: list(self.shared_axes),
            schema.VARIANT: schema.VARIANTS.index(self.variant),
        }
        ratio, active = torch.tensor(_checked_rate(self.p), dtype=torch.float32), torch.tensor(self.training)
        return export_node(schema.DOMAIN, schema.DROPOUT, [x, ratio, keys, active], attributes, x)


@torch.library.custom_op("onnxdrop::dropout", mutates_args=())
def _dropout(
    x: torch.Tensor, keys: torch.Tensor, p: float, active: bool, variant: str, shared_axes: list[int], gradient: bool
) -> torch.Tensor:
    if x.device.type not in ("cpu", "cuda"):
        raise InputError(f"Dropout runs on the CPU and on CUDA, but its input is on {x.device}.")
    y = x.new_empty(x.shape)
    if x.numel():
        ratio, switch = _scalars(p, active, x.device)
        inputs = [x.contiguous(), ratio, keys.to(x.device).contiguous(), switch]
        # onnxruntime makes the tensor's GPU the current one, and does not go back.
        with torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext():
            run_node(
                _node(gradient, variant, tuple(shared_axes)),
                [_buffer(tensor) for tensor in inputs],
                [_buffer(y)],
                threads=torch.get_num_threads(),
                stream=torch.cuda.current_stream(x.device).cuda_stream if x.is_cuda else 0,
            )
    return y


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _, keys, *ctx.settings, _ = inputs
    ctx.save_for_backward(keys)


def _backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """DropoutGrad is the gradient of Dropout, and of itself."""
    return _dropout(dy, *ctx.saved_tensors, *ctx.settings, True), *[None] * 6


_dropout.register_autograd(_backward, setup_context=_remember)
_dropout.register_fake(lambda x, *_: x.new_empty(x.shape))


@functools.cache
def _node(gradient: bool, variant: str, shared_axes: tuple[int, ...]) -> NodeProto:
    build = ops.dropout_grad if gradient else ops.dropout
    return build("x", "ratio", "keys", "active", "y", variant=variant, shared_axes=shared_axes)


@functools.lru_cache(maxsize=64)
def _scalars(p: float, active: bool, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.tensor(_checked_rate(p), dtype=torch.float32, device=device), torch.tensor(active, device=device)


def _buffer(tensor: torch.Tensor) -> Buffer:
    return Buffer(
        tensor.data_ptr(), tensor.shape, _TYPES[tensor.dtype], tensor.device.index if tensor.is_cuda else None
    )


def _checked_rate(p: float) -> float:
    if not isinstance(p, numbers.Real) or not 0 <= p < 1 or np.float32(p) == 1:
        raise OptionError(f"p must be at least 0 and below 1, but is {p!r}.")
    return float(p)
