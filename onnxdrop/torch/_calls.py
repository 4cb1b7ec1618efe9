"""Keeping in an ONNX export the dropout that a module calls as a function.

In eval mode PyTorch's exporters write nothing of such a call. So while a module that has one is exported, the calls
are diverted to onnxdrop's operator. At any other time they stay PyTorch's.
"""

from collections.abc import Callable
from typing import Any, Final

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from onnxdrop.torch._attention import scaled_dot_product_attention
from onnxdrop.torch._dropout import channel_axes, drop
from onnxdrop.torch._export import is_exporting

# Each function's variant, and the axes that share a draw.
_FORMS: Final[dict[Any, tuple[str, Callable[[Tensor], Any]]]] = {
    functional.dropout: ("inverted", lambda x: ()),
    functional.dropout1d: ("inverted", lambda x: channel_axes(x, 1)),
    functional.dropout2d: ("inverted", channel_axes),
    functional.dropout3d: ("inverted", lambda x: channel_axes(x, 3)),
    functional.alpha_dropout: ("alpha", lambda x: ()),
    functional.feature_alpha_dropout: ("alpha", channel_axes),
    torch.dropout: ("inverted", lambda x: ()),
    torch.feature_dropout: ("inverted", channel_axes),
    torch.alpha_dropout: ("alpha", lambda x: ()),
    torch.feature_alpha_dropout: ("alpha", channel_axes),
}
DIVERTED: Final = (*_FORMS, functional.scaled_dot_product_attention)

_MARK: Final = "_onnxdrop_diverts_calls"
# One for each module whose forward pass has begun and not ended.
_open: list["_Diversion"] = []


def divert_in_exports(module: nn.Module, only_dropout_reads_mode: bool) -> None:
    """With `only_dropout_reads_mode`, the module is told that it trains, so that it gives its true rates."""
    if not hasattr(module, _MARK):
        module.register_forward_pre_hook(_begin)
        module.register_forward_hook(_end, always_call=True)
    setattr(module, _MARK, only_dropout_reads_mode)


def _begin(module: nn.Module, arguments: Any) -> None:
    if is_exporting():
        _open.append(_Diversion(module))
        _open[-1].__enter__()  # type: ignore[no-untyped-call]
        module.training = module.training or getattr(module, _MARK)


def _end(module: nn.Module, arguments: Any, output: Any) -> None:
    if _open and _open[-1].module is module:
        diversion = _open.pop()
        module.training = diversion.was_training
        diversion.__exit__(None, None, None)  # type: ignore[no-untyped-call]


class _Diversion(TorchFunctionMode):
    def __init__(self, module: nn.Module) -> None:
        self.module, self.was_training = module, module.training

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # What an inner module's diversion let pass is not for this one to judge.
        if _open[-1] is self:
            pretends = self.module.training and not self.was_training
            if func is functional.scaled_dot_product_attention and _attention_rate(*args, **kwargs):
                return scaled_dot_product_attention(*args, **kwargs, active=not pretends)
            if func in _FORMS:
                x, p, asked, inplace = _dropout_arguments(*args, **kwargs)
                # A call that is off although its module trains is never on.
                if p and (asked or not self.module.training):
                    variant, shared_axes = _FORMS[func]
                    y = drop(x, p, asked and not pretends, variant, shared_axes(x))
                    return x.copy_(y) if inplace else y
        return func(*args, **kwargs)


def _attention_rate(*arguments: Any, dropout_p: float = 0.0, **others: Any) -> Any:
    return arguments[4] if len(arguments) > 4 else dropout_p


def _dropout_arguments(
    input: Tensor, p: float, train: bool = False, *, training: bool = False, inplace: bool = False
) -> tuple[Tensor, float, bool, bool]:
    return input, p, train or training, inplace
