"""Finding every dropout, and deciding whether it can be active."""

from collections.abc import Iterable
from functools import cached_property
from typing import Final

import numpy as np
from onnx import ModelProto

from onnxdrop import schema
from onnxdrop.errors import ModelError
from onnxdrop.graph.constants import Constants, Known
from onnxdrop.graph.protos import node_protos
from onnxdrop.graph.trials import Trials
from onnxdrop.graph.types import Types
from onnxdrop.graph.view import Node, View
from onnxdrop.model_io import Model
from onnxdrop.passes import chains, fused, wiring
from onnxdrop.passes.found import DEAD, FUSED, OWN, STANDARD, DropoutInfo, Found, kind_of, state_of

DEFAULT_RATIO: Final = 0.5
_OWN_KINDS: Final = {schema.DROPOUT_GRAD: "gradient", schema.DROPOUT_MASK: "mask", schema.DROPOUT_APPLY: "apply"}
_TELLING_OPS: Final = frozenset((schema.DROPOUT, *_OWN_KINDS, *chains.RANDOM_OPS, *fused.OPS))


class Analysis:
    """A model's view, with what is known about its values. Edits to the view change `model.proto`."""

    def __init__(self, model: Model) -> None:
        self.view = View(model.proto)
        self.constants = Constants(model)
        self.stored_rates = wiring.stored_rates(model.proto)

    @cached_property
    def types(self) -> Types:
        """Ask for this before the first edit."""
        return Types(self.view)

    @cached_property
    def _trials(self) -> Trials:
        return Trials(self.view, self.constants, self.types)

    def dropouts(self) -> list[Found]:
        """Outer scopes first, each in the order of its nodes."""
        found = []
        for node in self.view.nodes():
            if node.is_standard("Dropout"):
                found.append(self._standard(node))
            elif node.is_own(schema.DROPOUT, *_OWN_KINDS):
                found.append(self._own(node))
            elif node.domain == fused.DOMAIN and node.op in fused.OPS:
                found.append(self._fused(node))
            elif node.is_standard(*chains.RANDOM_OPS):
                found += chains.match(node, self._trials)
        return found

    def ratio(self, node: Node) -> Known:
        """Of a standard or a custom node."""
        if not node.domain and node.scope.opset < 12:
            return self.constants.attribute(node, "ratio")
        return self.constants.of(node.input(1))

    def _standard(self, node: Node) -> Found:
        _check_arity(node, 1)
        opset = node.scope.opset
        ratios = self.ratio(node).scalars(DEFAULT_RATIO)
        if 7 <= opset < 12:
            state, reason = DEAD, f"Dropout has no training mode in opset {opset}"
        elif opset < 7:
            state, reason = state_of("is_test", self.constants.attribute(node, "is_test"), ratios == [0], off_when=True)
        else:
            state, reason = state_of("training_mode", self.constants.of(node.input(2)), ratios == [0], off_when=False)
        info = DropoutInfo(node.label, node.scope.place, STANDARD, "dropout", _single(ratios), state, reason)
        return Found(info, node, (node, 0), node, switch=(flag, True) if (flag := node.input(2)) else None)

    def _fused(self, node: Node) -> Found:
        _check_arity(node, 1)
        rate, switch = node.input(fused.OPS[node.op]), node.input(fused.OPS[node.op] + 1)
        ratios = self.constants.of(rate).scalars(DEFAULT_RATIO)
        state, reason = state_of("training_mode", self.constants.of(switch), ratios == [0], off_when=False)
        info = DropoutInfo(node.label, node.scope.place, FUSED, "dropout", _single(ratios), state, reason)
        return Found(info, node, (node, 0), node, rate=rate and (rate, True), switch=switch and (switch, True))

    def _own(self, node: Node) -> Found:
        _check_arity(node, 4)
        site, axes, index = (
            node.literal(schema.SITE, 0),
            node.literal(schema.SHARED_AXES, []),
            node.literal(schema.VARIANT, 0),
        )
        if not isinstance(site, int) or not isinstance(axes, list) or index not in range(len(schema.VARIANTS)):
            raise ModelError(
                f"the {node.op} {node.label!r} needs literal, valid values for site, shared_axes and variant. "
                "Build it with onnxdrop.ops."
            )
        variant, ratios = schema.VARIANTS[index], self.ratio(node).scalars(DEFAULT_RATIO)
        state, reason = state_of("active", self.constants.of(node.input(3)), ratios == [0], off_when=False)
        ratio = _single(ratios)
        if ratio is None and node.inputs[1].name.startswith(schema.RATIO):
            ratio = self.stored_rates.get(site)
        kind = _OWN_KINDS.get(node.op) or kind_of(tuple(axes), variant)
        info = DropoutInfo(node.label, node.scope.place, OWN, kind, ratio, state, reason)
        return Found(info, node, (node, 0), (site, node.inputs[2]), tuple(axes), variant)


def has_dropout(model: Model) -> bool:
    """Whether `--sites auto` means the model's own dropout."""
    return can_drop(Analysis(model).dropouts())


def can_drop(found: Iterable[Found]) -> bool:
    """A dropout whose ratio is 0 drops nothing when it is switched on."""
    return any(each.info.ratio != 0 for each in found)


def may_have_dropout(model: ModelProto, *more_ops: str) -> bool:
    """A quick look that spares most models their view."""
    ops = _TELLING_OPS.union(more_ops)
    return any(node.op_type in ops for node in node_protos(model))


def _check_arity(node: Node, inputs: int) -> None:
    if not node.outputs or not all(map(node.input, range(inputs))):
        raise ModelError(f"the {node.op} {node.label!r} lacks an input or its output. Export the model again.")


def _single(ratios: list[float] | None) -> float | None:
    if not ratios or len(ratios) > 1 or not abs(ratios[0]) < 2**64:
        return None
    # The shortest decimal that is the same float32: 0.1, not 0.10000000149.
    return float(str(np.float32(ratios[0])))
