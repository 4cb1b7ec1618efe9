"""Monte Carlo sampling as a step of a Ray Data pipeline. Ray does all the scheduling."""

import logging
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Final

import numpy as np

from onnxdrop import model_io
from onnxdrop.atomic import guarding
from onnxdrop.batch import Batch
from onnxdrop.cells import objects
from onnxdrop.data import images
from onnxdrop.data.feed import join
from onnxdrop.data.listed import Listed, Listing
from onnxdrop.data.opening import PATH, PathLike
from onnxdrop.data.source import spread_ranks
from onnxdrop.errors import InputError, ModelError, OptionError
from onnxdrop.extras import require
from onnxdrop.notices import Notices
from onnxdrop.options import FOR_INFER, FOR_SELECT
from onnxdrop.options.keywords import with_keywords
from onnxdrop.predict import survey
from onnxdrop.predict.acquisition import POWER
from onnxdrop.predict.block import Block, block_of, in_order
from onnxdrop.predict.datasets import Columns, DatasetReader
from onnxdrop.predict.delivery import Collector, Delivery, Step
from onnxdrop.predict.journal import Header
from onnxdrop.predict.loop import Loop, Stretch
from onnxdrop.predict.monte_carlo import MonteCarlo, predictor_for, remember
from onnxdrop.predict.predictor import Predictor, Request
from onnxdrop.predict.resolving import CalibrationSource
from onnxdrop.predict.results import Results, check_result_file, metadata_of
from onnxdrop.predict.select import Picker, open_picker, selecting
from onnxdrop.signature import Array
from onnxdrop.writers.records import is_records
from onnxdrop.writers.text import plain

# A notice that names a row can differ in every batch.
_MOST_NOTICES: Final = 20
# Here `batch_size` is that of Ray's batches.
_FOR_SAMPLE, _FOR_SELECT = (tuple(name for name in names if name != "batch_size") for names in (FOR_INFER, FOR_SELECT))
Model = MonteCarlo | model_io.Source


class _Worker:
    """Takes the batches of a data set through the loop."""

    def __init__(self, predictor: Predictor, row_ids: str, request: Request) -> None:
        self.predictor, self._request = predictor, request
        self.reader, self._notices = DatasetReader(predictor, row_ids), Notices()

    @property
    def notices(self) -> Notices:
        return Notices(self.predictor.notices, self.reader.notices, self._notices)

    def blocks(self, columns: Columns) -> Iterator[tuple[Array, Block]]:
        """Each with the positions of its rows."""
        batches = list(self.reader.batches(columns))
        if not self.predictor.decided.is_final:
            self._decide_alone([batch for _, batch in batches])
        self.predictor = survey.with_precision_checked(self.predictor, [each for _, each in batches], self._request)
        loop = Loop(self.predictor, self._request, notices=self._notices)
        for positions, batch in batches:
            loop.run(batch, stretch := Stretch())
            (outcome,) = stretch.outcomes
            yield positions, block_of(self.predictor, outcome, self._request.fields)

    def _decide_alone(self, batches: Sequence[Batch]) -> None:
        """For a worker that was started with no survey of the data set. It cannot agree on a rate with the others."""
        most = survey.rows_to_survey(self.predictor, batches[0]) if survey.has_questions(self.predictor) else 0
        before = self.predictor.decided.rate
        self.predictor, _ = survey.decide(self.predictor, survey.first_of(self.predictor, batches, most), self._request)
        if (rate := self.predictor.decided.rate) != before:
            raise ModelError(
                f"dropout at this rate wrecks the model's answers, which stand at {rate:g}. Give that rate, or let "
                "`onnxdrop.ray.sample` find one for all the workers."
            )


class Sampler:
    """A class for `Dataset.map_batches`: it replaces the model's inputs in a batch with OUTPUT.FIELD columns.

    Args:
        monte_carlo: a sampler or a model, or a `ray.put` reference to one.
        row_ids: the column of whole numbers that stand for the rows' positions, so that sharding changes nothing.
    """

    @with_keywords(_FOR_SAMPLE)
    def __init__(
        self,
        monte_carlo: Any,
        *,
        row_ids: str = "row",
        keep_samples: bool = False,
        calibration: CalibrationSource = None,
        **options: Any,
    ) -> None:
        given = _ray().get(monte_carlo) if type(monte_carlo).__name__ == "ObjectRef" else monte_carlo
        predictor = given if isinstance(given, Predictor) else predictor_for(given, options, calibration)
        self._request = Delivery(keep_samples=keep_samples).request(predictor)
        self._worker, self._told = _Worker(predictor, row_ids, self._request), Notices()

    def __call__(self, batch: Columns) -> dict[str, Array]:
        positions, blocks = zip(
            *((at, b.shown(self._request.fields)) for at, b in self._worker.blocks(batch)), strict=True
        )
        for notice in self._worker.notices:
            if notice not in self._told and len(self._told) < _MOST_NOTICES:
                self._told.append(notice)
                logging.getLogger("onnxdrop").warning("onnxdrop: %s", notice)
        order, added = np.argsort(np.concatenate(positions)), {}
        keys = blocks[0].keys().keys() - {"truncated"}
        for name in (name for name in blocks[0].columns if name not in keys):
            parts = [block.columns[name] for block in blocks]
            lists = objects([cell for part in parts for cell in plain(part)]) if is_records(parts[0]) else None
            added[name] = (join(parts) if lists is None else lists)[order]
        inputs = {spec.name for spec in self._worker.predictor.engine.inputs} - {self._worker.reader.row_ids}
        return {"input." * (name in added) + name: v for name, v in batch.items() if name not in inputs} | added


