"""Writing the dropout operator from inside either of PyTorch's ONNX exporters."""

from collections.abc import Sequence
from typing import Any

import torch

from onnxdrop import schema


def is_exporting() -> bool:
    """PyTorch's own test is slow beside a small kernel, so it is asked only while something traces."""
    is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return is_traced and torch.onnx.is_in_onnx_export()


def export_dropout(
    x: torch.Tensor, keys: torch.Tensor | None, p: float, active: bool, variant: str, shared_axes: Sequence[int]
) -> torch.Tensor:
    if keys is None:
        # Exporters merge equal nodes that they do not know to be random, so all calls may end up with one Seed.
        # RandomUniform tells them apart. It would not do alone: it repeats itself in each new session.
        seed = _export_node(schema.DOMAIN, schema.SEED, [], {"seed": -1}, x.new_zeros((), dtype=torch.int64))
        keys = torch.cat([seed.reshape(1, 1), (torch.rand(1, 3, device=x.device) * 2**24).long()], dim=1)
    attributes = {
        schema.SITE: 0,
        schema.BATCH_AXIS: 0,
        schema.SHARED_AXES: list(shared_axes),
        schema.VARIANT: schema.VARIANTS.index(variant),
    }
    ratio, switch = torch.tensor(p, dtype=torch.float32), torch.tensor(active)
    return _export_node(schema.DOMAIN, schema.DROPOUT, [x, ratio, keys, switch], attributes, x)


def _export_node(
    domain: str, op_type: str, inputs: list[torch.Tensor], attributes: dict[str, Any], like: torch.Tensor
) -> torch.Tensor:
    """The node's one output, which has the type and shape of `like`. Attributes are integers or lists of them."""
    name = f"{domain}::{op_type}"
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        output: torch.Tensor = _TracedDropout.apply(name, attributes, like, *inputs)  # type: ignore[no-untyped-call]
        return output
    # This exporter cannot write an empty list, which is the default anyway.
    written = {key: value for key, value in attributes.items() if value != []}
    return torch.onnx.ops.symbolic(
        name, inputs, written, dtype=like.dtype, shape=like.shape, version=schema.DOMAIN_VERSION
    )


class _TracedDropout(torch.autograd.Function):
    """The TorchScript exporter's way."""

    @staticmethod
    def forward(ctx: Any, name: str, attributes: dict[str, Any], like: torch.Tensor, *inputs: torch.Tensor) -> Any:
        return like.clone()

    @staticmethod
    def symbolic(graph: Any, name: str, attributes: dict[str, Any], like: Any, *inputs: Any) -> Any:
        return graph.op(name, *inputs, **{f"{key}_i": value for key, value in attributes.items()}).setType(like.type())
