"""One dropout in a model, however it is written."""

from dataclasses import dataclass
from typing import Final

from onnxdrop.graph.constants import Known
from onnxdrop.graph.view import Node, Value

DEAD: Final = "dead"
LIVE: Final = "live"
SWITCHABLE: Final = "switchable"

STANDARD: Final = "standard"
CHAIN: Final = "chain"
FUSED: Final = "onnxruntime"
OWN: Final = "onnxdrop"


@dataclass(frozen=True)
class DropoutInfo:
    """A dropout, as reports show it.

    Attributes:
        name: its node's name, or else its output's.
        place: the function and the subgraphs that hold it; empty in the main graph.
        form: "standard" for ONNX's Dropout, "chain" for random operators that spell one out, "onnxruntime" for
            that runtime's fused operators, or "onnxdrop".
        kind: dropout, channel, drop-path, alpha or feature-alpha; or gradient, mask or apply for those operators.
        ratio: None unless it is one constant.
        state: "dead" if it provably does nothing, "live" if it drops, "switchable" if that is decided at run time.
        reason: why it has that state.
    """

    name: str
    place: str
    form: str
    kind: str
    ratio: float | None
    state: str
    reason: str


@dataclass(frozen=True, eq=False)
class Found:
    """A dropout in a view.

    Attributes:
        node: the node whose first output is the result.
        entry: the node that reads the data, and the position of that input.
        draw: what decides the mask. Dropouts for which it is equal have one mask.
        rate: the tensor that holds the ratio, and True; or the one that holds 1 - ratio, and False.
        switch: the tensor that turns it on and off, and the value that means on.
    """

    info: DropoutInfo
    node: Node
    entry: tuple[Node, int]
    draw: Node | tuple[int, Value]
    shared_axes: tuple[int, ...] = ()
    variant: str = "inverted"
    rate: tuple[Value, bool] | None = None
    switch: tuple[Value, bool] | None = None

    @property
    def x(self) -> Value:
        value: Value = self.entry[0].inputs[self.entry[1]]
        return value

    @property
    def y(self) -> Value:
        value: Value = self.node.outputs[0]
        return value

    @property
    def mask(self) -> Value | None:
        """The second output of a standard or a fused Dropout, if something uses it."""
        outputs = self.node.outputs
        return outputs[1] if len(outputs) > 1 and outputs[1].used else None

    def describe(self) -> str:
        return f"the dropout {self.info.name!r}" + (self.info.place and f" in {self.info.place}")


def state_of(name: str, switch: Known, drops_nothing: bool, *, off_when: bool) -> tuple[str, str]:
    """The state and its reason. An omitted switch is false."""
    settings = {bool(number) for number in switch.scalars(0) or ()}
    if len(settings) == 1:
        omitted = all(case is None for case in switch.cases)
        reason = f"it has no {name}" if omitted else f"{name} is {str(True in settings).lower()}"
    elif settings:
        reason = f"{name} is true in some calls, branches or iterations, and false in others"
    else:
        reason = f"{name} is not a scalar" if switch.cases else f"{name} {switch.why}"
    if settings == {off_when}:
        return DEAD, reason
    if drops_nothing:
        return DEAD, "its ratio is 0"
    return LIVE if len(settings) == 1 else SWITCHABLE, reason


def kind_of(shared_axes: tuple[int, ...], variant: str) -> str:
    if variant == "alpha":
        return "feature-alpha" if shared_axes else "alpha"
    if not shared_axes:
        return "dropout"
    return (
        "drop-path"
        if shared_axes[-1] == len(shared_axes) - (shared_axes[0] == 0) and shared_axes[0] <= 1
        else "channel"
    )
