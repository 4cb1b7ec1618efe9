"""Writing a custom operator's node from inside either of PyTorch's ONNX exporters."""

from typing import Any

import torch

from onnxdrop import schema


def export_node(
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