class _Packer:
    """Hands on the results of each run of consecutive rows whole, with the first row's number to sort them by."""

    def __init__(self, stored: Any, *, row_ids: str, request: Request) -> None:
        self._worker = _Worker(_ray().get(stored), row_ids, request)

    def __call__(self, batch: Columns) -> dict[str, Array]:
        blocks = [replace(block, picture=None, frames=None) for _, block in self._worker.blocks(batch)]
        runs = [
            block.take(rows)
            for block in in_order(blocks)
            for rows in np.split(np.arange(len(block)), np.flatnonzero(np.diff(block.columns["row"]) != 1) + 1)
        ]
        packed = [pickle.dumps((run, () if at else tuple(self._worker.notices))) for at, run in enumerate(runs)]
        return {"first": np.array([run.columns["row"][0] for run in runs]), "packed": objects(packed)}


class _Scout:
    """Hands on only those rows of each batch that may be picked."""

    def __init__(self, stored: Any, n: int, method: str, listed: Listed, *, row_ids: str) -> None:
        self._picker = Picker(_ray().get(stored), n, method, listed)
        self._reader = DatasetReader(self._picker.predictor, row_ids)

    def __call__(self, batch: Columns) -> dict[str, Array]:
        picker, parts = self._picker, [part for _, part in self._reader.batches(batch)]
        picker.predictor = survey.with_precision_checked(picker.predictor, parts, picker.request)
        loop, stretch = Loop(picker.predictor, picker.request, notices=picker.notices), Stretch()
        for part in parts:
            loop.run(part, stretch, picker.wanted(part))
        picker.offer(stretch)
        notices = Notices(picker.predictor.notices, self._reader.notices, picker.notices)
        return {"packed": objects([pickle.dumps((picker.hand_over(), tuple(notices)))])}


@with_keywords(_FOR_SAMPLE)
def sample(
    dataset: Any,
    monte_carlo: Model,
    *,
    workers: int,
    batch_size: int = 256,
    row_ids: str = "row",
    keep_samples: bool = False,
    calibration: CalibrationSource = None,
    **options: Any,
) -> Any:
    """`dataset` with its rows sampled by `workers` actors. The other arguments are those of `Sampler`.

    The model goes to Ray's object store once. Each actor asks for one CPU, unless that would leave none to read the
    rows. For the device "cuda" it also asks for a GPU of its own; with "cuda:N" all use that GPU of their machine.
    """
    predictor = _surveyed(dataset, predictor_for(monte_carlo, options, calibration), row_ids, workers, batch_size)
    remember(monte_carlo, predictor)
    return _mapped(dataset, Sampler, predictor, workers, batch_size, row_ids=row_ids, keep_samples=keep_samples)


@with_keywords(_FOR_SAMPLE)
def infer(
    dataset: Any,
    monte_carlo: Model,
    *,
    workers: int,
    output: PathLike | None = None,
    batch_size: int = 256,
    row_ids: str = "row",
    keep_samples: bool = False,
    calibration: CalibrationSource = None,
    top: int | None = None,
    top_by: str | None = None,
    **options: Any,
) -> Results:
    """`onnxdrop.infer` for a dataset, whose rows are sampled as by `sample`, and come in the order of their ids."""
    delivery = Delivery(output=Path(output) if output else None, keep_samples=keep_samples, top=top, top_by=top_by)
    with guarding():
        predictor = predictor_for(monte_carlo, options, calibration)
        check_result_file(output, predictor)
        with delivery.journal() as journal:
            predictor = _surveyed(dataset, predictor, row_ids, workers, batch_size)
            metadata, notices = metadata_of(predictor, {}), predictor.notices
            collector = Collector(predictor, delivery, journal, Notices())
            if journal:
                journal.start(Header(predictor.options.sampling.seed, {}), [])
            packed = _mapped(
                dataset, _Packer, predictor, workers, batch_size, row_ids=row_ids, request=delivery.request(predictor)
            )
            for block in _unpacked(packed.sort("first"), notices):
                collector.add(Step([block]))
            notices.merge(collector.about_the_file())
            collector.write(metadata, notices)
    remember(monte_carlo, predictor)
    return Results(collector.rows(), tuple(notices), metadata, collector.totals())


