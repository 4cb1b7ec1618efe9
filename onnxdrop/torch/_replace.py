"""Swapping a model's dropout for onnxdrop's."""

import re
import warnings
from typing import Final, TypeVar

import torch
from torch import nn

from onnxdrop.errors import OptionError
from onnxdrop.torch import _dropout
from onnxdrop.torch._attention import MultiheadAttention
from onnxdrop.torch._calls import divert_in_exports
from onnxdrop.torch._code import read_class

Model = TypeVar("Model", bound=nn.Module)

_SWAPS: Final[dict[type[nn.Module], type[nn.Module]]] = {
    nn.Dropout: _dropout.Dropout,
    nn.Dropout1d: _dropout.Dropout1d,
    nn.Dropout2d: _dropout.Dropout2d,
    nn.Dropout3d: _dropout.Dropout3d,
    nn.AlphaDropout: _dropout.AlphaDropout,
    nn.FeatureAlphaDropout: _dropout.FeatureAlphaDropout,
    nn.MultiheadAttention: MultiheadAttention,
}
_OWN_RATE: Final = re.compile(r"p|.*(drop(?!out)|prob|rate).*")
_NAMED: Final = 3


def replace_dropout(module: Model) -> Model:
    """Swap the dropout of `module` and of all within it, in place, and return it.

    Each layer stays the same object and changes its class, so it keeps its rate, mode, hooks and parameters.
    Dropout that is called as a function is kept in ONNX exports. One warning names any that an export would still lose.
    """
    if not isinstance(module, nn.Module):
        raise OptionError(f"replace_dropout takes a torch.nn.Module, but got {type(module).__name__}.")
    missed: dict[str, list[str]] = {}
    for name, each in module.named_modules():
        if reason := _reach(each):
            missed.setdefault(reason, []).append(f"{name or 'the model'} ({type(each).__name__})")
    if missed:
        lines = [f"- {_listed(names)}: {reason}" for reason, names in missed.items()]
        lead = "replace_dropout cannot reach this dropout. It still trains, but an export in eval mode will lack it:"
        warnings.warn("\n".join([lead, *lines]), stacklevel=2)
    return module


def _reach(module: nn.Module) -> str | None:
    """Swaps or diverts the module's own dropout. Where it cannot, it returns the cause and the way out."""
    kind = type(module)
    if kind in _SWAPS or kind in _SWAPS.values():
        if kind in _SWAPS and "forward" in vars(module):
            return "its forward method has been replaced. Call replace_dropout before whatever does that."
        module.__class__ = _SWAPS.get(kind, kind)
        return None
    if isinstance(module, torch.jit.ScriptModule):
        has_dropout = "dropout" in str(getattr(module, "graph", ""))
        return "it is TorchScript. Use the module that it was made from." if has_dropout else None
    if isinstance(module, nn.RNNBase) and module.dropout and module.num_layers > 1:
        return "it drops between its layers, in one call. Stack single layers, with Dropout between them."
    if isinstance(module, _dropout.Dropout) or (isinstance(module, nn.MultiheadAttention) and not module.dropout):
        return None
    findings = read_class(kind)  # type: ignore[arg-type]
    if findings.calls_dropout:
        divert_in_exports(module, findings.only_dropout_reads_mode)
    if findings.hides_dropout:
        return (
            "its code hides a dropout in eval mode. Have it call a Dropout or MultiheadAttention layer in both modes."
        )
    if findings.draws and not any(value == 0 for value in _own_rates(module)):
        return "it draws masks of its own. Use Dropout, with shared_axes for what is dropped together."
    return None


def _own_rates(module: nn.Module) -> list[float]:
    """Such as `drop_prob` or `layerdrop`. Many models hold such a module with a rate of 0."""
    return [value for name, value in vars(module).items() if type(value) in (int, float) and _OWN_RATE.fullmatch(name)]


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    return ", ".join(names[:_NAMED]) + more
