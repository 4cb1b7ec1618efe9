"""From a caller's rows, in files or in memory, to a source that is read as the sampler's task needs."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Final

import numpy as np

from onnxdrop.data import ReadOptions, Source, read_class_names
from onnxdrop.data.formats import is_image
from onnxdrop.data.hub import find_file, load_config
from onnxdrop.data.labels import ClassNames, check_class_names, problem_of
from onnxdrop.data.options import Passages
from onnxdrop.data.source import PathLike, in_arrays, in_columns
from onnxdrop.data.tables.table import fold
from onnxdrop.data.tokenizer import Tokenizer
from onnxdrop.engine.monte_carlo import MonteCarlo, settings_of
from onnxdrop.engine.settings import AUTO, Settings
from onnxdrop.errors import InputError
from onnxdrop.tasks import Task
from onnxdrop.tasks.boxes import Boxes

# In memory, the column that holds the paths of images.
PATH: Final = "path"

Inputs = PathLike | Sequence[PathLike] | Mapping[str, Any]


class Opener:
    """It can open many inputs, and loads a tokenizer for those in memory once."""

    def __init__(self, sampler: MonteCarlo, options: ReadOptions | None) -> None:
        task, self._specs = settings_of(sampler).listed, sampler.inputs
        options = options or ReadOptions()
        self.options = Passages(**vars(options), texts=task.texts) if task and task.texts else options
        remembered = self.options.remembered.options if self.options.remembered else {}
        self._tokenizer: str | None = self.options.tokenizer or remembered.get("tokenizer")
        if task and task.texts and not self._tokenizer:
            raise InputError(f"the task {task.name} answers in the text's own words. Give texts, and --tokenizer.")

    def open(self, inputs: Inputs) -> Source:
        # A data frame has keys, but is no Mapping.
        inputs = (
            {name: np.asarray(cells) for name, cells in inputs.items()}
            if hasattr(inputs, "columns") and hasattr(inputs, "items")
            else inputs
        )
        if not isinstance(inputs, Mapping):
            if not isinstance(inputs, str | os.PathLike) and not all(isinstance(p, str | os.PathLike) for p in inputs):
                raise InputError("inputs must be paths, or map the names of inputs or columns to their rows.")
            return Source(inputs, self._specs, self.options)
        if self.has_inputs(inputs):
            return in_arrays(inputs, self._specs, self.options)
        if self._tokenizer:
            return in_columns(inputs, self._specs, self._for_texts(inputs), self._loaded)
        if others := [path for path in inputs[PATH] if not is_image(Path(str(path)))]:
            raise InputError(f"each cell of the column {PATH!r} must name one image, but one is {others[0]!r}.")
        return Source(list(inputs[PATH]), self._specs, self.options)

    def has_inputs(self, columns: Mapping[str, Any]) -> bool:
        """Whether these are the model's own arrays, and neither texts nor the paths of images."""
        given = [columns[spec.name] for spec in self._specs if spec.name in columns]
        named = bool(given) and not (self._tokenizer and isinstance(next(iter(given[0]), None), str))
        return not self.options.tokenizer and (named or not (self._tokenizer or PATH in columns))

    def _for_texts(self, columns: Mapping[str, Any]) -> ReadOptions:
        """A program need not call a row's one text as the calibration's file did."""
        before = self.options.remembered
        names = list(chain(*before.features.values())) if before else []
        if not before or len(names) != 1 or fold(names[0]) in {fold(str(name)) for name in columns}:
            return self.options
        return replace(self.options, remembered=replace(before, features={}, width=None))

    @cached_property
    def _loaded(self) -> Tokenizer:
        return Tokenizer(str(self._tokenizer))


def as_names(given: object) -> list[str] | None:
    """A caller's class names, or those that a text or a path stands for. A config's `problem_type` stays with them."""
    if isinstance(given, str | os.PathLike):
        return read_class_names(given)
    return given if isinstance(given, ClassNames) else check_class_names(given)


def names_for(
    task: type[Task] | None, given: Sequence[str] | None, options: ReadOptions | None
) -> Sequence[str] | None:
    """Entities and objects take their labels from the config.json beside the tokenizer or preprocessor."""
    if given or not task or not options or task.texts > 1:
        return given
    if not (place := options.tokenizer if task.texts else options.preprocessor):
        return None
    config = find_file(place, "config.json", "text" if task.texts else "image", needed=False)
    return read_class_names(config) if config and "id2label" in load_config(config) else None


def with_names(settings: Settings, given: Sequence[str] | None, options: ReadOptions | None) -> Settings:
    """With what the class names tell: a detector's number of classes, or a task that the settings leave open."""
    if settings.listed is Boxes and (names := names_for(Boxes, given, options)):
        return replace(settings, classes=len(names))
    is_open = settings.task == AUTO or isinstance(settings.task, Mapping)
    return replace(settings, problem_type=problem) if is_open and (problem := problem_of(given)) else settings
