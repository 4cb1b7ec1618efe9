"""What a pass returns."""

import os
from dataclasses import replace
from functools import cached_property
from typing import Any, Generic, TypeVar

from onnx import ModelProto

from onnxdrop import model_io

Report = TypeVar("Report")


class Result(Generic[Report]):
    """A rewritten model, and the report of what was done to it."""

    def __init__(self, loaded: model_io.Model, report: Report) -> None:
        self.loaded = loaded
        self.report = report

    @cached_property
    def model(self) -> ModelProto:
        """The model in memory. External data is not read, and stays relative to the source's folder."""
        return self.loaded.to_proto()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model, all or nothing, so that it finds its external data from `path`.

        That includes any change made to `model`.
        """
        loaded = self.loaded
        if "model" in vars(self):
            # Only a model that came from memory can be too long to serialise in one piece.
            loaded = loaded.with_proto(self.model) if loaded.path else model_io.load(self.model)
        self._write(loaded, path)

    def _write(self, loaded: model_io.Model, path: str | os.PathLike[str]) -> None:
        model_io.save(loaded, path)


class TriedResult(Result[Report]):
    """The result of a pass that adds nodes, which a runtime may refuse.

    `save` first tries the model in onnxruntime. Where it cannot, it says so in the report's notices.
    """

    def _write(self, loaded: model_io.Model, path: str | os.PathLike[str]) -> None:
        from onnxdrop.runtime.trial import try_out

        report: Any = self.report
        notices = try_out(loaded, self.loaded.with_proto(self.loaded.source))
        self.report = replace(report, notices=tuple(dict.fromkeys((*report.notices, *notices))))
        super()._write(loaded, path)
