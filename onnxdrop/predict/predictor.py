"""A model, its resolved options and perhaps a calibration: all that decides a row's results, for every way in."""

import copy
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from onnxdrop import model_io
from onnxdrop.batch import Batch
from onnxdrop.card import ModelCard
from onnxdrop.card.graph import trims_margins
from onnxdrop.data.hub import is_repository
from onnxdrop.data.opening import Inputs, holds_arrays
from onnxdrop.data.remembering import inherited
from onnxdrop.data.source import Source
from onnxdrop.data.tokenizer import Tokenizer
from onnxdrop.engine.engine import Engine, Estimates, Feeds
from onnxdrop.engine.settings import Settings
from onnxdrop.errors import InputError, OptionError
from onnxdrop.fits import applying
from onnxdrop.fits.fit import Fit
from onnxdrop.fits.stored import Record
from onnxdrop.notices import Notice, Notices
from onnxdrop.options import Options
from onnxdrop.options.declaring import changed_in
from onnxdrop.options.sampling import AUTO
from onnxdrop.origins import Scene
from onnxdrop.predict.card import CARD_OPTIONS, card_settings, check_vocabulary, read_card, usable_names, within_reach
from onnxdrop.predict.fields import ALL_FIELDS, Decoded, Fields, decoded
from onnxdrop.predict.resolving import Asked, resolve, with_drawn_seed
from onnxdrop.predict.tiles.lists import listed_in_tiles
from onnxdrop.predict.tiles.maps import Tiling
from onnxdrop.progress import Progress, no_progress
from onnxdrop.runtime.providers import EXACT
from onnxdrop.schema import EITHER
from onnxdrop.signature import Array, InputSpec
from onnxdrop.tasks.common.estimate import named_outputs, size_of, take_estimate
from onnxdrop.tasks.common.findings import RowList
from onnxdrop.tasks.common.task import PIXELS, Task


@dataclass(frozen=True)
class Decided:
    """What the data decided.

    Attributes:
        rate: the one that replaces the usual rates, if those wreck the answers.
        rate_rows: on how many rows the rate was checked, and `precision_rows` a reduced precision.
        is_final: the rows of this run were surveyed.
    """

    rate: float | None = None
    whole_task: Task | None = None
    rate_rows: int = 0
    precision_rows: int = 0
    notices: tuple[Notice, ...] = ()
    is_final: bool = False


@dataclass(frozen=True)
class Request:
    """What a caller wants of each batch.

    Attributes:
        plain_too: also the outputs and the taps of a plain pass.
        lists: a task that answers with lists does so, and tiles are joined into `maps`. Otherwise all give statistics.
        numbered: the rows' numbers tell them from all other rows, as those of a whole input do.
        estimator: takes the engine's place, given the feeds, their ids and whether to keep the samples.
    """

    keep_samples: bool = False
    plain_too: bool = False
    lists: bool = True
    numbered: bool = True
    fields: Fields = ALL_FIELDS
    estimator: Callable[[Feeds, Array, bool], Estimates] | None = None


@dataclass(frozen=True)
class Outcome:
    """What came of a batch: its uncalibrated `estimates`, its `lists`, or the finished `maps` of an image in tiles.

    Attributes:
        seconds: what the samples and the `plain` pass took, if there are both.
    """

    batch: Batch
    estimates: Estimates = field(default_factory=dict)
    lists: list[RowList] | None = None
    maps: dict[str, Decoded] = field(default_factory=dict)
    plain: dict[str, Array] = field(default_factory=dict)
    seconds: tuple[float, float] = (0, 0)

    @property
    def nbytes(self) -> int:
        arrays = [each.records for each in self.lists or ()] + [v for _, of in self.maps.values() for v in of.values()]
        return sum(map(size_of, self.estimates.values())) + sum(each.nbytes for each in arrays)

    def take(self, positions: Array, specs: Sequence[InputSpec]) -> "Outcome":
        """That of some of its rows, without their plain pass."""
        if len(positions) == len(self.batch.rows):
            return self
        estimates = {name: take_estimate(each, positions) for name, each in self.estimates.items()}
        return Outcome(
            self.batch.take(positions, specs), estimates, self.lists and [self.lists[at] for at in positions]
        )


