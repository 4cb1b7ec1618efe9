"""The calibration file: JSON that mirrors `Record`. docs/calibration.md describes it, and it may only be added to."""

import base64
import dataclasses
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec

from onnxdrop.atomic import destination, note_read, replacing
from onnxdrop.errors import InputError, OptionError
from onnxdrop.fits.classifier import ClassifierFit
from onnxdrop.fits.columns import Histogram
from onnxdrop.fits.conformal import Amount, Count
from onnxdrop.fits.detector import DetectorFit
from onnxdrop.fits.digest import InputDigest
from onnxdrop.fits.fit import Fit
from onnxdrop.fits.migration import migrated
from onnxdrop.fits.novelty import Novelty
from onnxdrop.fits.reference import SIGNAL
from onnxdrop.fits.tables import FITS, HEADS
from onnxdrop.options.reading import PATH_OPTIONS, ReadOptions, Remembered
from onnxdrop.options.sampling import Sampling
from onnxdrop.tasks import NAMES, task_named
from onnxdrop.tasks.common.task import LABELS, OBJECTS

FORMAT = "onnxdrop-calibration"
VERSION = 3
LARGEST_FILE = 64 * 2**20
# The members that are written even where they are not set.
_ALWAYS = ("task", "samples", "sites", "rate", "tolerance", "min_samples", "passes", "log_loss", "width")
# The sampling options that a calibration fixes, less those that have members of their own.
FIXED = tuple(
    each.name
    for each in dataclasses.fields(Sampling)
    if not each.metadata.get("free") and each.name not in ("outputs", "calibrated", "one_pass", "taps")
)
_MOST_UPS = 2
_Rate = Annotated[float, msgspec.Meta(ge=0, lt=1)]
_F = TypeVar("_F", bound=Fit, covariant=True)


def stored_sampling(sampling: Sampling) -> dict[str, Any]:
    """As `Record.sampling` holds it."""
    values = {name: getattr(sampling, name) for name in FIXED}
    return {name: value for name, value in values.items() if name in _ALWAYS or value != getattr(Sampling, name)}


@dataclass(frozen=True)
class Trial:
    """One candidate of the search. `passes` is its cost, if known; `log_loss` is None if that is over the limit.

    `rate` is None where the sites have their own.
    """

    sites: str
    rate: _Rate | None
    passes: Amount | None
    log_loss: Annotated[float, msgspec.Meta(le=1e308)] | None


