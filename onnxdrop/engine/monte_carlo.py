"""Monte Carlo dropout: many passes with dropout on, and what their spread says."""

import itertools
import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from operator import methodcaller
from typing import Any, Final

import numpy as np
from numpy.typing import ArrayLike

from onnxdrop import model_io
from onnxdrop.engine.accuracy import CHECKED_ROWS, Drift
from onnxdrop.engine.estimate import Estimate, rows_first
from onnxdrop.engine.inputs import check_feeds, check_row_ids
from onnxdrop.engine.layout import TOGETHER, Layout
from onnxdrop.engine.machines import Machines
from onnxdrop.engine.program import classes_after_rows
from onnxdrop.engine.report import RunReport
from onnxdrop.engine.settings import AUTO, Settings
from onnxdrop.engine.standing import Comparison, remedy, rows_wanted
from onnxdrop.engine.subject import prepare
from onnxdrop.errors import ModelError, OptionError
from onnxdrop.graph.detectors import stored_class_names
from onnxdrop.runtime.providers import EXACT, Device, resolve_device
from onnxdrop.signature import Array, take_rows
from onnxdrop.tasks.boxes import Boxes
from onnxdrop.tasks.distributions import doubts
from onnxdrop.tasks.values import Task

# Calls with a row or two each are watched only this often.
_WATCHED_CALLS: Final = 4
_WRECKS: Final = "dropout at the usual sites wrecks the model's answers"
_CHOOSING: Final = threading.Lock()

_Rows = tuple[dict[str, Array], Array]
_ESTIMATES, _UNSAMPLED = map(methodcaller, ("estimates", "unsampled"))


