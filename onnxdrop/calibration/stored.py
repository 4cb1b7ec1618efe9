"""The calibration file: JSON that mirrors `Record`. docs/calibration.md describes it, and it may only be added to."""

import base64
import binascii
import dataclasses
import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from onnxdrop.atomic import replacing
from onnxdrop.calibration.classifier import COLDEST, HOTTEST, ClassifierFit
from onnxdrop.calibration.conformal import MOST_SCORES, Conformal
from onnxdrop.calibration.fits import Fit
from onnxdrop.calibration.regressor import RegressorFit
from onnxdrop.calibration.tables import FITS
from onnxdrop.engine.settings import CONTENT, NO_ROWS, POSITION
from onnxdrop.errors import InputError

FORMAT = "onnxdrop-calibration"
VERSION = 1
LARGEST_FILE = 64 * 2**20
FINGERPRINT_BYTES = 6
# The members that a file may lack. They are written only where they are set.
LATER = ("rows", "shared_masks", "row_keys")


@dataclass(frozen=True)
class Sampling:
    """The arguments of MonteCarlo that shape its estimates."""

    task: str
    samples: int
    sites: str | None
    rate: float | None
    tolerance: float | None
    min_samples: int
    rows: int | str | None = None
    shared_masks: bool | None = None


@dataclass(frozen=True)
class Trial:
    """One candidate of the search. `passes` is its cost, if known; `log_loss` is None if that is over the limit."""

    sites: str
    rate: float
    passes: float | None
    log_loss: float | None


@dataclass(frozen=True, kw_only=True)
class Record:
    """Everything that a calibration knows.

    Attributes:
        columns: the number of classes or targets.
        rows: how many labelled rows there were, for tuning and held out.
        one_pass: the baseline, fitted on the same rows as `monte_carlo`.
        fingerprints: short hashes of the rows' inputs, end to end.
        row_keys: how the commands key the rows of a file. Without it, by their position.
    """

    model_hash: str
    output: str
    columns: int
    rows: int
    seed: int
    coverage: float
    sampling: Sampling
    search: tuple[Trial, ...]
    notices: tuple[str, ...]
    monte_carlo: Fit
    one_pass: Fit
    fingerprints: bytes
    row_keys: str | None = None

    def members(self) -> dict[str, Any]:
        """As the file holds them: a fit's long list of scores comes last."""

        def written(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            pairs.sort(key=lambda pair: pair[0] == "conformal")
            return {key: value for key, value in pairs if key not in LATER or value is not None}

        return dataclasses.asdict(self, dict_factory=written)

    def summary(self) -> dict[str, Any]:
        """The members of the file, without the two long lists."""
        members = self.members()
        del members["fingerprints"]
        for fit in ("monte_carlo", "one_pass"):
            del members[fit]["conformal"]["scores"]
        return members


def save(record: Record, path: str | os.PathLike[str]) -> None:
    document = {"format": FORMAT, "version": VERSION, **record.members()}
    document["fingerprints"] = base64.b64encode(record.fingerprints).decode()
    lines = (f"  {json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in document.items())
    with replacing(path) as temporary:
        temporary.write_bytes(("{\n" + ",\n".join(lines) + "\n}\n").encode())


def load(path: str | os.PathLike[str]) -> Record:
    again = "Give a file that `onnxdrop calibrate` wrote."
    try:
        with open(path, "rb") as file:
            text = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"cannot read the calibration {path}: {error.strerror or error}. {again}") from error
    if len(text) > LARGEST_FILE:
        raise InputError(f"{path} is over {LARGEST_FILE >> 20} MiB, which no calibration is. {again}")
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the calibration {path} is not JSON ({error}). {again}") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{path} is JSON, but not a calibration. {again}")
    try:
        fields = _Fields(document, "")
        if (version := fields.count("version")) > VERSION:
            raise InputError(
                f"{path} has format version {version}, but this onnxdrop reads up to {VERSION}. Upgrade onnxdrop."
            )
        return _record(fields)
    except _DamageError as damage:
        raise InputError(f"the calibration {path} is damaged: {damage}. Run `onnxdrop calibrate` again.") from None


class _DamageError(Exception):
    pass


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) <= sys.float_info.max


