"""The card of a run: the caller's word and a calibration's, over what the model states."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Final

from onnxdrop.card import ModelCard, stated_card
from onnxdrop.data.hub import find_file, load_config
from onnxdrop.data.labels import ClassNames, check_class_names, read_class_names
from onnxdrop.data.remembering import inherited
from onnxdrop.model_io import Model
from onnxdrop.options import Options
from onnxdrop.tasks.common.choosing import whole_task

# The options on which a card depends.
CARD_OPTIONS: Final = ("task", "class_names", "tokenizer", "preprocessor", "remembered")


def read_card(model: Model, options: Options, remembered: Sequence[str] | None) -> ModelCard:
    """`remembered` holds a calibration's class names."""
    task, given = whole_task(options.sampling.task), _as_names(options.decision.class_names)
    names = given or remembered
    if task and task.config_beside and not names:
        place = getattr(options.reading, task.config_beside) or inherited(options.reading).get(task.config_beside)
        names = _names_beside(place, "text" if task.texts else "image") if place else None
    stated = stated_card(model)
    if not task:
        stated = replace(stated, class_names=None)
    problem_type = given.problem_type if isinstance(given, ClassNames) else None
    return ModelCard(class_names=names, problem_type=problem_type).over(stated)


def _as_names(given: object) -> Sequence[str] | None:
    """A caller's class names, or those that a text or a path stands for."""
    if isinstance(given, str | os.PathLike):
        return read_class_names(given)
    return given if isinstance(given, ClassNames) else check_class_names(given)


def _names_beside(place: str, extra: str) -> list[str] | None:
    config = find_file(place, "config.json", extra, needed=False)
    return read_class_names(config) if config and "id2label" in load_config(config) else None
