"""The command that deploys the winner of an evaluation."""

import dataclasses
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from onnxdrop.calibration.examples import label_column
from onnxdrop.data.labels import ClassNames
from onnxdrop.data.opening import Inputs
from onnxdrop.data.remembering import how_read
from onnxdrop.data.source import Source
from onnxdrop.fits.fit import Fit
from onnxdrop.fits.stored import Record
from onnxdrop.options import FLAGS, FOR_CALIBRATE
from onnxdrop.options.decision import MC, ONE_PASS
from onnxdrop.options.declaring import changed_in, flag_of
from onnxdrop.options.reading import IMAGE, KEYS, TEXT, ReadOptions
from onnxdrop.options.sampling import AUTO, FOR_ONE_PASS
from onnxdrop.predict.predictor import Predictor


def deploying_command(
    predictor: Predictor,
    source: Source,
    *,
    model: object,
    inputs: Inputs,
    labels: Any,
    output: str | None,
    sampled: bool,
) -> str:
    """With the options under which one of the two methods was measured. What came as arrays has a placeholder.

    Rows that tested a calibration must stay apart from the next one, so they have a placeholder too.
    """
    if record := predictor.calibration:
        if sampled != predictor.engine.settings.one_pass:
            return _infer_command(predictor, record, model)
        inputs, labels = "CALIBRATION_ROWS", label_column(labels, inputs)
    paths = inputs if isinstance(inputs, list | tuple) else [inputs]
    words = ["onnxdrop", "calibrate", _path(model, "MODEL"), *(_path(each, "INPUT") for each in paths)]
    words += ["--labels", _path(labels, "LABELS"), *(["--output-name", output] if output else [])]
    options = _decision(predictor) | {"method": MC if sampled else ONE_PASS} | _sampling(predictor, sampled)
    for name, value in (options | changed_in(_spelled_out(predictor.options.reading, source))).items():
        if name in FOR_CALIBRATE and value is not None:
            words += _flag(name, value)
    return shlex.join([*words, "-o", "calibration.json"])


def _infer_command(predictor: Predictor, record: Record[Fit], model: object) -> str:
    """For a calibration that is the winner's already."""
    words = ["onnxdrop", "mc-infer", _path(model, "MODEL"), "INPUT", "--calibration", record.file or "CALIBRATION"]
    for name in ("coverage", "risk"):
        if (value := getattr(predictor.options.decision, name)) != getattr(record, name):
            words += _flag(name, value)
    return shlex.join(words)


def _decision(predictor: Predictor) -> dict[str, Any]:
    names, record = predictor.card.class_names, predictor.calibration
    options = changed_in(dataclasses.replace(predictor.options.decision, class_names=None))
    # The names that the model states need no flag.
    if predictor.options.decision.class_names is not None or (record and record.class_names):
        options["class_names"] = names.source if isinstance(names, ClassNames) else names
    # A user who left novelty out of one file wants it out of the next. One with no reference had no such choice.
    if record and record.reference and record.novelty is None:
        options["novelty"] = False
    if record and record.novelty and record.novelty.false_alarm != predictor.options.decision.false_alarm:
        options["false_alarm"] = record.novelty.false_alarm
    return options


def _sampling(predictor: Predictor, sampled: bool) -> dict[str, Any]:
    used = predictor.engine.settings
    options = {name: value for name, value in changed_in(used).items() if name != "seed"}
    if not sampled:
        return {name: value for name, value in options.items() if name in FOR_ONE_PASS and name != "row_keys"}
    return {"sites": AUTO, "samples": used.samples} | options


def _flag(name: str, value: Any) -> Iterator[str]:
    flag = flag_of(name)
    if isinstance(value, bool):
        yield (FLAGS[name].spelled or flag).split("/")[0 if value else -1]
        return
    if isinstance(value, Mapping):
        value = [f"{key}={each}" for key, each in value.items()]
    for each in value if FLAGS[name].kind == list[str] and not isinstance(value, str) else [value]:
        text = ",".join(map(str, each)) if isinstance(each, Sequence) and not isinstance(each, str) else str(each)
        yield from [f"{flag}={text}"] if text.startswith("-") else [flag, text]


def _spelled_out(reading: ReadOptions, source: Source) -> ReadOptions:
    """Options that read the rows as `source` did, without the calibration that it took some of them from."""
    reading = dataclasses.replace(reading, keep_columns=source.opened.context.options.keep_columns)
    if (before := reading.remembered) is None:
        return reading
    now = how_read(source.opened.context)
    alike = {name for name in before.options if before.width == now.width and not (now.features and name in KEYS)}
    found = {name: value for name, value in before.options.items() if name in TEXT | IMAGE | alike}
    if now.features:
        lists = {f"{key}=" * bool(key and len(now.features) > 1): names for key, names in now.features.items()}
        found["columns"] = [start + ",".join(names) for start, names in lists.items()]
    unset = {name: value for name, value in found.items() if getattr(reading, name) == getattr(ReadOptions, name)}
    return dataclasses.replace(reading, **unset, remembered=None)


def _path(given: object, otherwise: str) -> str:
    return os.fspath(given) if isinstance(given, str | os.PathLike) else otherwise
