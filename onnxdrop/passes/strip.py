"""Removing dropout that cannot be active, and nothing else.

A Dropout goes when it has no training mode, when its `training_mode` is false or its ratio 0 in every way that the
model can run, or when `is_test` is set. Its readers get its input, and a mask that is used becomes all ones. Constants
that served it alone go too. One that is live, or that a caller can switch on, stays unless `force` is given.
"""

from dataclasses import dataclass

from onnx import ModelProto

from onnxdrop import model_io, schema
from onnxdrop.graph.protos import node_protos
from onnxdrop.graph.trace import RANDOM_OPS
from onnxdrop.passes import batch_norm, removal
from onnxdrop.passes.find import Analysis, may_have_dropout
from onnxdrop.passes.found import DEAD, OWN, DropoutInfo
from onnxdrop.passes.portable import remove_portable
from onnxdrop.passes.result import Result
from onnxdrop.passes.surgeon import takes_graphs


@dataclass(frozen=True)
class StripReport:
    """What `strip` removed and kept, and how many BatchNormalization nodes it froze."""

    removed: tuple[DropoutInfo, ...] = ()
    kept: tuple[DropoutInfo, ...] = ()
    frozen: int = 0
    notices: tuple[str, ...] = ()


@takes_graphs
def strip(model: model_io.Source, *, force: bool = False) -> Result[StripReport]:
    """Remove dead dropout from a model, given as a path or a ModelProto, which is left as it is.

    With `force`, live dropout goes too and BatchNormalization is frozen: the result is an inference model.
    For a graphsurgeon Graph, the result is a new Graph that holds the `report`.
    """
    source = model_io.load(model)
    edited = source.copy()
    removed: list[DropoutInfo] = []
    kept: list[DropoutInfo] = []
    frozen = 0
    also = [batch_norm.OP] if force else []
    # A second round finds a dropout whose switch came through one that the first removed.
    while may_have_dropout(edited.proto, *also):
        analysis = Analysis(edited)
        found = analysis.dropouts()
        going = [each for each in found if force or each.info.state == DEAD]
        kept = [each.info for each in found if not force and each.info.state != DEAD]
        norms = batch_norm.in_training_mode(analysis.view, analysis.constants) if force else []
        if not going and not norms:
            break
        removal.remove(analysis, going)
        for node in norms:
            batch_norm.freeze(analysis.view, node)
        analysis.view.write_back()
        if any(each.info.form == OWN for each in going):
            remove_portable(edited.proto)
            removal.drop_unused_import(edited.proto)
        removed += [each.info for each in going]
        frozen += len(norms)
        also = []
    notices = [batch_norm.frozen_notice(frozen)] if frozen else []
    if force:
        notices += _still_random(edited.proto)
    report = StripReport(tuple(removed), tuple(kept), frozen, tuple(notices))
    return Result(edited if removed or frozen else source, report)


def _still_random(model: ModelProto) -> list[str]:
    left = [
        node for node in node_protos(model) if node.op_type in RANDOM_OPS and node.domain in schema.STANDARD_DOMAINS
    ]
    if not left:
        return []
    return [
        f"the model is still random: kept {len(left)} random operator{'s' * (len(left) > 1)} not recognised as "
        f"dropout, such as the {left[0].op_type} {next(filter(None, (left[0].name, *left[0].output)), '')!r}."
    ]
