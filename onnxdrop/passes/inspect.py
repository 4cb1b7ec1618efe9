"""What a model's dropout does as it stands, and where more could go."""

from dataclasses import dataclass

from onnxdrop import model_io
from onnxdrop.card import training_config
from onnxdrop.graph.view import Value
from onnxdrop.passes import batch_norm
from onnxdrop.passes.find import Analysis, can_drop
from onnxdrop.passes.found import DEAD, STANDARD, DropoutInfo, Found
from onnxdrop.passes.sites import Survey, survey_sites


@dataclass(frozen=True)
class Inspection:
    """
    Attributes:
        deleted_by_onnxruntime: those of `dropouts` that can be active, but that onnxruntime removes as it loads.
        training_batch_norms: the number of BatchNormalization nodes that use the batch's statistics.
    """

    dropouts: tuple[DropoutInfo, ...]
    deleted_by_onnxruntime: tuple[DropoutInfo, ...]
    training_batch_norms: int
    survey: Survey


def inspect(model: model_io.Source) -> Inspection:
    loaded = model_io.load(model)
    analysis = Analysis(loaded)
    found = analysis.dropouts()
    return Inspection(
        tuple(each.info for each in found),
        tuple(each.info for each in found if _deleted_at_load(analysis, each)),
        len(batch_norm.in_training_mode(analysis.view, analysis.constants)),
        survey_sites(loaded.proto, can_drop(found), training_config(loaded)),
    )


def _deleted_at_load(analysis: Analysis, found: Found) -> bool:
    """onnxruntime never looks at `training_mode`. It removes a Dropout that one node feeds and only nodes read."""
    if found.info.form != STANDARD or found.info.state == DEAD or found.mask is not None or _is_output(found.y):
        return False
    node = found.node

    def is_computed(value: Value) -> bool:
        # Functions are inlined and constants folded first.
        if value.scope is not node.scope or analysis.constants.of(value).cases:
            return False
        return any(argument.producer for argument in _arguments(value))

    return is_computed(found.x) and not any(map(is_computed, node.inputs[1:]))


def _arguments(value: Value) -> list[Value]:
    """What stands for a value once functions are inlined."""
    scope = value.scope
    if not (value.is_input and scope.is_function):
        return [value]
    index = scope.inputs.index(value)
    return [each for call in scope.calls if index < len(call.inputs) for each in _arguments(call.inputs[index])]


def _is_output(value: Value) -> bool:
    scope = value.scope
    if value not in scope.outputs or not scope.is_function:
        return value in scope.outputs
    index = scope.outputs.index(value)
    return all(_is_output(call.outputs[index]) for call in scope.calls if index < len(call.outputs))
