"""Every option of sampling, checked once."""

import math
import numbers
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, Self

from onnxdrop.errors import OptionError
from onnxdrop.passes.sites.spec import MAIN_ONLY
from onnxdrop.schema import PREFIX
from onnxdrop.tasks import TASKS, Task
from onnxdrop.tasks.boxes import Boxes
from onnxdrop.tasks.detectors import BOX_FORMATS

POSITION, CONTENT, NO_ROWS, AUTO = "position", "content", "none", "auto"
TAP: Final = f"{PREFIX}tap."
_MOST_THREADS: Final = 1024


class InMain(str):
    """Sites that stay out of subgraphs, as those of a version 1 calibration do. It equals the text that was stored."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The arguments of MonteCarlo. Those that only the model can judge are checked when it is read.

    Attributes:
        calibrated: a calibration will be applied, so rows that the caller does not number are keyed by their content.
        problem_type: what the model's config says of its task.
        watched: where onnxdrop chose the sites, look whether they wreck the answers.
        main_only: as `in=main` among the sites.
        one_pass: the model runs once, with no dropout. That counts as one sample, with a spread of 0.
        classes: how many a detector has, if its class names are known.
        taps: further tensors that a calibration reads. Each estimate carries their means, and they are no outputs.
    """

    samples: int = 30
    seed: int = 0
    sites: str | Sequence[str] | None = None
    rate: float | str | None = None
    task: str | Mapping[str, str] = "auto"
    outputs: Sequence[str] | None = None
    tolerance: float | None = None
    min_samples: int = 6
    rows: int | str | None = None
    row_keys: str | None = None
    shared_masks: bool = False
    sure: float | None = None
    precision: str = "exact"
    min_score: float | None = None
    box_format: str | None = None
    threads: int | None = None
    device: str = "cpu"
    calibrated: bool = False
    problem_type: str | None = None
    watched: bool = True
    main_only: bool = False
    one_pass: bool = False
    classes: int | None = None
    taps: tuple[str, ...] = ()

    @classmethod
    def of(cls, **given: Any) -> Self:
        """None stands for an option's default, and for a fresh seed."""
        return cls(**{name: value for name, value in given.items() if value is not None or name == "seed"})

    def __post_init__(self) -> None:
        if self.seed is None:
            object.__setattr__(self, "seed", secrets.randbits(32))
        if isinstance(self.sites, InMain):
            object.__setattr__(self, "sites", f"{self.sites},{MAIN_ONLY}")
        if self.outputs is not None:
            object.__setattr__(self, "outputs", [self.outputs] if isinstance(self.outputs, str) else list(self.outputs))
        self._integer("seed", -(2**63), 2**63 - 1)
        if self.one_pass:
            object.__setattr__(self, "samples", 1)
        else:
            self._integer("samples", 2, 2**31 - 1, " A spread needs two samples; 30 is usual.")
        self._integer("min_samples", 2, 2**31 - 1)
        if self.threads is not None:
            self._integer("threads", 1, _MOST_THREADS)
        if self.rows not in (None, NO_ROWS):
            self._integer("rows", 0, 63, f" Give the axis of the rows, counted from 0, or {NO_ROWS}.")
        tolerance: object = self.tolerance
        if tolerance is not None and not (isinstance(tolerance, numbers.Real) and 0 < float(tolerance) < math.inf):
            raise OptionError(f"tolerance must be a number above 0, such as 0.005, but is {tolerance!r}.")
        sure: object = self.sure
        if sure is not None and not (isinstance(sure, numbers.Real) and 0 < float(sure) <= 1):
            raise OptionError(f"sure must be a probability above 0, such as 0.995, but is {sure!r}.")
        if self.row_keys not in (None, POSITION, CONTENT):
            raise OptionError(f"row_keys must be {POSITION} or {CONTENT}, but is {self.row_keys!r}.")
        if self.shared_masks not in (False, True):
            raise OptionError(f"shared_masks must be True or False, but is {self.shared_masks!r}.")
        if self.shared_masks and self.row_keys:
            raise OptionError("shared_masks gives all rows one key, so row_keys has no effect. Leave one of them out.")
        self._check_listing()

    @property
    def listed(self) -> type[Task] | None:
        """The task, if it answers with a list of records. Such a task is that of the whole model."""
        tasks = self.task.values() if isinstance(self.task, Mapping) else [self.task]
        return next((task for task in TASKS.values() if task.listing and task.name in tasks), None)

    @property
    def is_adaptive(self) -> bool:
        """Some rows may get fewer samples than others."""
        return self.tolerance is not None or self.sure is not None

    @property
    def tapped(self) -> list[str]:
        """The names under which the graph returns the taps."""
        return [f"{TAP}{at}" for at in range(len(self.taps))]

    def keys_by_content(self, numbered: bool) -> bool:
        """`numbered` says that the caller gave each row an id."""
        unnumbered = self.calibrated and not (numbered or self.shared_masks or self.one_pass)
        return self.row_keys == CONTENT if self.row_keys else unnumbered

    def extras(self) -> dict[str, Any]:
        """The options that records hold only where they are set."""
        names = ("rows", "row_keys", "shared_masks", "sure", "precision", "min_score", "box_format")
        return {
            name: value
            for name in names
            if (value := getattr(self, name)) not in (None, "exact") and value is not False
        }

    def stages(self) -> Iterator[range]:
        """The samples between two looks at the error. The looks are fixed, so that no batching can change a result."""
        start, stop = 0, self.samples if self.tolerance is None else min(self.min_samples, self.samples)
        while start < self.samples:
            yield range(start, stop)
            start, stop = stop, min(stop + max(2, stop // 4), self.samples)

    def _check_listing(self) -> None:
        listed = self.listed
        if listed and isinstance(self.task, Mapping):
            if set(self.task.values()) != {listed.name}:
                raise OptionError(f"the task {listed.name} cannot run beside another. Run each by itself.")
            object.__setattr__(self, "outputs", self.outputs or list(self.task))
            object.__setattr__(self, "task", listed.name)
        if listed and not listed.class_count(2) and self.is_adaptive:
            raise OptionError(f"the task {listed.name} draws every sample. Leave out tolerance and sure.")
        if listed is not Boxes and (self.min_score is not None or self.box_format is not None):
            raise OptionError("min_score and box_format are for a detector. Give --task boxes, or leave them out.")
        score: object = self.min_score
        if score is not None and not (isinstance(score, numbers.Real) and 0 <= float(score) <= 1):
            raise OptionError(f"min_score must be from 0 to 1, such as 0.25, but is {score!r}.")
        if self.box_format not in (None, *BOX_FORMATS):
            raise OptionError(f"box_format must be one of {', '.join(BOX_FORMATS)}, but is {self.box_format!r}.")

    def _integer(self, name: str, lowest: int, highest: int, advice: str = "") -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not lowest <= int(value) <= highest:
            raise OptionError(f"{name} must be an integer from {lowest} to {highest}, but is {value!r}.{advice}")
        object.__setattr__(self, name, int(value))
