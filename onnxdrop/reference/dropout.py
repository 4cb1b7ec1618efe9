"""The operators of `ai.onnxdrop`. Attributes have their stored form: `variant` is 0, 1 or 2."""

import math
from collections.abc import Sequence
from typing import Any, Final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from onnxdrop.errors import InputError
from onnxdrop.reference.philox import part_keys, philox

INVERTED: Final = 0
CLASSIC: Final = 1
ALPHA: Final = 2
# Minus the value at which SELU saturates.
SELU_FLOOR: Final = 1.7580993408473766

Tensor = NDArray[Any]


def threshold(ratio: float) -> int:
    """An element is kept when its 16-bit draw is at least this."""
    return min(int(np.rint(_checked_ratio(ratio) * np.float32(65536))), 65535)


def keep_mask(
    shape: Sequence[int],
    ratio: float,
    keys: ArrayLike,
    *,
    site: int = 0,
    batch_axis: int = 0,
    shared_axes: Sequence[int] = (),
) -> NDArray[np.bool_]:
    """True for each element that a tensor of this shape keeps."""
    keys = np.asarray(keys)
    if keys.ndim != 2 or keys.shape[1] != 4:
        raise InputError(f"keys must have the shape [R, 4], but has {list(keys.shape)}.")
    shared = {_axis("shared_axes", axis, shape) for axis in shared_axes}
    axis, part = _split(shape, len(keys), batch_axis)
    if len(keys) > 1 and axis in shared:
        raise InputError(f"batch_axis {batch_axis} cannot be shared when there are {len(keys)} keys.")
    least = threshold(ratio)
    if math.prod(shape) == 0:
        return np.zeros(shape, np.bool_)

    drawn = tuple(1 if index in shared else size for index, size in enumerate(part))
    *leading, planes, rows, width = (1, 1, 1, *drawn)
    c3, c2, c1, c0 = np.ogrid[: math.prod(leading), :planes, :rows, : -(-width // 8)]
    key = [word.reshape(-1, 1, 1, 1, 1) for word in part_keys(keys, site)]
    words = np.stack(philox((c0, c1, c2, c3), key), axis=-1)  # [R, leading, planes, rows, blocks, 4]
    draws = words.astype("<u4").view("<u2").reshape(*words.shape[:-2], -1)[..., :width]
    kept = (draws >= least).reshape(len(keys), *drawn)
    return _join(np.broadcast_to(kept, (len(keys), *part)), axis, shape)


def dropout(x: Tensor, ratio: float, keys: ArrayLike, active: bool, *, variant: int = 0, **where: Any) -> Tensor:
    """`where` holds site, batch_axis and shared_axes, here and below."""
    return _scaled(x, keep_mask(x.shape, ratio, keys, **where), ratio, active, variant, shift=True)


def dropout_grad(dy: Tensor, ratio: float, keys: ArrayLike, active: bool, *, variant: int = 0, **where: Any) -> Tensor:
    return _scaled(dy, keep_mask(dy.shape, ratio, keys, **where), ratio, active, variant, shift=False)


def dropout_mask(x: Tensor, ratio: float, keys: ArrayLike, active: bool, *, variant: int = 0, **where: Any) -> Tensor:
    kept = keep_mask(x.shape, ratio, keys, **where) | (not active)
    count = len(np.asarray(keys))
    axis, part = _split(x.shape, count, where.get("batch_axis", 0))
    if x.size == 0:
        return np.zeros((count, 0), np.uint8)
    parts = np.moveaxis(kept.reshape(*part[:axis], count, *part[axis:]), axis, 0)
    return np.packbits(parts.reshape(count, -1), axis=1, bitorder="little")


def dropout_apply(x: Tensor, ratio: float, mask: Tensor, active: bool, *, variant: int = 0, **where: Any) -> Tensor:
    if mask.ndim != 2:
        raise InputError(f"mask must have the shape [R, bytes], but has {list(mask.shape)}.")
    axis, part = _split(x.shape, len(mask), where.get("batch_axis", 0))
    size = math.prod(part)
    if mask.shape[1] != -(-size // 8):
        raise InputError(f"mask must have the shape {[len(mask), -(-size // 8)]}, but has {list(mask.shape)}.")
    parts = np.unpackbits(mask, axis=1, count=size, bitorder="little").astype(np.bool_)
    return _scaled(x, _join(parts.reshape(len(mask), *part), axis, x.shape), ratio, active, variant, shift=False)


def _scaled(x: Tensor, kept: NDArray[np.bool_], ratio: float, active: bool, variant: int, *, shift: bool) -> Tensor:
    if variant not in (INVERTED, CLASSIC, ALPHA):
        raise InputError(f"variant must be 0 (inverted), 1 (classic) or 2 (alpha), but is {variant}.")
    # Every step below is one correctly rounded operation in this type.
    real: Any = np.float64 if x.dtype == np.float64 else np.float32
    p, one = real(_checked_ratio(ratio)), real(1)
    with np.errstate(all="ignore"):
        y = x.astype(real)
        if not active:
            y = y * (one - p if variant == CLASSIC else one)
        elif variant == ALPHA:
            floor = real(SELU_FLOOR)
            scale = one / np.sqrt((floor * floor * p + one) * (one - p))
            y = y * np.where(kept, scale, real(0))
            if shift:
                y = y + np.where(kept, floor * scale * p, floor * scale * (p - one))
        else:
            y = y * np.where(kept, one if variant == CLASSIC else one / (one - p), real(0))
        return np.asarray(y).astype(x.dtype)


def _checked_ratio(ratio: float) -> np.float32:
    value = np.float32(ratio)
    if not 0 <= value < 1:
        raise InputError(f"ratio must be at least 0 and below 1, but is {ratio}.")
    return value


def _axis(what: str, axis: int, shape: Sequence[int]) -> int:
    if not -len(shape) <= axis < len(shape):
        raise InputError(f"{what} names axis {axis}, but the tensor has the shape {list(shape)}.")
    return axis % len(shape)


def _split(shape: Sequence[int], count: int, batch_axis: int) -> tuple[int, tuple[int, ...]]:
    """The batch axis, and the shape of one of `count` parts."""
    if count == 1 or (count == 0 and math.prod(shape) == 0):
        return 0, tuple(shape)
    axis = _axis("batch_axis", batch_axis, shape)
    if count == 0 or shape[axis] % count:
        raise InputError(f"axis {batch_axis} of the shape {list(shape)} cannot be split into {count} equal parts.")
    return axis, (*shape[:axis], shape[axis] // count, *shape[axis + 1 :])


def _join(parts: NDArray[np.bool_], axis: int, shape: Sequence[int]) -> NDArray[np.bool_]:
    """[R, *part] -> shape"""
    return np.moveaxis(parts, 0, axis).reshape(shape)
