"""Monte Carlo dropout on arrays: many passes with dropout on, and what their spread says."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Final

import numpy as np
from numpy.typing import ArrayLike

from onnxdrop import model_io
from onnxdrop.batch import Batch
from onnxdrop.data.tables.frames import DataFrame, as_frame
from onnxdrop.engine.engine import Estimates, Feeds
from onnxdrop.engine.inputs import check_feeds, check_row_ids
from onnxdrop.engine.report import RunReport
from onnxdrop.errors import InputError, OptionError
from onnxdrop.notices import Notice
from onnxdrop.options import FOR_SAMPLERS
from onnxdrop.options.keywords import with_keywords
from onnxdrop.options.sampling import AUTO
from onnxdrop.predict import survey
from onnxdrop.predict.predictor import Predictor, Request
from onnxdrop.predict.resolving import Asked, CalibrationSource, record_of
from onnxdrop.progress import Progress, no_progress
from onnxdrop.signature import Array, token_mask_of

# Calls with a row or two each are surveyed only this often.
_SURVEYED_CALLS: Final = 4
_SURVEYING: Final = threading.Lock()


class MonteCarlo:
    """Samples a model with dropout on. It can be shared between threads, and pickled.

    A row's masks depend on the seed, its id and the sample's number, and on nothing else in the batch. Where the rate
    is onnxdrop's to choose, the first rows that it is given can bring it down, and it then stays there.

    Args:
        model: a path or a ModelProto, which is left as it is.
        seed: None draws one, which `seed` then holds.

    Attributes:
        inputs: what the model takes, and on which axis each input has its rows.
        tasks: the task of each output.
        couples_rows: the model quantises dynamically, with one scale for a batch, so its rows run one at a time.
    """

    @with_keywords([*FOR_SAMPLERS, "class_names"], positional=("samples", "seed", "sites", "rate", "task", "threads"))
    def __init__(self, model: model_io.Source, **options: Any) -> None:
        self.predictor = Predictor(model, options)
        engine = self.predictor.engine
        self.inputs = self.predictor.inputs
        self.outputs, self.couples_rows = engine.outputs, engine.prepared.couples_rows
        self.tasks = {name: task.name for name, task in engine.tasks.items()}
        self._surveyed_rows = 0
        self._calls_to_survey = _SURVEYED_CALLS if survey.has_questions(self.predictor) else 0

    @property
    def seed(self) -> int:
        return self.predictor.options.sampling.seed

    @property
    def samples(self) -> int:
        return self.predictor.options.sampling.samples

    @property
    def notices(self) -> tuple[Notice, ...]:
        """What was chosen or assumed for the caller. A run can add to them."""
        return tuple(self.predictor.notices)

    @property
    def model_hash(self) -> str:
        """The SHA-256 of the model as it was given, and of its external weights."""
        return self.predictor.engine.model_hash

    @property
    def report(self) -> RunReport:
        """For the latest run, or for a likely input before the first."""
        return self.predictor.engine.report

    def run(
        self,
        inputs: Mapping[str, ArrayLike] | DataFrame,
        row_ids: ArrayLike | None = None,
        keep_samples: bool = False,
        progress: Progress | None = None,
    ) -> Estimates:
        """The statistics of each output, for any number of rows. A detector has those of its "objects" instead.

        Args:
            row_ids: an integer for each row, such as its position in a data set. By default its values key its masks.
            progress: called with the number of rows done since its last call, which can be a fraction.
        """
        feeds, count = self._feeds(inputs)
        numbers = None if row_ids is None else check_row_ids(row_ids, count)
        progress = progress or no_progress
        if self._calls_to_survey and (estimates := self._survey(feeds, count, numbers, bool(keep_samples))):
            progress(float(count))
            return estimates
        predictor = self.predictor
        ids = predictor.row_ids(feeds, count, numbers)
        return predictor.engine.estimate(
            feeds, ids, predictor.whole_task, keep_samples=bool(keep_samples), progress=progress
        )

    def run_plain(self, inputs: Mapping[str, ArrayLike] | DataFrame) -> dict[str, Array]:
        """One pass with dropout off, as the model runs in deployment."""
        outputs = self.predictor.engine.plain(*self._feeds(inputs))
        return {name: values for name, values in outputs.items() if name in self.outputs}

    def __getstate__(self) -> dict[str, Any]:
        if self.predictor.options.sampling.rate == AUTO and not self.predictor.decided.is_final:
            raise OptionError("rate auto is not decided yet, so each copy would choose its own. Run some rows first.")
        return vars(self)

    def _feeds(self, inputs: Any) -> tuple[Feeds, int]:
        """A data frame is read as `infer` reads it."""
        if not isinstance(inputs, dict) and as_frame(inputs) is not None:
            source = self.predictor.open(inputs, lists=False, on_error="stop")
            batch, *others = source.batches(source.total)
            if others:
                raise InputError("the data frame's rows do not make one batch. Give it to `onnxdrop.infer`.")
            inputs = batch.inputs
        return check_feeds(self.inputs, inputs, self.predictor.engine.device)

    def _survey(self, feeds: Feeds, count: int, numbers: Array | None, keep_samples: bool) -> Estimates | None:
        """Decide what these rows decide. If that sampled all of them, their estimates."""
        rows = np.arange(count) if numbers is None else numbers
        batch = Batch(inputs=feeds, rows=rows, token_mask=token_mask_of(feeds, self.inputs))
        request = Request(keep_samples=keep_samples, lists=False, numbered=numbers is not None)
        with _SURVEYING:
            if not self._calls_to_survey:
                return None
            part = survey.spread_of(self.predictor, batch)
            self.predictor, outcomes = survey.decide(self.predictor, [part], request)
            self._surveyed_rows += len(part.rows)
            is_enough = len(part.rows) < count or self._surveyed_rows >= survey.FEWEST_ROWS
            self._calls_to_survey = 0 if is_enough else self._calls_to_survey - 1
        return next((each.estimates for each in outcomes if len(each.batch.rows) == count), None)


def predictor_for(model: "MonteCarlo | model_io.Source", asked: Asked, calibration: CalibrationSource) -> Predictor:
    """That of one run, for a function that takes a sampler or a model."""
    record = record_of(calibration)
    if isinstance(model, MonteCarlo):
        predictor = model.predictor.with_options(asked, record)
    else:
        predictor = Predictor(model, asked, record)
    if record is None and asked.keys() & {"coverage", "risk"}:
        idle = Notice("no-effect", "coverage and risk have no effect without a calibration.")
        return predictor.with_decided(replace(predictor.decided, notices=(*predictor.decided.notices, idle)))
    return predictor


def remember(model: "MonteCarlo | model_io.Source", used: Predictor) -> None:
    """A sampler keeps what a run decided for its own dropout, so that its later runs are on the same scale."""
    if isinstance(model, MonteCarlo) and used.calibration is None:
        own = model.predictor
        if all(used.asked.get(name) == own.asked.get(name) for name in FOR_SAMPLERS):
            model.predictor = own.with_decided(replace(used.decided, whole_task=own.decided.whole_task))
