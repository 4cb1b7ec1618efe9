"""What a sampler tells of how it works."""

from dataclasses import dataclass

from onnxdrop.passes.conversion import EnabledSite


@dataclass(frozen=True)
class RunReport:
    """How samples are drawn.

    Attributes:
        plan: "folded" runs many samples as one batch, "batched" all rows one sample at a time, and "row by row" one
            sample of one row at a time. All three give a row the same masks.
        reason: why that plan.
        shared_nodes: the nodes that run once, not once a sample. `sampled_nodes` counts the rest.
        narrowed_nodes: the nodes that compute only the one position that is read of them.
        rows: "independent" rows may be cut into any batches. "alone" ones run one at a time, and those that mix run
            "together". With "none" the whole input is one row. `rows_reason` says why.
        row_axes: the axis of the rows in each input and output, or None.
        precision: the arithmetic, with "fast" resolved.
        replay: after a run on a GPU, that the step is replayed as a CUDA graph, or why it is not.
    """

    plan: str
    reason: str
    device: str
    sites: tuple[EnabledSite, ...]
    shared_nodes: int
    sampled_nodes: int
    narrowed_nodes: int
    rows: str
    rows_reason: str
    row_axes: dict[str, int | None]
    precision: str
    replay: str | None