@dataclass(frozen=True, kw_only=True)
class Record(Generic[_F]):
    """Everything that a calibration knows.

    Attributes:
        sampling: the options that it fixes, by name. Those that are missing have their defaults.
        columns: the number of classes or targets.
        rows: how many labelled rows there were, for tuning and held out.
        one_pass: the baseline, fitted on the same rows as `monte_carlo`.
        row_keys: how rows are keyed. Without it, by their numbers if they have any.
        reading: how the rows were read.
        method: with "one-pass", both fits are of a plain pass.
        risk: the default of `Calibration.apply`, as `coverage` is.
        reference: the signals of some held-out rows, for `drift`.
        histograms: of a table's columns by name, for `drift` too.
        over: what a label belongs to, if not to a row. The coverage is then the mean over rows of a share of those.
        target_axis: where a map of values has its targets, with the rows first, if it has such an axis.
        category_ids: for each of a detector's classes, that of COCO's annotations, if its labels were those.
        ignores_card: it was made when nothing that a model states was read, and so holds without that.
        file: the file that it was loaded from. It is not stored.
    """

    model_hash: str
    output: str
    columns: Count
    rows: Count
    seed: int
    coverage: Annotated[float, msgspec.Meta(gt=0, lt=1)]
    sampling: dict[str, Any]
    search: tuple[Trial, ...]
    notices: tuple[str, ...]
    monte_carlo: _F
    one_pass: _F
    input_digest: InputDigest | None = None
    row_keys: Annotated[str, msgspec.Meta(pattern="^(position|content)$")] | None = None
    reading: Remembered | None = None
    class_names: tuple[str, ...] | None = None
    method: Annotated[str, msgspec.Meta(pattern="^one-pass$")] | None = None
    head: str | None = None
    risk: Annotated[float, msgspec.Meta(gt=0, lt=1)] | None = None
    reference: dict[str, bytes] | None = None
    histograms: dict[str, Histogram] | None = None
    novelty: Novelty | None = None
    over: Annotated[str, msgspec.Meta(pattern="^(pixels|tokens|words|objects)$")] | None = None
    target_axis: Annotated[int, msgspec.Meta(ge=1, le=8)] | None = None
    ignore_index: int | None = None
    output_covers: Annotated[str, msgspec.Meta(pattern="^(image|centre)$")] | None = None
    category_ids: tuple[int | None, ...] | None = None
    ignores_card: bool = False
    file: str | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        try:
            msgspec.convert(self.sampling | {"one_pass": self.method is not None}, Sampling)
            msgspec.convert(self.reading.options if self.reading else {}, ReadOptions)
        except (msgspec.ValidationError, OptionError) as error:
            raise ValueError(f"an option is wrong: {error}") from None
        for fit in (self.monte_carlo, self.one_pass):
            if bool(fit.conformal.places) != (bool(self.over) or fit.calibrator == LABELS):
                raise ValueError("over and places should come together")
            if (
                isinstance(fit, ClassifierFit | DetectorFit)
                and fit.by_class
                and len(fit.by_class.classes) != self.columns
            ):
                raise ValueError(f"by_class should hold {self.columns} classes")
        if any(not values or len(values) % SIGNAL.itemsize for values in (self.reference or {}).values()):
            raise ValueError("reference is cut short")
        if (
            self.head != "quantiles"
            and min(self.monte_carlo.conformal.scores[0], self.one_pass.conformal.scores[0]) < 0
        ):
            raise ValueError("scores should be >= 0")
        for name, value in (
            ("class_names", self.class_names),
            ("category_ids", self.category_ids),
            *vars(self.monte_carlo).items(),
            *vars(self.one_pass).items(),
        ):
            if isinstance(value, tuple) and len(value) != self.columns:
                raise ValueError(f"{name} should hold {self.columns} numbers, but holds {len(value)}")

    @property
    def task(self) -> str:
        return str(self.sampling["task"])

    @property
    def fixed(self) -> dict[str, Any]:
        """The sampling options that it holds for, by name, where those are stored."""
        known = {name: value for name, value in self.sampling.items() if name in FIXED}
        if self.method is not None:
            known["one_pass"] = True
        # A detector's objects come from several outputs.
        return known | {"outputs": self.sampling.get("outputs") if self.over == OBJECTS else [self.output]}

    def members(self) -> dict[str, Any]:
        """As the file holds them: a fit's long lists of scores come last."""

        def written(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
            pairs.sort(key=lambda pair: pair[0] in ("conformal", "by_class"))
            return {key: value for key, value in pairs if key in _ALWAYS or not (value is None or value is False)}

        plain = dataclasses.replace(self, file=None, notices=tuple(map(str, self.notices)))
        return dataclasses.asdict(plain, dict_factory=written)

    def summary(self) -> dict[str, Any]:
        """The members of the file, without the long lists."""
        members = self.members()
        members.pop("input_digest", None)
        for fit in ("monte_carlo", "one_pass"):
            del members[fit]["conformal"]["scores"]
            members[fit].pop("risk", None)
            if by_class := members[fit].get("by_class"):
                members[fit]["by_class"] = {"rows": [each["rows"] if each else 0 for each in by_class["classes"]]}
        for name in ("reference", "histograms"):
            members.pop(name, None)
        for name in ("statistics", "bank"):
            members.get("novelty", {}).pop(name, None)
        return members


def save(record: Record[Fit], path: str | os.PathLike[str]) -> None:
    folder = destination(path, follow_link=True).parent
    record = _with_places(record, lambda place: _relative(place, folder))
    document = {"format": FORMAT, "version": VERSION, **record.members()}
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
        document = migrated(document, version)
        task = msgspec.convert(document.get("sampling"), dict[str, Any]).get("task")
        if task not in NAMES or (fit := FITS.get(task_named(task).calibrator)) is None:
            raise msgspec.ValidationError(f"{task!r:.40} is no task that can be calibrated")
        head = msgspec.convert(document.get("head"), Literal["mean-variance", "quantiles"] | None)
        record: Record[Fit] = msgspec.convert(document, Record[HEADS.get(head, fit)])  # type: ignore[misc]
    except msgspec.ValidationError as damage:
        raise InputError(f"the calibration {path} is damaged: {damage}. Run `onnxdrop calibrate` again.") from None
    folder = destination(path, follow_link=True).parent
    record = _with_places(record, lambda place: os.path.normpath(folder / place) if place.startswith(".") else place)
    return dataclasses.replace(record, file=os.path.abspath(path))


def _with_places(record: Record[Fit], change: Callable[[str], str]) -> Record[Fit]:
    """With other paths for its tokenizer and its preprocessor."""
    if record.reading is None:
        return record
    options = record.reading.options
    changed = options | {name: change(options[name]) for name in PATH_OPTIONS if options.get(name)}
    return dataclasses.replace(record, reading=dataclasses.replace(record.reading, options=changed))


def _relative(place: str, folder: Path) -> str:
    """A path that starts with a dot, and tells nothing of the folders above. A Hugging Face name stays as it is.

    What is not near the calibration keeps only its own name. It must then be put beside the file, or be given again.
    """
    if not os.path.isabs(place):
        return place
    path = Path(os.path.realpath(os.path.dirname(place)), os.path.basename(place))
    for ups, parent in enumerate([folder, *folder.parents][: _MOST_UPS + 1]):
        if path.is_relative_to(parent) and (not ups or len(parent.parts) > 2):
            return "/".join([*([".."] * ups or ["."]), *path.relative_to(parent).parts])
    return f"./{path.name}"