class MonteCarlo:
    """Samples a model with dropout on. It can be shared between threads, and pickled.

    A row's masks depend on the seed, its id and the sample's number, and on nothing else in the batch.

    Args:
        model: a path or a ModelProto, which is left as it is.
        seed: None draws one, which `seed` then holds.
        sites: where dropout goes, as for `enable`. By default the model's own, or else the usual places.
        rate: the share of elements to drop. By default each site keeps its own. "auto" lowers that, on the first rows
            that are run, until the answers of a plain pass stand.
        task: "auto", "classification", "probabilities" (classification, of an output that already holds them),
            "multilabel", "segmentation", "regression" or "embedding"; or one of those for each output's name. With
            "entities", "answers" or "boxes", `onnxdrop.infer` gives the answers in the user's terms.
        device: "cpu", "cuda", "cuda:N" or "auto".
        tolerance: stop sampling a row, after at least `min_samples`, once its standard error is under this.
        outputs: the outputs or inner tensors to compute. By default all outputs that hold floats.
        rows: the axis of the first input that holds the rows, or "none" for one row. By default it is found.
        row_keys: a row's id is its "position", which `row_ids` may give, or a hash of its "content".
        shared_masks: all rows of a sample get one mask.
        sure: for classifiers. A row whose plain pass is at least this sure is not sampled.
        precision: "exact", "int8" on the CPU, "tf32" or "float16" on a GPU, or "fast" for the device's best.
        min_score: for boxes, the least score that counts as a detection.
        box_format: for boxes, "xyxy", "yxyx" or "cxcywh", if the outputs leave it open.

    Attributes:
        inputs: what the model takes, and on which axis each input has its rows.
        tasks: the task of each output.
        couples_rows: the model quantises dynamically, with one scale for a batch, so its rows run one at a time.
    """

    def __init__(
        self,
        model: model_io.Source,
        samples: int = 30,
        seed: int | None = 0,
        sites: str | Sequence[str] | None = None,
        rate: float | str | None = None,
        task: str | Mapping[str, str] = "auto",
        threads: int | None = None,
        *,
        device: str = "cpu",
        tolerance: float | None = None,
        min_samples: int = 6,
        outputs: Sequence[str] | None = None,
        rows: int | str | None = None,
        row_keys: str | None = None,
        shared_masks: bool = False,
        sure: float | None = None,
        precision: str = "exact",
        min_score: float | None = None,
        box_format: str | None = None,
    ) -> None:
        given = {name: value for name, value in locals().items() if name not in ("self", "model")}
        self._open(model, Settings(**given))

    @property
    def seed(self) -> int:
        return self._settings.seed

    @property
    def samples(self) -> int:
        return self._settings.samples

    @property
    def notices(self) -> tuple[str, ...]:
        """What was chosen or assumed for the caller. A run can add to them."""
        return (*self._notices.copy(), *self._drift.notices())

    @cached_property
    def model_hash(self) -> str:
        """The SHA-256 of the model as it was given, and of its external weights."""
        return self._subject.model.sha256()

    @property
    def report(self) -> RunReport:
        """For the latest run, or for a likely input before the first."""
        program, latest = self._machines.program(), self._machines.latest
        plan, layout = program.plan, program.layout
        shared, sampled = (
            sum(node.op_type not in ("Constant", "Identity") for node in nodes) for nodes in (plan.prefix, plan.suffix)
        )
        how = plan.kind, plan.reason, str(self._device), self._subject.sites, shared, sampled, plan.narrowed
        return RunReport(
            *how,
            layout.rows,
            layout.reason,
            layout.row_axes(self.inputs),
            self._device.precision,
            latest.replay if latest else None,
        )

    def output_kind(self, name: str) -> str:
        """What an output is read as: "logits", "log_probabilities", "probabilities" or "values"."""
        if name not in self.tasks:
            raise OptionError(f"there is no output {name!r}. The outputs are {list(self.outputs)}.")
        return task_of(self, name).kind

    def run(
        self,
        inputs: Mapping[str, ArrayLike],
        row_ids: ArrayLike | None = None,
        keep_samples: bool = False,
        progress: Callable[[float], object] | None = None,
    ) -> dict[str, Estimate]:
        """The statistics of each output, for any number of rows. A detector has those of its "objects" instead.

        Args:
            row_ids: an integer for each row, 0 to N-1 by default. Give each batch or shard of a data set its own.
            progress: called with the number of rows done since its last call, which can be a fraction.
        """
        feeds, ids = self._keyed(inputs, row_ids)
        if self._settings.rate == AUTO:
            choose_rate(self, [(inputs, row_ids)])
        estimates = self._machines.do(feeds, ids, lambda run: run.estimates(bool(keep_samples), progress or float))
        if self._first is not None:
            self._watch(feeds, ids, estimates)
        if self._device.precision != EXACT and len(self._drift.seen) < CHECKED_ROWS:
            self._check_precision(feeds, ids, estimates)
        if not any(
            each.variance.any() or not each.variance.size or each.samples_used.max() < 2 for each in estimates.values()
        ):
            self._notices[
                "every sample of some rows is the same, so their spread of 0 says nothing about uncertainty. Check "
                "that the dropout's ratio is above 0, that it is not switched off, and that it gets more than zeros."
            ] = None
        return estimates

    def run_plain(self, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """One pass with dropout off, as the model runs in deployment."""
        return {name: values for name, values in plain_with_taps(self, inputs).items() if name in self.outputs}

    def __getstate__(self) -> dict[str, Any]:
        if self._settings.rate == AUTO:
            raise OptionError("rate auto is not settled yet, so each copy would choose its own. Run some rows first.")
        return {name: value for name, value in vars(self).items() if name != "_exact"} | {
            "_made": None,
            "_twin": None,
            "_first": self._first and [],
            "_notices": self._notices.copy(),
        }

    def _open(self, model: model_io.Source, settings: Settings) -> None:
        self._device, model = resolve_device(settings.device, settings.precision), model_io.load(model)
        self._class_names = stored_class_names(model.proto) if settings.listed is Boxes else None
        settings = replace(settings, classes=settings.classes or (len(self._class_names or ()) or None))
        self._settings = settings = replace(settings, precision=self._device.precision)
        self._drift = Drift(settings.precision)
        self._subject = prepare(model, replace(settings, rate=None) if settings.rate == AUTO else settings)
        self._first: list[_Rows] | None = []
        self._comparison = Comparison()
        self._notices: dict[str, None] = {}
        self._made: Machines | None = None
        self._twin: tuple[Settings, MonteCarlo] | None = None
        planner = self._machines.planner
        self.inputs, self.outputs = planner.inputs, self._subject.outputs
        self.tasks = {name: planner.tasks[name].name for name in self.outputs}
        self.couples_rows = self._subject.couples_rows
        self._notices |= dict.fromkeys(filter(None, (self._device.notice, *planner.notices)))

    @property
    def _machines(self) -> Machines:
        """Made anew in a copy, and in a forked child, which has none of the threads of its parent's sessions."""
        if self._made is None or self._made.process != os.getpid():
            self._made = Machines(self._subject, self._settings, self._device, self._notices)
        return self._made

    @cached_property
    def _exact(self) -> "MonteCarlo":
        """A twin in float32 that draws every sample."""
        twin = MonteCarlo.__new__(MonteCarlo)
        settings = replace(self._settings, precision=EXACT, sure=None, tolerance=None)
        changed = {"_settings": settings, "_device": replace(self._device, precision=EXACT), "_notices": {}}
        vars(twin).update(self.__getstate__() | changed)
        return twin

    def _keyed(self, inputs: Mapping[str, ArrayLike], row_ids: ArrayLike | None) -> _Rows:
        feeds, count = check_feeds(self.inputs, inputs, self._device)
        ids = check_row_ids(row_ids, count)
        if keys_by_content(self, numbered=row_ids is not None):
            ids = self._machines.content_ids({name: np.asarray(value) for name, value in feeds.items()})["ids"]
        return feeds, ids

    def _head(self, feeds: dict[str, Array], ids: Array, most: int) -> _Rows:
        """The first rows, if they can run without the others."""
        layout, rows = layout_of(self, feeds), np.arange(min(len(ids), most))
        return (
            (feeds, ids)
            if layout.rows == TOGETHER or layout.whole
            else (take_rows(feeds, self.inputs, rows), ids[rows])
        )

    def _room(self, first: Sequence[_Rows], feeds: dict[str, Array], ids: Array) -> int:
        return rows_wanted(layout_of(self, feeds), feeds, len(ids)) - sum(len(each) for _, each in first)

    def _watch(self, feeds: dict[str, Array], ids: Array, found: Mapping[str, Estimate]) -> None:
        """On the first rows: do the values bear out the tasks, and do onnxdrop's own sites wreck the answers?"""
        with _CHOOSING:
            first, self._first = self._first, None
        if first is None:
            return
        for name, estimate in found.items() if not (first or self._machines.planner.detects) else ():
            mean, axis = rows_first(estimate)["mean"], classes_after_rows(estimate.class_axis, estimate.row_axis)
            self._notices |= dict.fromkeys(doubts(name, task_of(self, name), mean, axis))
        settings = self._settings
        if not (self._subject.placed and settings.watched) or settings.calibrated:
            return
        if (room := self._room(first, feeds, ids)) > 0:
            first.append(head := self._head(feeds, ids, room))
            self._comparison.add(self._machines.do(*head, _UNSAMPLED), found, head[0])
        # A verdict on more rows replaces an earlier one, so that it ends as that of the rate "auto".
        for text in [each for each in self._notices if each.startswith(_WRECKS)]:
            del self._notices[text]
        if damage := self._comparison.damage():
            way_out = remedy(self._subject.sites, partial(self._damage, first))[1]
            self._notices[f"{_WRECKS}: {damage}, on the first rows. {way_out}"] = None
        if room > len(ids) and len(first) < _WATCHED_CALLS:
            self._first = first

    def _damage(self, first: Sequence[_Rows], **changed: Any) -> str | None:
        """What dropout does to these rows, with other settings if any are given."""
        machines, comparison = (varied(self, **changed) if changed else self)._machines, Comparison()
        for rows in first:
            comparison.add(machines.do(*rows, _UNSAMPLED), machines.do(*rows, _ESTIMATES), rows[0])
        return comparison.damage()

    def _check_precision(self, feeds: dict[str, Array], ids: Array, found: Mapping[str, Estimate]) -> None:
        feeds, ids = self._head(feeds, ids, CHECKED_ROWS - len(self._drift.seen))
        content = tuple(np.asarray(value).tobytes() for value in feeds.values())
        if (prints := {hash((content, at)) for at in range(len(ids))}) <= self._drift.seen:
            return
        self._drift.seen |= prints
        exact = self._exact._machines.do(feeds, ids, _ESTIMATES)
        if self._settings.is_adaptive:
            found = self._machines.do(feeds, ids, _ESTIMATES, self._exact._settings)
        self._drift.add(found, exact)
        if len(self._drift.seen) >= CHECKED_ROWS:
            vars(self).pop("_exact", None)


def sampler_for(model: model_io.Source, settings: Settings) -> MonteCarlo:
    sampler = MonteCarlo.__new__(MonteCarlo)
    sampler._open(model, settings)
    return sampler


def varied(sampler: MonteCarlo, **changed: Any) -> MonteCarlo:
    """A sampler of the same model, with some other settings."""
    model = sampler._subject.model
    return sampler_for(model.with_proto(model.source), replace(sampler._settings, **changed))


def twin_of(sampler: MonteCarlo, settings: Settings) -> MonteCarlo:
    """As `varied`, but the latest is kept, so that a series of calls opens the model once."""
    if settings == sampler._settings:
        return sampler
    if (twin := sampler._twin) is None or twin[0] != settings:
        twin = sampler._twin = settings, varied(sampler, **vars(settings))
    return twin[1]


def choose_rate(sampler: MonteCarlo, batches: Iterable[tuple[Mapping[str, ArrayLike], ArrayLike | None]]) -> None:
    """Settle the rate "auto" on the first rows of these inputs, each with its row ids."""
    with _CHOOSING:
        if sampler._settings.rate != AUTO:
            return
        first: list[_Rows] = []
        for feeds, ids in itertools.starmap(sampler._keyed, batches):
            if (room := sampler._room(first, feeds, ids)) > 0:
                first.append(sampler._head(feeds, ids, room))
        settings = replace(sampler._settings, rate=None, watched=False)
        if not (damage := sampler._damage(first)):
            sampler._settings = settings
            sampler._notices["--rate auto keeps each site's usual rate: the answers stand on the first rows."] = None
            return
        rate, way_out = remedy(sampler._subject.sites, partial(sampler._damage, first))
        if rate is None:
            raise ModelError(f"dropout wrecks the model's answers: {damage}. {way_out}")
        vars(sampler).update(vars(varied(sampler, rate=rate, watched=False)))
        sampler._notices[f"--rate auto chose {rate:g}. At the usual rate, {damage}, on the first rows."] = None


def keys_by_content(sampler: MonteCarlo, numbered: bool) -> bool:
    """Whether a row's values key its masks, for a caller who does or does not number the rows."""
    return bool(sampler._machines.planner.keyed_by(numbered))


def layout_of(sampler: MonteCarlo, inputs: Mapping[str, ArrayLike]) -> Layout:
    """The layout for inputs like these, of which a few rows are enough."""
    return sampler._machines.layout(check_feeds(sampler.inputs, inputs, sampler._device)[0])


def plain_with_taps(sampler: MonteCarlo, inputs: Mapping[str, ArrayLike]) -> dict[str, Array]:
    feeds, count = check_feeds(sampler.inputs, inputs, sampler._device)
    return sampler._machines.do(feeds, np.arange(count), lambda run: run.plain())


def class_names_of(sampler: MonteCarlo) -> list[str] | None:
    """Those that a detector's file holds."""
    return sampler._class_names


def device_of(sampler: MonteCarlo) -> Device:
    return sampler._device


def ragged_of(sampler: MonteCarlo) -> frozenset[str]:
    """The outputs whose shapes may depend on a row's values."""
    return sampler._subject.ragged


def settings_of(sampler: MonteCarlo) -> Settings:
    """With the precision resolved."""
    return sampler._settings


def sites_of(sampler: MonteCarlo) -> set[tuple[str, str, float | None]]:
    """Where masks are drawn, and at which rates."""
    return {(site.place, site.name, site.rate) for site in sampler._subject.sites}


def task_of(sampler: MonteCarlo, output: str) -> Task:
    return sampler._machines.planner.tasks[output]