@with_keywords(_FOR_SELECT)
def select(
    dataset: Any,
    monte_carlo: Model,
    n: int,
    *,
    workers: int,
    batch_size: int = 256,
    method: str = POWER,
    skip: Listing = (),
    row_ids: str = "row",
    calibration: CalibrationSource = None,
    output: PathLike | None = None,
    **options: Any,
) -> Results:
    """`onnxdrop.select` for a dataset, whose rows are sampled as `sample` does it."""
    with guarding():
        picker = open_picker(selecting(monte_carlo, options, calibration, method), n, method, skip, output)
        picker.predictor = predictor = _surveyed(dataset, picker.predictor, row_ids, workers, batch_size)
        listed, notices = Listed(skip, predictor.options.reading), Notices()
        packed = _mapped(dataset, _Scout, predictor, workers, batch_size, n, method, listed, row_ids=row_ids)
        for found in _unpacked(packed, notices):
            picker.add(found)
        results = picker.finish(notices, {}, Path(output) if output else None)
    remember(monte_carlo, predictor)
    return results


def _unpacked(dataset: Any, notices: Notices) -> Iterator[Any]:
    for row in dataset.iter_rows():
        found, told = pickle.loads(row["packed"])
        notices.merge(told if len(notices) < _MOST_NOTICES else ())
        yield found


def _surveyed(dataset: Any, predictor: Predictor, row_ids: str, workers: int, batch_size: int) -> Predictor:
    """One with what the whole data set decides, on the rows on which the command would decide it."""
    if workers < 1 or batch_size < 1:
        raise OptionError(f"workers and batch_size must be at least 1, but are {workers} and {batch_size}.")
    DatasetReader.check(reading := predictor.options.reading)
    may_be_images = any(len(spec.shape or "hwc") > 2 for spec in predictor.engine.inputs) and not reading.tokenizer
    if not (survey.has_questions(predictor) or may_be_images or predictor.expects_texts):
        return survey.decide(predictor, [], Request())[0]
    first = next(iter(dataset.limit(1).iter_batches(batch_format="numpy")), None)
    if first is None:
        raise InputError("the dataset holds no rows.")
    if predictor.expects_texts and predictor.are_arrays(first):
        predictor = predictor.without_texts()
    if PATH in first and not predictor.are_arrays(first):
        predictor = _with_white(dataset, predictor)
    if not survey.has_questions(predictor):
        return survey.decide(predictor, [], Request())[0]
    # This machine may have no GPU. The workers then check their precision themselves.
    here = predictor.on_the_cpu()
    reader = DatasetReader(here, row_ids)
    count = survey.rows_to_survey(here, next(reader.batches(first))[1])
    batches = [batch for _, batch in reader.batches(_spread(dataset, reader, count))]
    return predictor.with_decided(survey.decide(here, batches, Request())[0].decided)


def _with_white(dataset: Any, predictor: Predictor) -> Predictor:
    reading = predictor.options.reading
    if reading.image_white or reading.remembered:
        return predictor

    def brightest(batch: Columns) -> dict[str, Array]:
        return {"highest": np.array([images.brightest(map(Path, batch[PATH]))])}

    highest = max(row["highest"] for row in dataset.map_batches(brightest, batch_format="numpy").iter_rows())
    return predictor.with_options({"image_white": images.white_for(highest)}) if highest else predictor


def _spread(dataset: Any, reader: DatasetReader, count: int) -> Columns:
    """The rows that `Source.spread` would give."""
    row_ids = reader.row_ids

    def lowest(batch: Columns) -> dict[str, Array]:
        chosen = np.sort(np.argsort(spread_ranks(np.asarray(batch[row_ids])))[:count])
        return {name: values[chosen] for name, values in batch.items()}

    best: Columns = {}
    for batch in dataset.map_batches(lowest, batch_size=None, batch_format="numpy").iter_batches(batch_format="numpy"):
        best = lowest({name: join([best[name], values]) for name, values in batch.items()} if best else batch)
    order = np.argsort(best[row_ids])
    return {name: values[order] for name, values in best.items()}


def _mapped(
    dataset: Any, actor: type, predictor: Predictor, workers: int, batch_size: int, *arguments: Any, **keywords: Any
) -> Any:
    ray, data = _ray(), require("ray.data", "ray", "sampling with Ray")
    device = predictor.engine.device
    # Ray hides every GPU that it did not hand out, and renumbers those that it did.
    visible = {"runtime_env": {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}}
    gpus = {} if device.name == "cpu" else {"num_gpus": 1} if device.index is None else visible
    return dataset.map_batches(
        actor,
        fn_constructor_args=(ray.put(predictor), *arguments),
        fn_constructor_kwargs=keywords,
        batch_size=batch_size,
        batch_format="numpy",
        compute=data.ActorPoolStrategy(size=workers),
        num_cpus=int(workers < ray.cluster_resources().get("CPU", 0)),
        **gpus,
    )


def _ray() -> Any:
    return require("ray", "ray", "sampling with Ray")
