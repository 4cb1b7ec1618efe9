"""The operator `onnxdrop::dropout`, which is Dropout or, with `gradient`, DropoutGrad.

DropoutGrad is diagonal, so it is every derivative of both, in either direction. It needs only the keys.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onnxdrop.torch import _kernels
from onnxdrop.torch._operator import Operator, batch_first


def _derivative(saved: Sequence[Tensor], settings: Sequence[Any], given: Sequence[Tensor]) -> Tensor:
    result: Tensor = dropout(given[0], *saved, *settings[:-1], True)
    return result


def _batched(
    info: Any,
    axes: Sequence[int | None],
    x: Tensor,
    keys: Tensor,
    p: float,
    active: bool,
    variant: str,
    shared_axes: Sequence[int] | None,
    gradient: bool,
) -> tuple[Tensor, int]:
    """Each slice gets the mask that it would get alone, as one or more parts of the whole batch."""
    x, keys = batch_first(x, axes[0], info.batch_size), batch_first(keys, axes[1], info.batch_size)
    if keys.shape[1] == 1:
        parts, shared_axes = x, shared_axes and [axis + 1 if axis >= 0 else axis for axis in shared_axes]
    else:
        parts = x.flatten(0, 1)
    return dropout(parts, keys.flatten(0, 1), p, active, variant, shared_axes, gradient).view(x.shape), 0


dropout: Operator = Operator(
    "dropout(Tensor x, Tensor keys, float p, bool active, str variant, int[]? shared_axes, bool gradient) -> Tensor",
    kernel=_kernels.dropout,
    fake=lambda x, *_: torch.empty_like(x),
    saved=slice(1, 2),
    backward=lambda saved, settings, needed, given: (_derivative(saved, settings, given), None),
    jvp=_derivative,
    batched=_batched,
)
