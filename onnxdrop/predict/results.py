"""What a run hands back, and what its file records of it."""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnxdrop
from onnxdrop.atomic import check_output, files_read, note_read
from onnxdrop.data.opening import PathLike
from onnxdrop.extras import require
from onnxdrop.notices import Notice
from onnxdrop.options.declaring import changed_in
from onnxdrop.passes.sites.site import DEFAULT_RATE
from onnxdrop.predict.predictor import Predictor
from onnxdrop.writers.results import check_format


@dataclass(frozen=True)
class Results:
    """
    Attributes:
        rows: plain Python values, as the lines of a .jsonl result file hold them.
        metadata: what a result file records.
        totals: the counts that `--json` prints.
        index: that of the input, if it was a data frame of pandas.
    """

    rows: list[dict[str, Any]]
    notices: tuple[Notice, ...]
    metadata: dict[str, Any] = field(default_factory=dict)
    totals: dict[str, Any] = field(default_factory=dict)
    index: Any = field(default=None, repr=False, compare=False)

    def to_pandas(self) -> Any:
        """A DataFrame of `rows`, with the input's own index, or else with the rows' positions as its index."""
        frame = require("pandas", "pandas", "to_pandas").DataFrame(self.rows)
        positions = [row["row"] for row in self.rows]
        return frame.set_axis(positions if self.index is None else self.index.take(positions))


def check_result_file(output: PathLike | None, predictor: Predictor) -> None:
    """Refuse, before the work, one that cannot be written, or that the predictor was made from."""
    if output:
        check_format(output)
        files = (predictor.model.path, predictor.calibration.file if predictor.calibration else None)
        note_read(*(file for file in files if file))
        check_output(output)


def metadata_of(predictor: Predictor, decided: Mapping[str, Any]) -> dict[str, Any]:
    """`decided` holds the reading options that the data decided."""
    engine, options, record = predictor.engine, predictor.options, predictor.calibration
    used = engine.settings
    settings: dict[str, Any] = {"task": options.sampling.task}
    if record:
        settings |= {name: getattr(used, name) for name in ("min_samples", "outputs")}
    settings |= {name: getattr(used, name) for name in changed_in(options.sampling) if name not in ("samples", "seed")}
    if (rate := options.sampling.rate if used.rate is None else used.rate) is not None:
        settings["rate"] = rate
    basis = engine.prepared.basis
    follows_config = record is None and (basis.is_trained or basis.had_no_dropout)
    if follows_config:
        settings["sites"] = basis.spec
        if basis.had_no_dropout and used.rate is None:
            settings["rate"] = DEFAULT_RATE
    settings |= (
        changed_in(options.runtime) | {"device": str(engine.device)} | changed_in(options.reading) | dict(decided)
    )
    settings.pop("threads", None)
    if options.decision.fields:
        settings["fields"] = options.decision.fields
    metadata = {
        "onnxdrop": onnxdrop.__version__,
        "model": predictor.model.path and predictor.model.path.name,
        "model_hash": engine.model_hash,
        "seed": used.seed,
        "samples": used.samples,
        "tasks": {name: task.name for name, task in engine.tasks.items()},
        "settings": {name: list(value) if isinstance(value, tuple) else value for name, value in settings.items()},
    }
    if follows_config:
        metadata["trained_with_dropout"] = basis.is_trained
    if record:
        goal = {
            "file": record.file and os.path.basename(record.file),
            "coverage": options.decision.coverage,
            "risk": options.decision.risk,
        }
        metadata["calibration"] = {name: value for name, value in goal.items() if value}
    return metadata


def with_notices(metadata: Mapping[str, Any], notices: Iterable[Notice]) -> dict[str, Any]:
    """As a file holds them: it shows neither in which order its rows were run, nor in which folders they lay."""
    folders = sorted({f"{path.parent}{os.sep}" for path in files_read() if path.parent.name}, key=len, reverse=True)
    pattern = re.compile("|".join(map(re.escape, folders)))
    ordered = sorted((notice.code, pattern.sub("", notice)) for notice in notices)
    return {**metadata, "notices": [text for _, text in ordered], "notice_codes": [code for code, _ in ordered]}
