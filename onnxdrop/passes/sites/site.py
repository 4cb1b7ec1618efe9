"""One place for a dropout node."""

from dataclasses import dataclass
from typing import Final

KINDS: Final = ("embedding", "attention", "attention-out", "ffn", "hidden", "conv", "head")
# Stochastic depth: one draw for a row's whole branch.
PATHS: Final = ("attention-path", "ffn-path")
# Those that only some families are trained with.
FURTHER_KINDS: Final = ("ffn-hidden", "head-in", "feature-projection", "stack-out", *PATHS)
# The kind of a site that the user named by its tensor.
NAMED: Final = "tensor"
DEFAULT_RATE: Final = 0.1


@dataclass(frozen=True)
class Site:
    """A dropout node would read `tensor`, and `consumers` would read that node instead.

    Attributes:
        consumers: nodes, each named by its first output. Names in subgraphs are those of `graph.flat`.
        shared_axes: the axes along which one draw is shared.
        block: counted from 0 at the input. None for embeddings, heads and named tensors.
        quantization: the names of the scale and the zero point, if `tensor` holds quantised values. The node then
            goes between a DequantizeLinear and a QuantizeLinear.
        is_returned: `tensor` is an output of the model, which gets the dropout too.
    """

    tensor: str
    consumers: tuple[str, ...]
    kind: str
    rate: float = DEFAULT_RATE
    shared_axes: tuple[int, ...] = ()
    block: int | None = None
    quantization: tuple[str, str] | None = None
    is_returned: bool = False
