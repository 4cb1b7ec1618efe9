"""The calibration file: JSON that mirrors `Record`. docs/calibration.md describes it, and it may only be added to."""

import base64
import dataclasses
import json
import os
from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec

from onnxdrop.atomic import note_read, replacing
from onnxdrop.calibration.conformal import Amount, Count
from onnxdrop.calibration.fits import Fit
from onnxdrop.calibration.novelty import Novelty
from onnxdrop.calibration.reference import SIGNAL
from onnxdrop.calibration.tables import FITS, HEADS
from onnxdrop.data.options import Remembered
from onnxdrop.errors import InputError
from onnxdrop.pipeline.prints import FINGERPRINT_BYTES

FORMAT = "onnxdrop-calibration"
VERSION = 2
LARGEST_FILE = 64 * 2**20
# The members that a file may lack. They are written only where they are set.
LATER: tuple[str, ...] = ("rows", "shared_masks", "row_keys", "sure", "precision", "reading", "class_names")
LATER += ("method", "head", "risk", "max_error", "sets", "novelty", "reference", "over", "ignore_index", "places")

_Rate = Annotated[float, msgspec.Meta(ge=0, lt=1)]
_F = TypeVar("_F", bound=Fit, covariant=True)


@dataclass(frozen=True)
class Sampling:
    """The arguments of MonteCarlo that shape its estimates."""

    task: str
    samples: Count
    sites: str | None
    rate: _Rate | None
    tolerance: Amount | None
    min_samples: Count
    rows: int | str | None = None
    shared_masks: bool | None = None
    sure: Amount | None = None
    precision: str | None = None


@dataclass(frozen=True)
class Trial:
    """One candidate of the search. `passes` is its cost, if known; `log_loss` is None if that is over the limit."""

    sites: str
    rate: _Rate
    passes: Amount | None
    log_loss: Annotated[float, msgspec.Meta(le=1e308)] | None


@dataclass(frozen=True, kw_only=True)
class Record(Generic[_F]):
    """Everything that a calibration knows.

    Attributes:
        version: of the format. Version 1 knew no sites inside If, Loop and Scan.
        columns: the number of classes or targets.
        rows: how many labelled rows there were, for tuning and held out.
        one_pass: the baseline, fitted on the same rows as `monte_carlo`.
        fingerprints: short hashes of the rows' inputs, end to end.
        row_keys: how the commands key the rows of a file. Without it, by their position.
        reading: how the rows were read, if they came from files.
        method: with "one-pass", both fits are of a plain pass.
        risk: the default of `Calibration.apply`, as `coverage` is.
        reference: the signals of some held-out rows, for `drift`.
        over: what a label belongs to, if not to a row. The coverage is then the mean over rows of a share of those.
    """

    version: int = VERSION
    model_hash: str
    output: str
    columns: Count
    rows: Count
    seed: int
    coverage: Annotated[float, msgspec.Meta(gt=0, lt=1)]
    sampling: Sampling
    search: tuple[Trial, ...]
    notices: tuple[str, ...]
    monte_carlo: _F
    one_pass: _F
    fingerprints: bytes
    row_keys: Annotated[str, msgspec.Meta(pattern="^(position|content)$")] | None = None
    reading: Remembered | None = None
    class_names: tuple[str, ...] | None = None
    method: Annotated[str, msgspec.Meta(pattern="^one-pass$")] | None = None
    head: str | None = None
    risk: Annotated[float, msgspec.Meta(gt=0, lt=1)] | None = None
    reference: dict[str, bytes] | None = None
    novelty: Novelty | None = None
    over: Annotated[str, msgspec.Meta(pattern="^(pixels|tokens|words)$")] | None = None
    ignore_index: int | None = None

    def __post_init__(self) -> None:
        if len(self.fingerprints) % FINGERPRINT_BYTES:
            raise ValueError("fingerprints is cut short")
        if any(bool(fit.conformal.places) != bool(self.over) for fit in (self.monte_carlo, self.one_pass)):
            raise ValueError("over and places should come together")
        if any(not values or len(values) % SIGNAL.itemsize for values in (self.reference or {}).values()):
            raise ValueError("reference is cut short")
        if (
            self.head != "quantiles"
            and min(self.monte_carlo.conformal.scores[0], self.one_pass.conformal.scores[0]) < 0
        ):
            raise ValueError("scores should be >= 0")
        for name, value in (
            ("class_names", self.class_names),
            *vars(self.monte_carlo).items(),
            *vars(self.one_pass).items(),
        ):
            if isinstance(value, tuple) and len(value) != self.columns:
                raise ValueError(f"{name} should hold {self.columns} numbers, but holds {len(value)}")

    def members(self) -> dict[str, Any]:
        """As the file holds them: a fit's long list of scores comes last."""

        def written(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            pairs.sort(key=lambda pair: pair[0] == "conformal")
            return {key: value for key, value in pairs if key not in LATER or value is not None}

        return dataclasses.asdict(self, dict_factory=written)

    def summary(self) -> dict[str, Any]:
        """The members of the file, without the long lists."""
        members = self.members()
        del members["version"], members["fingerprints"]
        for fit in ("monte_carlo", "one_pass"):
            del members[fit]["conformal"]["scores"]
            members[fit].pop("risk", None)
        members.pop("reference", None)
        members.get("novelty", {}).pop("bank", None)
        return members


def save(record: Record[Fit], path: str | os.PathLike[str]) -> None:
    document = {"format": FORMAT, **record.members()}
    encode = json.JSONEncoder(allow_nan=False, default=lambda data: base64.b64encode(data).decode()).encode
    lines = (f"  {encode(key)}: {encode(value)}" for key, value in document.items())
    with replacing(path) as temporary:
        temporary.write_bytes(("{\n" + ",\n".join(lines) + "\n}\n").encode())


def load(path: str | os.PathLike[str]) -> Record[Fit]:
    again = "Give a file that `onnxdrop calibrate` wrote."
    note_read(path)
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
        if (version := msgspec.convert(document.get("version"), Count)) > VERSION:
            raise InputError(
                f"{path} has format version {version}, but this onnxdrop reads up to {VERSION}. Upgrade onnxdrop."
            )
        task = msgspec.convert(document.get("sampling"), Sampling).task
        if task not in FITS:
            raise msgspec.ValidationError(f"{task!r:.40} is no task that can be calibrated")
        head = msgspec.convert(document.get("head"), Literal["mean-variance", "quantiles"] | None)
        return msgspec.convert(document, Record[HEADS.get(head, FITS[task])])  # type: ignore[misc,no-any-return]
    except msgspec.ValidationError as damage:
        raise InputError(f"the calibration {path} is damaged: {damage}. Run `onnxdrop calibrate` again.") from None
