"""What a model states about itself, in its own file and in those beside it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Final

from onnx import ModelProto, helper

from onnxdrop.data.hub import find_file, load_config
from onnxdrop.data.labels import ClassNames, check_class_names, read_class_names
from onnxdrop.data.remembering import inherited
from onnxdrop.options import Options
from onnxdrop.tasks.common.choosing import whole_task

# The options on which a card depends.
CARD_OPTIONS: Final = ("task", "class_names", "tokenizer", "preprocessor", "remembered")


@dataclass(frozen=True)
class ModelCard:
    """The caller's word overrides the model's.

    Attributes:
        problem_type: what a config of transformers says of the task.
        reading: the reading options that its pixels need.
    """

    class_names: Sequence[str] | None = None
    problem_type: str | None = None
    reading: dict[str, Any] = field(default_factory=dict)


def read_card(model: ModelProto, options: Options, remembered: Sequence[str] | None) -> ModelCard:
    """`remembered` holds a calibration's class names."""
    task, given = whole_task(options.sampling.task), _as_names(options.decision.class_names)
    names = given or remembered
    if task and task.config_beside and not names:
        place = getattr(options.reading, task.config_beside) or inherited(options.reading).get(task.config_beside)
        names = _names_beside(place, "text" if task.texts else "image") if place else None
    if task and not names:
        names = task.stated_names(model)
    is_ultralytics = any((each.key, each.value) == ("author", "Ultralytics") for each in model.metadata_props)
    return ModelCard(
        class_names=names,
        problem_type=given.problem_type if isinstance(given, ClassNames) else None,
        reading={"image_scale": 1 / 255} if is_ultralytics else {},
    )


def trims_margins(model: ModelProto) -> bool:
    """Whether some convolution is unpadded, and wider than its stride."""
    weights = {tensor.name: tensor.dims[2:] for tensor in model.graph.initializer}
    padded = {name for node in model.graph.node if node.op_type == "Pad" for name in node.output}
    for node in (each for each in model.graph.node if each.op_type == "Conv" and each.input[0] not in padded):
        given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        kernel = given.get("kernel_shape") or weights.get(node.input[1], ())
        is_padded = any(given.get("pads", ())) or given.get("auto_pad", b"").startswith(b"SAME")
        if not is_padded and max(kernel, default=1) > max(given.get("strides", [1])):
            return True
    return False


def _as_names(given: object) -> Sequence[str] | None:
    """A caller's class names, or those that a text or a path stands for."""
    if isinstance(given, str | os.PathLike):
        return read_class_names(given)
    return given if isinstance(given, ClassNames) else check_class_names(given)


def _names_beside(place: str, extra: str) -> list[str] | None:
    config = find_file(place, "config.json", extra, needed=False)
    return read_class_names(config) if config and "id2label" in load_config(config) else None
