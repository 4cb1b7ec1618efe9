"""The card of a run: the caller's word and a calibration's, over what the model states."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Final

from onnxdrop.card import ModelCard, stated_card
from onnxdrop.card.evidence import has_classes, table_rows
from onnxdrop.data.hub import find_file, load_config
from onnxdrop.data.labels import ClassNames, check_class_names, read_class_names
from onnxdrop.data.remembering import inherited
from onnxdrop.data.tokenizer import Tokenizer
from onnxdrop.engine.prepared import PreparedModel
from onnxdrop.errors import InputError
from onnxdrop.fits.fit import Fit
from onnxdrop.fits.stored import Record
from onnxdrop.model_io import Model
from onnxdrop.options import Options
from onnxdrop.options.reading import PATH_OPTIONS
from onnxdrop.tasks.common.choosing import whole_task
from onnxdrop.tasks.common.task import Task

# The options on which a card depends.
CARD_OPTIONS: Final = ("task", "outputs", "class_names", "tokenizer", "preprocessor", "remembered")
_ADDED_TOKENS, _SPARE_SHARE, _SPARE_ROWS = 8, 1.03, 128


def read_card(model: Model, options: Options, calibration: Record[Fit] | None) -> ModelCard:
    task, given = whole_task(options.sampling.task), _as_names(options.decision.class_names)
    stated = ModelCard() if calibration and calibration.ignores_card else stated_card(model)
    names = given or (calibration and calibration.class_names) or None
    if task and task.config_beside and not names:
        place = getattr(options.reading, task.config_beside) or inherited(options.reading).get(task.config_beside)
        names = stated.class_names or (_names_beside(place, "text" if task.texts else "image") if place else None)
    problem_type = given.problem_type if isinstance(given, ClassNames) else None
    return ModelCard(class_names=names, problem_type=problem_type).over(stated)


def usable_names(
    card: ModelCard,
    options: Options,
    calibration: Record[Fit] | None,
    prepared: PreparedModel,
    tasks: Mapping[str, Task],
) -> Sequence[str] | None:
    """A model's own names for its classes may be those of an output that this run does not read as such."""
    is_given = options.decision.class_names is not None or bool(calibration and calibration.class_names)
    classifiers = [name for name, task in tasks.items() if task.is_classifier]
    count, protos = len(card.class_names or ()), (prepared.model.proto, prepared.model.source)
    if is_given or prepared.whole_task or any(has_classes(each, count, classifiers) for each in protos):
        return card.class_names
    return None


def card_settings(card: ModelCard, options: Options) -> dict[str, Any]:
    """What an engine is told of it. Only the reading of a detector's outputs goes by the number of names."""
    task = whole_task(options.sampling.task)
    classes = len(card.class_names) if task and not task.is_reduced and card.class_names else None
    return {"problem_type": card.problem_type, "detector": card.detector, "classes": classes}


def within_reach(reading: Mapping[str, Any], model: Model) -> Mapping[str, Any]:
    """A worker on another machine lacks the files that came with a Hugging Face model, and fetches them by its name."""
    if not (repository := model.neighbours.repository):
        return reading
    return {
        **reading,
        **{name: repository for name in PATH_OPTIONS if name in reading and not os.path.exists(reading[name])},
    }


def check_vocabulary(tokenizer: Tokenizer, model: Model) -> None:
    """Refuse a tokenizer that merely lies beside the model. A table of embeddings may have a few rows to spare."""
    size, lengths = tokenizer.size, table_rows(model.source)
    if lengths and not any(size - _ADDED_TOKENS <= rows <= size * _SPARE_SHARE + _SPARE_ROWS for rows in lengths):
        raise InputError(
            f"the tokenizer beside the model has {size:,} tokens, but the model has no table of as many embeddings, so "
            "it seems to be another model's. Give the model's own with --tokenizer."
        )


def _as_names(given: object) -> Sequence[str] | None:
    """A caller's class names, or those that a text or a path stands for."""
    if isinstance(given, str | os.PathLike):
        return read_class_names(given)
    return given if isinstance(given, ClassNames) else check_class_names(given)


def _names_beside(place: str, extra: str) -> list[str] | None:
    config = find_file(place, "config.json", extra, needed=False)
    return read_class_names(config) if config and "id2label" in load_config(config) else None
