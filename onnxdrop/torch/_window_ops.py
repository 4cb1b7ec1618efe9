"""The three WindowSparse operators in PyTorch. Each one's derivatives are the three again, so any order works.

`a` and `c` are the input and output starts.
"""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from onnxdrop.errors import InputError
from onnxdrop.runtime.library import find_library
from onnxdrop.torch import _kernels, _window_gathers
from onnxdrop.torch._operator import Operator, Results, batch_first

Saved = Sequence[Tensor]
Given = Sequence[Any]
"""Gradients or tangents, with None for zero."""


def _forward(x: Tensor, w: Tensor, a: Tensor, c: Tensor, b: Tensor, height: int) -> Results:
    _check_fit(a, c, [x, w, b], expected=[(len(a), x.shape[-1]), (len(b), w.shape[-1]), (len(w),)])
    # The CPU's kernels check the starts. Here the host waits for them, which a graph that is being captured cannot.
    if not (_is_native(w) and (w.is_cpu or torch.cuda.is_current_stream_capturing())):
        _check_starts("input_start", a, w.shape[1] - x.shape[1])
        _check_starts("output_start", c, w.shape[0] - height)
    return _backend(w).window_sparse(x, w, a, c, b, height)


def _grad(dy: Tensor, w: Tensor, a: Tensor, c: Tensor, width: int) -> Results:
    _check_fit(a, c, [dy, w], expected=[(len(a), dy.shape[-1]), (len(w), w.shape[-1])])
    return _backend(w).window_sparse_grad(dy, w, a, c, width)


def _parameter_grads(x: Tensor, dy: Tensor, a: Tensor, c: Tensor, rows: int, columns: int) -> Results:
    _check_fit(a, c, [x, dy], expected=[(len(a), x.shape[-1]), (len(a), dy.shape[-1])])
    return _backend(x).window_parameter_grads(x, dy, a, c, rows, columns)


def _backend(tensor: Tensor) -> ModuleType:
    return _kernels if _is_native(tensor) else _window_gathers


def _is_native(tensor: Tensor) -> bool:
    return tensor.dtype in _kernels.WINDOW_FLOATS and (tensor.is_cpu or (tensor.is_cuda and _has_cuda_library()))


@functools.cache
def _has_cuda_library() -> bool:
    return find_library("cuda") is not None


def _check_fit(a: Tensor, c: Tensor, values: list[Tensor], expected: list[tuple[int, ...]]) -> None:
    """The kernels get only addresses. A bias or a tangent of another size or type would lead them outside it."""
    tensors, shapes = [*values, a, c], [*expected, (len(a),), (len(a),)]
    fit = all(each.shape == shape and each.device == a.device for each, shape in zip(tensors, shapes, strict=True))
    if not fit or any(each.dtype != values[0].dtype for each in values):
        found = "; ".join(f"{each.dtype} {list(each.shape)} on {each.device}" for each in tensors)
        raise InputError(f"WindowSparse's values and starts must agree in size, type and device, but are: {found}.")


def _check_starts(name: str, starts: Tensor, highest: int) -> None:
    outside = (starts < 0) | (starts > highest)
    if outside.any():
        row = int(outside.nonzero()[0])
        raise InputError(f"{name} must be from 0 to {highest}, but is {int(starts[row])} in row {row}.")


def _without_bias(x: Tensor, w: Tensor, a: Tensor, c: Tensor, height: int) -> Results:
    return forward(x, w, a, c, w.new_zeros(w.shape[0]), height)


def _sum(*terms: Tensor | None) -> Results:
    present = [term for term in terms if term is not None]
    return functools.reduce(torch.add, present) if present else None


def _backward_of_forward(saved: Saved, settings: Any, needed: Sequence[bool], given: Given) -> Given:
    (x, w, a, c), (dy,) = saved, given
    dw, db = parameter_grads(x, dy, a, c, *w.shape) if needed[1] or needed[4] else (None, None)
    return grad(dy, w, a, c, x.shape[1]) if needed[0] else None, dw, None, None, db


def _backward_of_grad(saved: Saved, settings: Any, needed: Sequence[bool], given: Given) -> Given:
    (dy, w, a, c), (x,) = saved, given
    dw = parameter_grads(x, dy, a, c, *w.shape)[0] if needed[1] else None
    return _without_bias(x, w, a, c, dy.shape[1]) if needed[0] else None, dw, None, None


