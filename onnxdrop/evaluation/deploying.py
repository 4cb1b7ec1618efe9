"""The command that calibrates the winner of an evaluation."""

import dataclasses
import os
import shlex
from collections.abc import Mapping, Sequence

from onnxdrop.data import ReadOptions, Source
from onnxdrop.data.options import IMAGE, KEYS, TEXT
from onnxdrop.data.source import how_read


def calibrate_command(model: object, inputs: object, options: Mapping[str, object], reading: ReadOptions | None) -> str:
    """What came as arrays has a placeholder, and options that are None or False are left out."""
    paths = inputs if isinstance(inputs, list | tuple) else [inputs]
    words = ["onnxdrop", "calibrate", _path(model, "MODEL"), *(_path(each, "INPUT") for each in paths)]
    reading = reading or ReadOptions()
    given = {each.name: getattr(reading, each.name) for each in dataclasses.fields(reading)}
    given = {name: value for name, value in given.items() if name not in ("label_column", "on_error", "remembered")}
    words += ["--no-header"] * (given["header"] is False)
    for name, value in {**options, "labels": _path(options["labels"], "LABELS"), **given}.items():
        repeated = value if name == "columns" and isinstance(value, list | tuple) else [value]
        for each in (each for each in repeated if each is not None and each is not False):
            text = ",".join(map(str, each)) if isinstance(each, Sequence) and not isinstance(each, str) else str(each)
            flag = f"--{name.replace('_', '-')}"
            words += [flag] if each is True else [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return shlex.join([*words, "-o", "calibration.json"])


def spelled_out(reading: ReadOptions | None, source: Source) -> ReadOptions | None:
    """Options that read the rows as `source` did, without the calibration that it took some of them from."""
    if reading is None or (before := reading.remembered) is None:
        return reading
    now = how_read(source)
    alike = {name for name in before.options if before.width == now.width and not (now.features and name in KEYS)}
    found = {name: value for name, value in before.options.items() if name in TEXT | IMAGE | alike}
    if now.features:
        lists = {f"{key}=" * bool(key and len(now.features) > 1): names for key, names in now.features.items()}
        found["columns"] = [start + ",".join(names) for start, names in lists.items()]
    unset = {name: value for name, value in found.items() if getattr(reading, name) == getattr(ReadOptions, name)}
    return dataclasses.replace(reading, **unset, remembered=None)


def _path(given: object, otherwise: str) -> str:
    return os.fspath(given) if isinstance(given, str | os.PathLike) else otherwise