class Predictor:
    """It is immutable, and can be pickled. `survey` gives one that holds what the data decides.

    Args:
        asked: the caller's options by name, and no others. A seed of None is drawn.
        like: an engine of the same model, which serves if it has the right settings.
        card: the model's, if it was read under the same options.

    Attributes:
        drew_seed: the caller left the seed to chance.
        whole_task: the task with its names and options, if it is that of the whole model.
    """

    def __init__(
        self,
        model: model_io.Source,
        asked: Asked,
        calibration: Record[Fit] | None = None,
        *,
        decided: Decided | None = None,
        like: Engine | None = None,
        card: ModelCard | None = None,
    ) -> None:
        self.model, self.calibration, self.decided = model_io.load(model), calibration, decided or Decided()
        self.drew_seed, self.asked = asked.get("seed", 0) is None, with_drawn_seed(asked)
        self._notices = Notices()
        if calibration is not None:
            applying.check_model(calibration, like.model_hash if like else self.model.sha256())
        self.options: Options = resolve(self.model, self.asked, calibration, self._notices, reads_texts=True)
        remembered = calibration and calibration.class_names
        self.card: ModelCard = card or read_card(self.model, self.options, calibration)
        if remembered and tuple(self.card.class_names or ()) != remembered:
            self._notices.add(
                "other-names", "--class-names differs from the calibration's names, or their order, and is used."
            )
        settings = self._settings()
        self.engine = like.with_settings(settings) if like else Engine(self.model, settings)
        names = usable_names(self.card, self.options, calibration, self.engine.prepared, self.engine.tasks)
        self.card = replace(self.card, class_names=names)
        self.whole_task = self.decided.whole_task or self._configured(self.engine.prepared.whole_task)
        self._tokenizers: dict[str, Tokenizer] = {}
        self._cards: dict[str, ModelCard] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_tokenizers": {}}

    def with_options(self, changes: Asked, calibration: Record[Fit] | None = None) -> "Predictor":
        """For another run. A rate that earlier rows brought down stays down, unless the dropout is another."""
        calibration = calibration or self.calibration
        is_same_dropout = calibration is None and all(
            changes.get(n, self.asked.get(n)) == self.asked.get(n) for n in ("sites", "rate")
        )
        decided = replace(self.decided, whole_task=None, is_final=False) if is_same_dropout else None
        if decided and not changes:
            return self.with_decided(replace(decided, whole_task=self._configured(self.engine.prepared.whole_task)))
        # A series of calls with the same options asks Hugging Face once. A file of names is read each time.
        key = tuple((name, changes[name]) for name in CARD_OPTIONS if name in changes)
        is_lasting = calibration is self.calibration and all(
            name in ("task", "outputs") or (name != "class_names" and is_repository(str(value))) for name, value in key
        )
        card = (self._cards.get(str(key)) if key else self.card) if is_lasting else None
        found = Predictor(
            self.model, self.asked | dict(changes), calibration, decided=decided, like=self.engine, card=card
        )
        if is_lasting:
            self._cards[str(key)] = found.card
        found._tokenizers = self._tokenizers
        found.drew_seed |= self.drew_seed and "seed" not in changes
        return found

    def with_decided(self, decided: Decided) -> Self:
        found = copy.copy(self)
        found.decided, found._tokenizers = decided, self._tokenizers
        if decided.rate != self.decided.rate:
            found.engine = self.engine.with_settings(found._settings())
        found.whole_task = decided.whole_task or self.whole_task
        return found

    def on_the_cpu(self) -> Self:
        """Itself, or what stands in for it where there is no GPU: the same masks, in float32."""
        if self.engine.device.name == "cpu":
            return self
        found, options = copy.copy(self), self.options
        sampling, runtime = replace(options.sampling, precision=EXACT), replace(options.runtime, device="cpu")
        found.options = replace(options, sampling=sampling, runtime=runtime)
        found.engine = Engine(self.model, found._settings())
        return found

    @cached_property
    def inputs(self) -> list[InputSpec]:
        """The engine's, with what the model states of their columns."""
        stated = self.card.features
        return [
            replace(spec, features=stated.get(spec.name, ())) if spec.row_axis == 0 else spec
            for spec in self.engine.inputs
        ]

    @property
    def notices(self) -> Notices:
        """A run can add to them."""
        return Notices(self.engine.notices, self._notices, self.decided.notices)

    @property
    def rate_is_open(self) -> bool:
        """The rate is onnxdrop's to choose, and it can see what that does to the answers."""
        sampling = self.options.sampling
        return sampling.rate == AUTO or (
            sampling.rate is None and self.engine.prepared.placed and not sampling.calibrated
        )

    @cached_property
    def output_covers(self) -> str | None:
        """What a map covers of its image, as far as the caller or the graph says."""
        return self.options.decision.output_covers or (EITHER if trims_margins(self.model.proto) else None)

    def task_of(self, name: str) -> Task:
        """That of one of the engine's estimates."""
        return self.whole_task if self.whole_task and name not in self.engine.tasks else self.engine.tasks[name]

    def open(self, inputs: Inputs, *, lists: bool = True, **changes: Any) -> Source:
        """Rows that are read as this model and its task need. `changes` are further reading options."""
        reading, task = self.options.reading, self.whole_task
        texts = task.texts if task and lists else 0
        stated = within_reach(self.card.reading, self.model)
        if (
            task
            and texts
            and not (self.expects_texts or {**stated, **inherited(reading), **changed_in(reading)}.get("tokenizer"))
        ):
            raise InputError(f"the task {task.name} answers in the text's own words. Give texts, and --tokenizer.")
        source = Source(
            inputs,
            self.inputs,
            replace(reading, **changes),
            texts=texts,
            tokenizers=self._tokenizers,
            stated=stated,
        )
        if source.opened.encoder and "tokenizer" in source.opened.stated:
            check_vocabulary(source.opened.encoder.tokenizer, self.model)
        return source

    def opened(self, inputs: Inputs) -> tuple["Predictor", Source]:
        """As `open`, with the predictor for those rows."""
        source = self.open(inputs)
        if self.expects_texts and source.opened.encoder is None:
            return self.without_texts().opened(inputs)
        return self, source

    def are_arrays(self, columns: Mapping[str, Any]) -> bool:
        """Whether these are the model's own inputs."""
        return holds_arrays(columns, self.inputs, self.options.reading, self.card.reading)

    @property
    def expects_texts(self) -> bool:
        """Its task answers in a text's own words, and only because the model says so."""
        is_stated = self.calibration is None and self.asked.get("task") in (None, AUTO)
        return is_stated and bool(self.whole_task and self.whole_task.texts)

    def without_texts(self) -> "Predictor":
        """For rows of token ids, which get the statistics of each token."""
        return self.with_options({"outputs": list(self.engine.outputs)})

    def row_ids(self, feeds: Feeds, count: int, numbers: Array | None, scene: Scene | None = None) -> Array:
        """What keys each row's masks. Every way in asks here."""
        if self.options.sampling.keys_by_content(numbered=numbers is not None):
            return self.engine.content_ids(feeds, scene)
        return np.arange(count, dtype=np.int64) if numbers is None else numbers

    def predict(self, batch: Batch, request: Request, progress: Progress = no_progress) -> Outcome:
        """For rows that can run by themselves."""
        if batch.scenes is not None:
            return self._in_tiles(batch, request, progress)
        unwanted = self._idle_spreads(request.fields)

        def sample(feeds: Feeds, numbers: Array, keep_samples: bool, progress: Progress = no_progress) -> Estimates:
            ids = self.row_ids(feeds, len(numbers), numbers if request.numbered else None)
            if request.estimator:
                return request.estimator(feeds, ids, keep_samples)
            return self.engine.estimate(
                feeds, ids, self.whole_task, keep_samples=keep_samples, progress=progress, unwanted=unwanted
            )

        if self.whole_task and request.lists:
            if request.keep_samples:
                raise OptionError(
                    f"the task {self.whole_task.name} gives lists, and keeps no samples. Leave that option out."
                )
            lists = self.whole_task.answer(batch, self.engine.inputs, lambda *given: self.calibrated(sample(*given)))
            progress(len(lists))
            return Outcome(batch, lists=lists)
        start = time.perf_counter()
        estimates = sample(batch.inputs, batch.rows, request.keep_samples, progress)
        if not request.plain_too:
            return Outcome(batch, estimates)
        middle = time.perf_counter()
        plain = self.engine.plain(batch.inputs, len(batch.rows))
        return Outcome(batch, estimates, plain=plain, seconds=(middle - start, time.perf_counter() - middle))

    def calibrated(self, estimates: Estimates) -> Estimates:
        if (record := self.calibration) is None:
            return estimates
        goal = self.options.decision
        return estimates | {record.output: applying.apply(record, estimates[record.output], goal.coverage, goal.risk)}

    def decode(self, estimates: Estimates, rows: int, fields: Fields) -> dict[str, Decoded]:
        """Calibrated, if any of the fields needs that."""
        estimates, names = self.calibrated(estimates) if fields.are_calibrated else estimates, self.card.class_names
        named = named_outputs(estimates, names) if names else ()
        tasks = {name: self.task_of(name) for name in estimates}
        tasks |= {name: replace(tasks[name], class_names=names) for name in named}
        found = {name: decoded(name, estimate, tasks[name], rows, fields) for name, estimate in estimates.items()}
        fields.check(
            (name, each) for name, (answer, _) in found.items() for each in (*answer.row_axes, *answer.left_out)
        )
        return found

    def _idle_spreads(self, fields: Fields) -> list[str]:
        if fields.wanted is None or self.whole_task:
            return []
        record = self.calibration if fields.are_calibrated else None
        return fields.idle_spreads(self.engine.outputs, record.monte_carlo.reads if record else ())

    def _in_tiles(self, batch: Batch, request: Request, progress: Progress) -> Outcome:
        """For a batch of one image."""
        assert batch.scenes is not None
        if request.keep_samples:
            raise OptionError("--tile joins the tiles' statistics, and keeps no samples. Leave one of the options out.")
        (row_id,) = self.row_ids(batch.inputs, 1, batch.rows if request.numbered else None, batch.scenes[0]).tolist()
        row_id, unwanted = 0 if self.options.sampling.shared_masks else row_id, self._idle_spreads(request.fields)

        def sample(feeds: Feeds, ids: Array) -> Estimates:
            if request.estimator:
                return request.estimator(feeds, ids, False)
            return self.engine.estimate(feeds, ids, self.whole_task, unwanted=unwanted)

        if (task := self.whole_task) and task.listing:
            estimates = listed_in_tiles(self.engine, batch, task, sample, row_id, progress)
            if not request.lists:
                return Outcome(batch, estimates)
            lists = task.answer(replace(batch, inputs={}), (), lambda *_: self.calibrated(estimates))
            return Outcome(batch, lists=lists)
        if (record := self.calibration) and record.over != PIXELS:
            raise OptionError("the calibration is for whole rows, and not for their pixels. Leave out --tile.")
        tiling, start = Tiling(self.engine, batch, self.output_covers), time.perf_counter()
        if request.lists:
            read = record.monte_carlo.reads if record and request.fields.are_calibrated else ()
            decode = partial(self.decode, rows=1, fields=request.fields)
            return Outcome(batch, maps=tiling.decoded(sample, row_id, request.fields, read, decode, progress))
        estimates, middle = tiling.estimates(sample, row_id, progress), time.perf_counter()
        plain = tiling.plain() if request.plain_too else {}
        return Outcome(batch, estimates, plain=plain, seconds=(middle - start, time.perf_counter() - middle))

    def _settings(self) -> Settings:
        sampling, runtime = self.options.sampling, self.options.runtime
        is_open = sampling.rate in (None, AUTO)
        return Settings(
            **vars(replace(sampling, rate=self.decided.rate) if is_open else sampling),
            threads=runtime.threads,
            device=runtime.device,
            tiled=bool(self.options.reading.tile or inherited(self.options.reading).get("tile")),
            **card_settings(self.card, self.options),
        )

    def _configured(self, task: Task | None) -> Task | None:
        return task and task.configured(self.card.class_names, self._notices)
