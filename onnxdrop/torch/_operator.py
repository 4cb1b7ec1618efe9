"""Making a kernel an operator that every mode of differentiation, every transform and every tracer of PyTorch's takes.

PyTorch's public ways fall short. `torch.library.custom_op` gives forward-mode derivatives of zero, and an
`autograd.Function` cannot be functionalised, nor compiled once it has a `jvp`. So an operator gets a kernel for the
dispatcher's Autograd key, as PyTorch's own have. That takes some private names, which only this module uses.
"""

# mypy: allow-untyped-calls

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    DispatchKey,
    DispatchKeySet,
    _AutoDispatchBelowAutograd,
    _dispatch_keys,
    _dispatch_tls_local_include_set,
)
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.forward_ad import _set_fwd_grad_enabled, unpack_dual
from torch.autograd.function import _SingleLevelFunction
from torch.compiler import is_compiling
from torch.overrides import has_torch_function

Results = Any
"""A tensor, or a tuple of them."""

_LIBRARY = torch.library.Library("onnxdrop", "FRAGMENT")


def _key_bits(*names: str) -> int:
    keys = DispatchKeySet(getattr(DispatchKey, names[0]))
    for name in names[1:]:
        keys = keys | DispatchKeySet(getattr(DispatchKey, name))
    return int(keys.raw_repr())


# The dispatch keys of a thread that no transform, mode or tracer is watching, and of a tensor that is only its memory.
_PLAIN_THREAD = _key_bits("BackendSelect", "ADInplaceOrView")
_PLAIN_TENSORS = {_key_bits(on, "ADInplaceOrView", f"Autograd{on}", f"Autocast{on}") for on in ("CPU", "CUDA")}


class Operator:
    """An operator of the namespace `onnxdrop`. Its tensors come before its other arguments.

    Args:
        kernel: computes it, on ordinary tensors.
        fake: makes results of the right shapes and strides, with no values.
        saved: the positions of the tensors that the derivatives need.
        backward: from those tensors, the other arguments, which inputs need a gradient, and the results' gradients,
            gives the tensors' gradients. One of zero is None, here and in `jvp`.
        jvp: from those tensors, the other arguments and the tensors' tangents, gives the results' tangents.
        batched: the rule for `torch.library.register_vmap`.
    """

    def __init__(
        self,
        signature: str,
        *,
        kernel: Callable[..., Results],
        fake: Callable[..., Results],
        saved: slice,
        backward: Callable[[Sequence[Tensor], Sequence[Any], Sequence[bool], Sequence[Any]], Sequence[Tensor | None]],
        jvp: Callable[[Sequence[Tensor], Sequence[Any], Sequence[Any]], Results],
        batched: Callable[..., tuple[Results, Any]],
    ) -> None:
        name, parameters = signature.partition(")")[0].split("(")
        self._kernel, self._tensor_count = kernel, parameters.count("Tensor ")
        self._record = _autograd_function(name, self._tensor_count, saved, backward, jvp).apply
        _LIBRARY.define(signature, tags=(torch.Tag.pt2_compliant_tag,))
        self.registered = getattr(torch.ops.onnxdrop, name).default
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, self._with_autograd, "Autograd")
        torch.library.register_fake(self.registered, fake, lib=_LIBRARY)
        torch.library.register_vmap(self.registered, batched, lib=_LIBRARY)

    def __call__(self, *arguments: Any) -> Results:
        # Two trips through the dispatcher take longer than a small kernel, so they are spared where nothing watches.
        tensors = arguments[: self._tensor_count]
        if is_compiling() or not _are_plain(tensors):
            return self.registered(*arguments)
        if torch.is_grad_enabled() or any(unpack_dual(tensor).tangent is not None for tensor in tensors):
            return self._record(self._kernel, *arguments)
        return self._kernel(*arguments)

    def _with_autograd(self, *arguments: Any) -> Results:
        # Outside the function, which would switch off the differentiation of any transforms further out.
        with _AutoDispatchBelowAutograd():
            results = self.registered(*arguments)
        with enable_single_level_autograd_function():
            return self._record(lambda *_: results, *arguments)


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    if _dispatch_tls_local_include_set().raw_repr() != _PLAIN_THREAD or has_torch_function(tensors):
        return False
    return _PLAIN_TENSORS.issuperset(map(DispatchKeySet.raw_repr, map(_dispatch_keys, tensors)))


def _autograd_function(
    name: str, tensor_count: int, saved: slice, backward: Callable[..., Any], jvp: Callable[..., Any]
) -> Any:
    """Its first argument computes the results from the others."""

    def record(ctx: Any, compute: Callable[..., Results], *arguments: Any) -> Results:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*arguments[saved])
        ctx.save_for_forward(*arguments[saved])
        ctx.settings = arguments[tensor_count:]
        return compute(*arguments)

    def gradients(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(gradient is None for gradient in given):
            return (None,) * len(ctx.needs_input_grad)
        found = backward(ctx.saved_tensors, ctx.settings, ctx.needs_input_grad[1:], given)
        return None, *found, *[None] * len(ctx.settings)

    def tangents(ctx: Any, _: None, *given: Tensor | None) -> Results:
        # PyTorch switches forward mode off here, so that a jvp of a jvp would be zero.
        with _set_fwd_grad_enabled(True):
            primals = [unpack_dual(tensor, level=0).primal for tensor in ctx.saved_tensors]
            return jvp(primals, ctx.settings, given[:tensor_count])

    members = {"forward": staticmethod(record), "backward": staticmethod(gradients), "jvp": staticmethod(tangents)}
    return type(name.title().replace("_", ""), (_SingleLevelFunction,), members)


def batch_first(tensor: Tensor, axis: int | None, size: int) -> Tensor:
    """For a rule of vmap: the tensor with its batch in front, or repeated there if it has none."""
    return tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
