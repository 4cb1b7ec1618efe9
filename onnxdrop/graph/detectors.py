"""What a detector's file says about its outputs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Final

from onnxdrop.graph import flow
from onnxdrop.graph.bounds import MOVES
from onnxdrop.graph.facts import attribute

YOLO: Final = "yolo"
NMS: Final = "NonMaxSuppression"
_PICKS: Final = (*MOVES, "Concat", "Gather", "GatherElements", "GatherND", "Pad", "Slice", "Split")


@dataclass(frozen=True)
class DetectorFacts:
    """What a model that is known to detect states besides.

    Attributes:
        family: its architecture, if that is one which is trained without dropout.
        is_list: it returns its best detections, and not every candidate.
        overlap: from which its own package suppresses a box. At 1 it suppresses none.
    """

    family: str | None = None
    is_list: bool = False
    is_rotated: bool = False
    has_poses: bool = False
    box_format: str | None = None
    overlap: float | None = None


def keeps_centres(nodes: flow.Nodes, outputs: Iterable[str]) -> bool:
    """Whether boxes that NonMaxSuppression takes as a centre and a size leave the graph as they are."""
    makers = {name: node for node in nodes for name in node.output}

    def sources(names: Iterable[str]) -> set[str]:
        found, waiting = set(), list(names)
        while waiting:
            if (name := waiting.pop()) not in found:
                found.add(name)
                if name in makers and flow.is_standard(node := makers[name], *_PICKS):
                    waiting += node.input if node.op_type == "Concat" else node.input[:1]
        return found

    centres = sources(n.input[0] for n in nodes if flow.is_standard(n, NMS) and attribute(n, "center_point_box", 0))
    given = sources(outputs)
    converted = any(flow.is_standard(makers[name], "Sub", "MatMul") for name in given - centres if name in makers)
    return not (converted or centres.isdisjoint(given))