@dataclass(frozen=True)
class _Fields:
    """A JSON object whose members are checked as they are read. Members that nobody asks for are ignored."""

    members: dict[str, Any]
    place: str

    def get(self, key: str, expected: str, valid: Callable[[Any], object]) -> Any:
        if key not in self.members:
            raise _DamageError(f"{self.place}{key} is missing")
        if not valid(self.members[key]):
            raise _DamageError(f"{self.place}{key} should be {expected}, but is {self.members[key]!r:.40}")
        return self.members[key]

    def part(self, key: str) -> "_Fields":
        return _Fields(self.get(key, "an object", lambda value: isinstance(value, dict)), f"{self.place}{key}.")

    def text(self, key: str) -> str:
        return str(self.get(key, "text", lambda value: isinstance(value, str)))

    def count(self, key: str) -> int:
        return int(
            self.get(key, "a positive whole number", lambda value: _is_number(value) and 0 < value == value // 1)
        )

    def number(self, key: str, expected: str = "a number", valid: Callable[[float], bool] = lambda _: True) -> float:
        return float(self.get(key, expected, lambda value: _is_number(value) and valid(value)))

    def rate(self, key: str) -> float:
        return self.number(key, "at least 0 and under 1", lambda value: 0 <= value < 1)

    def list_of(self, key: str, expected: str, valid: Callable[[Any], bool]) -> list[Any]:
        found = self.get(key, f"a list of {expected}", lambda value: isinstance(value, list) and all(map(valid, value)))
        return list(found)

    def numbers(self, key: str, length: int, *, positive: bool = False) -> tuple[float, ...]:
        expected = "positive numbers" if positive else "numbers from 0 up"
        values = self.list_of(
            key, expected, lambda value: _is_number(value) and (value > 0 if positive else value >= 0)
        )
        if len(values) != length:
            raise _DamageError(f"{self.place}{key} should hold {length} numbers, but holds {len(values)}")
        return tuple(map(float, values))

    def later(self, key: str, *choices: object) -> Any:
        expected = f"such as {json.dumps(choices[0])}"
        return self.get(key, expected, lambda value: value in choices) if key in self.members else None

    def optional(self, key: str, read: Callable[[str], Any]) -> Any:
        return None if self.get(key, "", lambda _: True) is None else read(key)


def _record(fields: _Fields) -> Record:
    part = fields.part("sampling")
    sampling = Sampling(
        task=part.get("task", " or ".join(FITS), lambda value: value in list(FITS)),
        samples=part.count("samples"),
        sites=part.optional("sites", part.text),
        rate=part.optional("rate", part.rate),
        tolerance=part.optional("tolerance", part.number),
        min_samples=part.count("min_samples"),
        rows=part.later("rows", NO_ROWS, *range(64)),
        shared_masks=part.later("shared_masks", True),
    )
    try:
        fingerprints = base64.b64decode(fields.text("fingerprints").encode(errors="replace"), validate=True)
    except binascii.Error:
        raise _DamageError("fingerprints is not base64") from None
    if len(fingerprints) % FINGERPRINT_BYTES:
        raise _DamageError("fingerprints is cut short")
    columns = fields.count("columns")
    trials = [_Fields(each, "search.") for each in fields.list_of("search", "objects", lambda x: isinstance(x, dict))]
    return Record(
        model_hash=fields.text("model_hash"),
        output=fields.text("output"),
        columns=columns,
        rows=fields.count("rows"),
        seed=fields.get("seed", "a whole number", lambda value: type(value) is int),
        coverage=fields.number("coverage", "between 0 and 1", lambda value: 0 < value < 1),
        sampling=sampling,
        search=tuple(
            Trial(
                each.text("sites"),
                each.rate("rate"),
                each.optional("passes", each.number),
                each.optional("log_loss", each.number),
            )
            for each in trials
        ),
        notices=tuple(fields.list_of("notices", "texts", lambda value: isinstance(value, str))),
        monte_carlo=_fit(fields.part("monte_carlo"), sampling.task, columns),
        one_pass=_fit(fields.part("one_pass"), sampling.task, columns),
        fingerprints=fingerprints,
        row_keys=fields.later("row_keys", POSITION, CONTENT),
    )


def _fit(fields: _Fields, task: str, columns: int) -> Fit:
    part = fields.part("conformal")
    rows = part.count("rows")
    conformal = Conformal(rows, part.numbers("scores", min(rows, MOST_SCORES)))
    if list(conformal.scores) != sorted(conformal.scores):
        raise _DamageError(f"{part.place}scores is not in rising order")
    if FITS[task] is RegressorFit:
        noise = fields.numbers("noise", columns, positive=True)
        return RegressorFit(conformal, fields.numbers("scale", columns), noise, fields.numbers("usual_std", columns))
    expected = f"between {COLDEST} and {HOTTEST}"
    return ClassifierFit(conformal, fields.number("temperature", expected, lambda value: COLDEST <= value <= HOTTEST))
