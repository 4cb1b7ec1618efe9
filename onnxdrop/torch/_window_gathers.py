"""WindowSparse's kernels from gathers and `bmm`, for the types and devices that have no native ones."""

from collections.abc import Iterator

import torch
from torch import Tensor

# The weights that are gathered at once, which bounds the memory.
_CHUNK = 2**24


def window_sparse(x: Tensor, w: Tensor, a: Tensor, c: Tensor, b: Tensor, height: int) -> Tensor:
    y = b[_rows(c, height)]
    for part, places in _chunks(a, c, height, x.shape[1], w.shape[1]):
        y[part] = torch.baddbmm(y[part, :, None], w.take(places), x[part, :, None])[:, :, 0]
    return y


def window_sparse_grad(dy: Tensor, w: Tensor, a: Tensor, c: Tensor, width: int) -> Tensor:
    dx = dy.new_empty(len(dy), width)
    for part, places in _chunks(a, c, dy.shape[1], width, w.shape[1]):
        dx[part] = torch.bmm(dy[part, None], w.take(places))[:, 0]
    return dx


def window_parameter_grads(x: Tensor, dy: Tensor, a: Tensor, c: Tensor, *shape: int) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(x.dtype, torch.float32)
    dw, db = x.new_zeros(shape, dtype=wide), x.new_zeros(shape[0], dtype=wide)
    for part, places in _chunks(a, c, dy.shape[1], x.shape[1], shape[1]):
        dw.view(-1).index_add_(0, places.view(-1), (dy[part, :, None].to(wide) * x[part, None]).reshape(-1))
    db.index_add_(0, _rows(c, dy.shape[1]).view(-1), dy.reshape(-1).to(wide))
    return dw.to(x.dtype), db.to(x.dtype)


def _rows(c: Tensor, height: int) -> Tensor:
    return c[:, None] + torch.arange(height, device=c.device)


def _chunks(a: Tensor, c: Tensor, height: int, width: int, columns: int) -> Iterator[tuple[slice, Tensor]]:
    """Parts of the batch, each with its windows' places in the flattened weights: [examples, height, width]."""
    size = max(1, _CHUNK // max(1, height * width))
    for first in range(0, len(a), size):
        part = slice(first, first + size)
        yield part, _rows(c[part], height)[:, :, None] * columns + _rows(a[part], width)[:, None]
