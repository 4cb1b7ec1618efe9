"""The three WindowSparse operators in PyTorch. Each one's gradients are the others, so derivatives of any order work.

`a` and `c` are the input and output starts. On the CPU the native kernels do the work, and elsewhere gathers and `bmm`.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from onnxdrop.errors import InputError
from onnxdrop.runtime import window as native

NATIVE_DTYPES = (torch.float32, torch.float64, torch.float16)
# The weights that are gathered at once, which bounds the memory of the path without native kernels.
_CHUNK = 2**24


@torch.library.custom_op("onnxdrop::window_sparse", mutates_args=())
def forward(x: Tensor, w: Tensor, a: Tensor, c: Tensor, b: Tensor, height: int) -> Tensor:
    _check_starts("input_start", a, w.shape[1] - x.shape[1])
    _check_starts("output_start", c, w.shape[0] - height)
    if _is_native(w):
        return torch.from_numpy(native.forward(*_arrays(x, w, a, c, b), height=height, threads=torch.get_num_threads()))
    y = b[_rows(c, height)]
    for part, places in _chunks(a, c, height, x.shape[1], w.shape[1]):
        y[part] = torch.baddbmm(y[part, :, None], w.take(places), x[part, :, None])[:, :, 0]
    return y


@torch.library.custom_op("onnxdrop::window_sparse_grad", mutates_args=())
def grad(dy: Tensor, w: Tensor, a: Tensor, c: Tensor, width: int) -> Tensor:
    if _is_native(w):
        return torch.from_numpy(native.grad(*_arrays(dy, w, a, c), width=width, threads=torch.get_num_threads()))
    dx = dy.new_empty(len(dy), width)
    for part, places in _chunks(a, c, dy.shape[1], width, w.shape[1]):
        dx[part] = torch.bmm(dy[part, None], w.take(places))[:, 0]
    return dx


@torch.library.custom_op("onnxdrop::window_sparse_parameter_grads", mutates_args=())
def parameter_grads(x: Tensor, dy: Tensor, a: Tensor, c: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    if _is_native(x):
        dw, db = x.new_zeros(rows, columns), x.new_zeros(rows)
        native.accumulate(*_arrays(dw, db, x, dy, a, c), threads=torch.get_num_threads())
        return dw, db
    wide = torch.promote_types(x.dtype, torch.float32)
    dw, db = x.new_zeros(rows, columns, dtype=wide), x.new_zeros(rows, dtype=wide)
    for part, places in _chunks(a, c, dy.shape[1], x.shape[1], columns):
        dw.view(-1).index_add_(0, places.view(-1), (dy[part, :, None].to(wide) * x[part, None]).reshape(-1))
    db.index_add_(0, _rows(c, dy.shape[1]).view(-1), dy.reshape(-1).to(wide))
    return dw.to(x.dtype), db.to(x.dtype)


def _is_native(tensor: Tensor) -> bool:
    return tensor.device.type == "cpu" and tensor.dtype in NATIVE_DTYPES


def _arrays(*tensors: Tensor) -> list[Any]:
    return [tensor.numpy(force=True) for tensor in tensors]


def _check_starts(name: str, starts: Tensor, highest: int) -> None:
    outside = (starts < 0) | (starts > highest)
    if outside.any():
        row = int(outside.nonzero()[0])
        raise InputError(f"{name} must be from 0 to {highest}, but is {int(starts[row])} in row {row}.")


def _rows(c: Tensor, height: int) -> Tensor:
    return c[:, None] + torch.arange(height, device=c.device)


def _chunks(a: Tensor, c: Tensor, height: int, width: int, columns: int) -> Iterator[tuple[slice, Tensor]]:
    """Parts of the batch, each with its windows' places in the flattened weights: [examples, height, width]."""
    size = max(1, _CHUNK // max(1, height * width))
    for first in range(0, len(a), size):
        part = slice(first, first + size)
        yield part, _rows(c[part], height)[:, :, None] * columns + _rows(a[part], width)[:, None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:4])


def _backward_of_forward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, w, a, c = ctx.saved_tensors
    needs_x, needs_w, _, _, needs_b, _ = ctx.needs_input_grad
    dw, db = parameter_grads(x, dy, a, c, *w.shape) if needs_w or needs_b else (None, None)
    return grad(dy, w, a, c, x.shape[1]) if needs_x else None, dw, None, None, db, None


def _backward_of_grad(ctx: Any, x: Tensor) -> tuple[Tensor | None, ...]:
    dy, w, a, c = ctx.saved_tensors
    dw, _ = parameter_grads(x, dy, a, c, *w.shape)
    return forward(x, w, a, c, w.new_zeros(len(w)), dy.shape[1]), dw, None, None, None


def _backward_of_parameter_grads(ctx: Any, w: Tensor, b: Tensor) -> tuple[Tensor | None, ...]:
    x, dy, a, c = ctx.saved_tensors
    return grad(dy, w, a, c, x.shape[1]), forward(x, w, a, c, b, dy.shape[1]), None, None, None, None


forward.register_fake(lambda x, w, a, c, b, height: x.new_empty(x.shape[0], height))
grad.register_fake(lambda dy, w, a, c, width: dy.new_empty(dy.shape[0], width))
parameter_grads.register_fake(lambda x, dy, a, c, rows, columns: (x.new_empty(rows, columns), x.new_empty(rows)))
forward.register_autograd(_backward_of_forward, setup_context=_save)
grad.register_autograd(_backward_of_grad, setup_context=_save)
parameter_grads.register_autograd(_backward_of_parameter_grads, setup_context=_save)