def _backward_of_parameter_grads(saved: Saved, settings: Any, needed: Sequence[bool], given: Given) -> Given:
    (x, dy, a, c), (w, b) = saved, given
    w = x.new_zeros(settings) if w is None else w
    b = x.new_zeros(settings[0]) if b is None else b
    dx = grad(dy, w, a, c, x.shape[1]) if needed[0] else None
    return dx, forward(x, w, a, c, b, dy.shape[1]) if needed[1] else None, None, None


def _jvp_of_forward(saved: Saved, settings: Any, given: Given) -> Results:
    (x, w, a, c), (tangent_x, tangent_w, _, _, tangent_b), (height,) = saved, given, settings
    return _sum(
        None if tangent_x is None else _without_bias(tangent_x, w, a, c, height),
        None if tangent_w is None else _without_bias(x, tangent_w, a, c, height),
        None if tangent_b is None else tangent_b[c[:, None] + torch.arange(height, device=c.device)],
    )


def _jvp_of_grad(saved: Saved, settings: Any, given: Given) -> Results:
    (dy, w, a, c), (tangent_dy, tangent_w, _, _) = saved, given
    return _sum(
        None if tangent_dy is None else grad(tangent_dy, w, a, c, *settings),
        None if tangent_w is None else grad(dy, tangent_w, a, c, *settings),
    )


def _jvp_of_parameter_grads(saved: Saved, settings: Any, given: Given) -> Results:
    (x, dy, a, c), (tangent_x, tangent_dy, _, _) = saved, given
    from_x = None if tangent_x is None else parameter_grads(tangent_x, dy, a, c, *settings)[0]
    if tangent_dy is None:
        return from_x, x.new_zeros(settings[0])
    dw, db = parameter_grads(x, tangent_dy, a, c, *settings)
    return _sum(from_x, dw), db


def _slice_by_slice(operator: Operator, size: int, axes: Sequence[int | None], arguments: Sequence[Any]) -> Results:
    results = []
    for index in range(size):
        pairs = zip(arguments, axes, strict=True)
        results.append(operator(*(each if axis is None else each.select(axis, index) for each, axis in pairs)))
    if isinstance(results[0], Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results, strict=True))), (0, 0)


def _as_more_examples(operator: Operator, size: int, axes: Sequence[int | None], arguments: Sequence[Any]) -> Results:
    """Slices that have the same weights and bias make one batch."""
    by_example = (0, 2, 3)
    if any(axis is not None for place, axis in enumerate(axes) if place not in by_example):
        return _slice_by_slice(operator, size, axes, arguments)
    stacked = {place: batch_first(arguments[place], axes[place], size) for place in by_example}
    joined = [stacked[place].flatten(0, 1) if place in stacked else each for place, each in enumerate(arguments)]
    return operator(*joined).unflatten(0, stacked[0].shape[:2]), 0


forward: Operator = Operator(
    "window_sparse(Tensor x, Tensor w, Tensor a, Tensor c, Tensor b, SymInt height) -> Tensor",
    kernel=_forward,
    fake=lambda x, w, a, c, b, height: x.new_empty(x.shape[0], height),
    saved=slice(4),
    backward=_backward_of_forward,
    jvp=_jvp_of_forward,
    batched=lambda info, axes, *arguments: _as_more_examples(forward, info.batch_size, axes, arguments),
)
grad: Operator = Operator(
    "window_sparse_grad(Tensor dy, Tensor w, Tensor a, Tensor c, SymInt width) -> Tensor",
    kernel=_grad,
    fake=lambda dy, w, a, c, width: dy.new_empty(dy.shape[0], width),
    saved=slice(4),
    backward=_backward_of_grad,
    jvp=_jvp_of_grad,
    batched=lambda info, axes, *arguments: _as_more_examples(grad, info.batch_size, axes, arguments),
)
parameter_grads: Operator = Operator(
    "window_sparse_parameter_grads(Tensor x, Tensor dy, Tensor a, Tensor c, SymInt rows, SymInt columns)"
    " -> (Tensor, Tensor)",
    kernel=_parameter_grads,
    fake=lambda x, dy, a, c, rows, columns: (x.new_empty(rows, columns), x.new_empty(rows)),
    saved=slice(4),
    backward=_backward_of_parameter_grads,
    jvp=_jvp_of_parameter_grads,
    batched=lambda info, axes, *arguments: _slice_by_slice(parameter_grads, info.batch_size, axes, arguments),
)
