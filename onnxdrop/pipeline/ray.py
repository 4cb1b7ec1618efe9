"""Monte Carlo sampling as a step of a Ray Data pipeline. Ray does all the scheduling."""

import logging
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxdrop.cells import is_ragged, listing, objects
from onnxdrop.data import Batch, ReadOptions, fit
from onnxdrop.data.feed import Chunk, join, split_by_shape
from onnxdrop.data.listed import Listed, Listing
from onnxdrop.data.tables.table import fold
from onnxdrop.engine.monte_carlo import MonteCarlo, device_of
from onnxdrop.errors import InputError, OptionError, RowError
from onnxdrop.extras import require
from onnxdrop.pipeline.infer import Results, notices_of
from onnxdrop.pipeline.select import Picker
from onnxdrop.pipeline.stream import Calibration, Runner
from onnxdrop.signature import Array, InputSpec
from onnxdrop.tasks.selection import POWER
from onnxdrop.writers.records import is_records
from onnxdrop.writers.text import plain

# A notice that names a row can differ in every batch.
_MOST_NOTICES = 20


class Sampler:
    """A class for `Dataset.map_batches`: it replaces the model's inputs in a batch with OUTPUT.FIELD columns.

    Args:
        monte_carlo: the sampler, or a `ray.put` reference to it.
        row_ids: the column of whole numbers that decide each row's masks, so that sharding cannot.
        read_options: for a dataset of texts, or one whose column "path" names images.
    """

    def __init__(
        self,
        monte_carlo: MonteCarlo | Any,
        *,
        row_ids: str = "row",
        class_names: Sequence[str] | None = None,
        keep_samples: bool = False,
        calibration: Calibration | None = None,
        coverage: float | None = None,
        risk: float | None = None,
        read_options: ReadOptions | None = None,
    ) -> None:
        if not isinstance(monte_carlo, MonteCarlo):
            monte_carlo = _ray().get(monte_carlo)
        self._runner = Runner(
            monte_carlo, read_options, class_names=class_names, keep_samples=keep_samples, calibration=calibration,
            coverage=coverage, risk=risk,
        )  # fmt: skip
        self._reader = _Reader(self._runner, row_ids)
        self._told: set[str] = set()

    def __call__(self, batch: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        places, results = [], []
        for positions, part in self._reader.batches(batch):
            results += [self._runner.run(each) for each in self._runner.rows.cut(part)]
            places.append(positions)
        for text in notices_of(self._runner, self._reader.notices):
            if text not in self._told and len(self._told) < _MOST_NOTICES:
                self._told.add(text)
                logging.getLogger("onnxdrop").warning("onnxdrop: %s", text)
        order, added = np.argsort(np.concatenate(places)), {}
        for name in (name for name in results[0].columns if name not in results[0].keys()):  # noqa: SIM118
            parts = [result.columns[name] for result in results]
            lists = objects([cell for part in parts for cell in plain(part)]) if is_records(parts[0]) else None
            added[name] = (join(parts) if lists is None else lists)[order]
        inputs = {spec.name for spec in self._runner.sampler.inputs} - {self._reader.row_ids}
        return {"input." * (name in added) + name: v for name, v in batch.items() if name not in inputs} | added


class _Reader:
    """Turns a dataset's batch into the model's: from its inputs' own columns, from texts, or from paths of images."""

    def __init__(self, runner: Runner, row_ids: str) -> None:
        if runner.skips:
            raise OptionError("on Ray, a row that cannot be read is an error. Filter the dataset first.")
        self._specs, self.row_ids, self._opener = runner.sampler.inputs, row_ids, runner.opener
        # Of the latest batch.
        self.notices: list[str] = []

    def batches(self, batch: Mapping[str, NDArray[Any]]) -> Iterator[tuple[Array, Batch]]:
        """Each with the positions of its rows."""
        opened = not self._opener.has_inputs(batch)
        specs = [] if opened else [spec for spec in self._specs if spec.name in batch or not spec.optional]
        for name in (self.row_ids, *(spec.name for spec in specs)):
            if name not in batch:
                raise InputError(f"the dataset has no column {name!r}, only {listing(list(batch))}. Add it.")
        ids = np.asarray(batch[self.row_ids])
        if ids.dtype.kind not in "iu":
            raise InputError(f"the column {self.row_ids!r} must hold whole numbers, but holds {ids.dtype}.")
        ids = ids.astype(np.int64)
        if opened:
            try:
                self.notices = (source := self._opener.open(batch)).notices
                yield from ((each.rows, replace(each, rows=ids[each.rows])) for each in source)
            except RowError as error:
                raise RowError(f"in the batch of the rows {listing(ids.tolist(), 256)}: {error}") from error
            return
        # Each row brings its own value of an input that a batch would share.
        alone = any(spec.row_axis is None for spec in specs)
        chunk: Chunk = {spec.name: _column(batch[spec.name]) for spec in specs}
        id_column = self._opener.options.id_column
        named = next((cells for name, cells in batch.items() if id_column and fold(name) == fold(id_column)), None)
        self.notices = [f"the dataset has no id column {id_column!r}."] * bool(id_column and named is None)
        for chosen, part in split_by_shape(chunk):
            positions = np.arange(len(ids))[chosen]
            for rows in [slice(at, at + 1) for at in range(len(positions))] if alone else [slice(None)]:
                inputs = {spec.name: _fitted(part[spec.name][rows], spec) for spec in specs}
                names = None if named is None else list(map(str, named[positions[rows]]))
                yield positions[rows], Batch(inputs=inputs, rows=ids[positions[rows]], ids=names)


class _Scout:
    """Hands on only those rows of each batch that may be picked."""

    def __init__(self, stored: Any, *arguments: Any, row_ids: str) -> None:
        self._picker = Picker(_ray().get(stored), *arguments)
        self._reader = _Reader(self._picker.runner, row_ids)

    def __call__(self, batch: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
        for _, part in self._reader.batches(batch):
            for each in self._picker.runner.rows.cut(part):
                self._picker.offer(each, lambda _: None)
        found = self._picker.hand_over(), notices_of(self._picker.runner, self._reader.notices)
        return {"found": objects([pickle.dumps(found)])}


def sample(dataset: Any, monte_carlo: MonteCarlo, *, workers: int, batch_size: int = 256, **options: Any) -> Any:
    """`dataset` with its rows sampled by `workers` actors. `options` are those of `Sampler`.

    The model goes to Ray's object store once. Each actor asks for one CPU, unless that would leave none to read the
    rows. For the device "cuda" it also asks for a GPU of its own; with "cuda:N" all use that GPU of their machine.
    """
    Sampler(monte_carlo, **options)  # so that a bad option fails here, and not inside an actor
    return _mapped(dataset, Sampler, monte_carlo, workers, batch_size, (), options)


def select(
    dataset: Any,
    monte_carlo: MonteCarlo,
    n: int,
    *,
    workers: int,
    batch_size: int = 256,
    method: str = POWER,
    skip: Listing = (),
    row_ids: str = "row",
    read_options: ReadOptions | None = None,
    class_names: Sequence[str] | None = None,
) -> Results:
    """`onnxdrop.select` for a dataset, whose rows are sampled as `sample` does it."""
    arguments = n, method, Listed(skip, read_options), read_options, class_names
    picker = Picker(monte_carlo, *arguments)
    options = {"row_ids": row_ids}
    notices: dict[str, None] = {}
    for row in _mapped(dataset, _Scout, picker.runner.sampler, workers, batch_size, arguments, options).iter_rows():
        found, told = pickle.loads(row["found"])
        picker.add(found)
        notices |= dict.fromkeys(told if len(notices) < _MOST_NOTICES else ())
    return Results(picker.picks(), tuple(notices | dict.fromkeys(picker.runner.notices)))


def _mapped(
    dataset: Any,
    actor: type,
    sampler: MonteCarlo,
    workers: int,
    batch_size: int,
    arguments: Sequence[Any],
    options: Mapping[str, Any],
) -> Any:
    ray, data = _ray(), require("ray.data", "ray", "sampling with Ray")
    if workers < 1 or batch_size < 1:
        raise OptionError(f"workers and batch_size must be at least 1, but are {workers} and {batch_size}.")
    device = device_of(sampler)
    # Ray hides every GPU that it did not hand out, and renumbers those that it did.
    visible = {"runtime_env": {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}}
    gpus = {} if device.name == "cpu" else {"num_gpus": 1} if device.index is None else visible
    return dataset.map_batches(
        actor,
        fn_constructor_args=(ray.put(sampler), *arguments),
        fn_constructor_kwargs=options,
        batch_size=batch_size,
        batch_format="numpy",
        compute=data.ActorPoolStrategy(size=workers),
        num_cpus=int(workers < ray.cluster_resources().get("CPU", 0)),
        **gpus,
    )


def _ray() -> Any:
    return require("ray", "ray", "sampling with Ray")


def _column(cells: Any) -> Array:
    """Arrow hands nested lists over as vectors of vectors."""
    values: Array = np.asarray(cells)
    if values.dtype != object or not len(values) or not isinstance(values[0], np.ndarray | list):
        return values
    rows = [_column(row) for row in values]
    return objects([np.stack(list(row)) if is_ragged(row) else row for row in rows])


def _fitted(values: Array, spec: InputSpec) -> Array:
    where = f"the column {spec.name!r}"
    shape = fit.fit_row(values.shape[1:], fit.row_pattern(spec))
    if shape is None:
        raise InputError(
            f"input {spec.name!r} expects {spec.describe()}, but a row of {where} is {list(values.shape[1:])}."
        )
    values = fit.convert(values.reshape(len(values), *shape), spec, where)
    return values[0, ...] if spec.row_axis is None else np.moveaxis(values, 0, spec.row_axis).copy()
