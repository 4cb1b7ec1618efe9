"""Attention in separate steps, so that the dropout of its weights is onnxdrop's."""

import math

import torch
from torch import Tensor, nn
from torch.fx import Proxy
from torch.nn import functional

from onnxdrop.errors import InputError
from onnxdrop.torch._dropout import Replacement, drop
from onnxdrop.torch._export import is_exporting


class MultiheadAttention(Replacement, nn.MultiheadAttention):
    """PyTorch's layer. It takes the steps below for an ONNX export, and to train on the CPU.

    On a GPU, PyTorch's fused attention never stores the weights, which saves more than any dropout of them could.
    """

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        arguments = (key, value, key_padding_mask, need_weights, attn_mask, average_attn_weights, is_causal)
        results: tuple[Tensor, Tensor | None]
        if isinstance(query, Proxy):
            results = self._as_leaf(query, *arguments)
            return results
        trains_on_cpu = self.training and query.is_cpu and not query.is_nested
        if not self.dropout or not (trains_on_cpu or is_exporting()):
            return super().forward(query, *arguments)
        if is_causal and attn_mask is None:
            raise InputError("is_causal only says that attn_mask is causal. Give that mask too.")
        is_batched, batch_first = query.dim() == 3, self.batch_first or query.dim() == 2
        q, k, v = (self._heads(each, batch_first) for each in self._projected(query, key, value))
        mask = self._joined_mask(attn_mask, key_padding_mask, q, k, is_batched)
        for extra_k, extra_v in self._extra_keys(k):
            k, v = torch.cat([k, extra_k], dim=2), torch.cat([v, extra_v], dim=2)
            mask = None if mask is None else functional.pad(mask, (0, 1))
        if is_causal and key_padding_mask is None and not need_weights:
            # PyTorch then goes by the hint alone, which also hides the extra keys.
            mask = _causal_mask(q, k)

        weights = attention_weights(q, k, mask, self.dropout, self.training)
        mixed = (weights @ v).permute((0, 2, 1, 3) if batch_first else (2, 0, 1, 3))
        output = functional.linear(mixed.flatten(2), self.out_proj.weight, self.out_proj.bias)
        if not is_batched:
            output, weights = output[0], weights[0]
        if not need_weights:
            return output, None
        return output, weights.mean(-3) if average_attn_weights else weights

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, ...]:
        matrices: tuple[Tensor, ...]
        if self.in_proj_weight is None:
            matrices = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        elif query is key is value:
            return functional.linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, dim=-1)
        else:
            matrices = self.in_proj_weight.chunk(3)
        biases = (None,) * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return tuple(map(functional.linear, (query, key, value), matrices, biases))

    def _heads(self, x: Tensor, batch_first: bool) -> Tensor:
        """As [batch, heads, length, size]."""
        if x.dim() not in (2, 3):
            raise InputError(f"attention takes a query, key and value of 2 or 3 axes, but one has {x.dim()}.")
        x = x if x.dim() == 3 else x[None]
        x = x.reshape(x.shape[0], x.shape[1], self.num_heads, self.head_dim)
        return x.permute((0, 2, 1, 3) if batch_first else (1, 2, 0, 3))

    def _extra_keys(self, k: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The keys and values that every query also sees."""
        pairs = []
        if self.bias_k is not None and self.bias_v is not None:
            bias_k, bias_v = (self._heads(bias, True) for bias in (self.bias_k, self.bias_v))
            pairs.append((bias_k.expand(k.shape[0], -1, -1, -1), bias_v.expand(k.shape[0], -1, -1, -1)))
        if self.add_zero_attn:
            pairs.append((torch.zeros_like(k[:, :, :1]),) * 2)
        return pairs

    def _joined_mask(
        self, mask: Tensor | None, padding: Tensor | None, q: Tensor, k: Tensor, is_batched: bool
    ) -> Tensor | None:
        """What is added to the scores, which are [batch, heads, queries, keys]."""
        batch, queries, keys = q.shape[0], q.shape[2], k.shape[2]
        if mask is not None:
            _check_mask("attn_mask", mask, (queries, keys), (batch * self.num_heads, queries, keys))
            mask = _additive(mask if mask.dim() == 2 else mask.reshape(batch, -1, queries, keys), q.dtype)
        if padding is None:
            return mask
        _check_mask("key_padding_mask", padding, (batch, keys) if is_batched else (keys,))
        padding = _additive(padding.reshape(batch, 1, 1, keys), q.dtype)
        return padding if mask is None else mask + padding


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    active: bool,
) -> Tensor:
    """PyTorch's function, with a switch for its dropout."""
    if enable_gqa:
        key, value = (each.repeat_interleave(int(query.shape[-3] // each.shape[-3]), dim=-3) for each in (key, value))
    mask = None
    if attn_mask is not None:
        mask = _additive(~attn_mask if attn_mask.dtype == torch.bool else attn_mask, query.dtype)
    if is_causal:
        later = _causal_mask(query, key)
        mask = later if mask is None else mask + later
    return attention_weights(query, key, mask, dropout_p, active, scale) @ value


def _causal_mask(q: Tensor, k: Tensor) -> Tensor:
    queries, keys = (torch.arange(each.shape[-2], device=q.device) for each in (q, k))
    return _additive(keys > queries[:, None], q.dtype)


def attention_weights(
    q: Tensor, k: Tensor, mask: Tensor | None, p: float, active: bool, scale: float | None = None
) -> Tensor:
    scores = (q * (int(q.shape[-1]) ** -0.5 if scale is None else scale)) @ k.transpose(-2, -1)
    if mask is None:
        return drop(scores.softmax(-1), p, active)
    # A query that may see no key gets weights of 0, where a softmax would give NaN.
    sees_nothing = mask.amax(-1, keepdim=True) == -math.inf
    weights = (scores + mask.masked_fill(sees_nothing, 0)).softmax(-1)
    return drop(weights * (~sees_nothing).to(weights.dtype), p, active)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask of booleans hides where it is true."""
    if mask.dtype != torch.bool:
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)


def _check_mask(name: str, mask: Tensor, *shapes: tuple[int, ...]) -> None:
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return
    has_shape = any(mask.dim() == len(shape) and mask.shape == shape for shape in shapes)
    if not has_shape or not (mask.dtype == torch.bool or mask.is_floating_point()):
        expected = " or ".join(str(list(shape)) for shape in shapes)
        raise InputError(
            f"{name} must hold booleans or floats in the shape {expected}, but is {mask.dtype} {list(mask.shape)}."
        )
