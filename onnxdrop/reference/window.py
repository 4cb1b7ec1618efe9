"""The operators of `ai.onnxdrop.sparse`. Sums are taken in float64 and rounded once; kernels come close."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxdrop.errors import InputError

Tensor = NDArray[Any]


def window_sparse(
    x: Tensor, w: Tensor, input_start: Tensor, output_start: Tensor, b: Tensor, *, output_window: int
) -> Tensor:
    """Y[n, j] = B[c + j] + sum over i of W[c + j, a + i] * X[n, i]"""
    _check_matrices(X=x, W=w)
    _check_shape("B", b, w.shape[:1])
    windows = list(_windows(w, len(x), input_start, x.shape[1], output_start, output_window))
    y = np.empty((len(x), output_window), np.float64)
    for n, (rows, columns) in enumerate(windows):
        y[n] = b[rows] + w[rows, columns].astype(np.float64) @ x[n]
    return y.astype(x.dtype)


def window_sparse_grad(
    dy: Tensor, w: Tensor, input_start: Tensor, output_start: Tensor, *, input_window: int
) -> Tensor:
    """dX[n, i] = sum over j of W[c + j, a + i] * dY[n, j]"""
    _check_matrices(dY=dy, W=w)
    windows = list(_windows(w, len(dy), input_start, input_window, output_start, dy.shape[1]))
    dx = np.empty((len(dy), input_window), np.float64)
    for n, (rows, columns) in enumerate(windows):
        dx[n] = dy[n] @ w[rows, columns].astype(np.float64)
    return dx.astype(dy.dtype)


def window_sparse_accumulate(
    w: Tensor, b: Tensor, x: Tensor, dy: Tensor, input_start: Tensor, output_start: Tensor, scale: Tensor, after: Tensor
) -> tuple[Tensor, Tensor]:
    """W[c + j, a + i] += scale * dY[n, j] * X[n, i] and B[c + j] += scale * dY[n, j], on copies."""
    _check_matrices(W=w, X=x, dY=dy)
    _check_shape("B", b, w.shape[:1])
    _check_shape("dY", dy, (len(x), dy.shape[1]))
    if np.size(scale) != 1:
        raise InputError(f"scale must hold one value, but has the shape {list(np.shape(scale))}.")
    steps = np.asarray(scale, np.float64).reshape(()) * dy.astype(np.float64)
    new_w, new_b = w.astype(np.float64), b.astype(np.float64)
    for n, (rows, columns) in enumerate(_windows(w, len(x), input_start, x.shape[1], output_start, dy.shape[1])):
        new_w[rows, columns] += np.outer(steps[n], x[n])
        new_b[rows] += steps[n]
    return new_w.astype(w.dtype), new_b.astype(b.dtype)


def _windows(
    w: Tensor, batch: int, input_start: Tensor, width: int, output_start: Tensor, height: int
) -> Iterator[tuple[slice, slice]]:
    """The rows and the columns of each example's window."""
    for side, starts, window, size in (
        ("input", input_start, width, w.shape[1]),
        ("output", output_start, height, w.shape[0]),
    ):
        _check_shape(f"{side}_start", starts, (batch,))
        if not 0 <= window <= size:
            raise InputError(f"the {side} window must be from 0 to {size} for W {list(w.shape)}, but is {window}.")
        for n, start in enumerate(starts.tolist()):
            if not 0 <= start <= size - window:
                raise InputError(f"{side}_start must be from 0 to {size - window}, but is {start} in row {n}.")
    for a, c in zip(input_start.tolist(), output_start.tolist(), strict=True):
        yield slice(c, c + height), slice(a, a + width)


def _check_matrices(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.ndim != 2:
            raise InputError(f"{name} must have two axes, but has the shape {list(tensor.shape)}.")


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise InputError(f"{name} must have the shape {list(shape)}, but has {list(tensor.shape)}.")
