"""Monte Carlo sampling as a step of a Ray Data pipeline. Ray does all the scheduling."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxdrop.cells import is_ragged, listing, objects
from onnxdrop.data import Batch, fit
from onnxdrop.data.feed import Chunk, join, split_by_shape
from onnxdrop.engine.monte_carlo import MonteCarlo, device_of
from onnxdrop.errors import InputError, OptionError
from onnxdrop.extras import require
from onnxdrop.pipeline.stream import Calibration, Runner
from onnxdrop.signature import Array, InputSpec


class Sampler:
    """A class for `Dataset.map_batches`: it replaces the model's inputs in a batch with OUTPUT.FIELD columns.

    Args:
        monte_carlo: the sampler, or a `ray.put` reference to it.
        row_ids: the column of whole numbers that decide each row's masks, so that sharding cannot.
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
    ) -> None:
        if not isinstance(monte_carlo, MonteCarlo):
            monte_carlo = require("ray", "ray", "sampling with Ray").get(monte_carlo)
        self._row_ids = row_ids
        self._runner = Runner(
            monte_carlo, class_names=class_names, keep_samples=keep_samples, calibration=calibration,
            coverage=coverage, risk=risk,
        )  # fmt: skip

    def __call__(self, batch: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        sampler = self._runner.sampler
        specs = [spec for spec in sampler.inputs if spec.name in batch or not spec.optional]
        for name in (self._row_ids, *(spec.name for spec in specs)):
            if name not in batch:
                raise InputError(f"the dataset has no column {name!r}, only {listing(list(batch))}. Add it.")
        ids = np.asarray(batch[self._row_ids])
        if ids.dtype.kind not in "iu":
            raise InputError(f"the column {self._row_ids!r} must hold whole numbers, but holds {ids.dtype}.")
        # Each row brings its own value of an input that a batch would share.
        alone = any(spec.row_axis is None for spec in specs)
        chunk: Chunk = {spec.name: _column(batch[spec.name]) for spec in specs}
        places, results = [], []
        for chosen, part in split_by_shape(chunk):
            positions = np.arange(len(ids))[chosen]
            for rows in [slice(at, at + 1) for at in range(len(positions))] if alone else [slice(None)]:
                inputs = {spec.name: _fitted(part[spec.name][rows], spec) for spec in specs}
                batches = self._runner.rows.cut(Batch(inputs=inputs, rows=ids[positions[rows]].astype(np.int64)))
                results += [self._runner.run(each).columns for each in batches]
                places.append(positions[rows])
        order = np.argsort(np.concatenate(places))
        added = {name: join([result[name] for result in results])[order] for name in results[0] if name != "row"}
        return {name: values for name, values in batch.items() if name not in chunk or name == self._row_ids} | added


def sample(dataset: Any, monte_carlo: MonteCarlo, *, workers: int, batch_size: int = 256, **options: Any) -> Any:
    """`dataset` with its rows sampled by `workers` actors. `options` are those of `Sampler`.

    The model goes to Ray's object store once. Each actor asks for one CPU, unless that would leave none to read the
    rows. For the device "cuda" it also asks for a GPU of its own; with "cuda:N" all use that GPU of their machine.
    """
    ray = require("ray", "ray", "sampling with Ray")
    data = require("ray.data", "ray", "sampling with Ray")
    if workers < 1 or batch_size < 1:
        raise OptionError(f"workers and batch_size must be at least 1, but are {workers} and {batch_size}.")
    Sampler(monte_carlo, **options)  # so that a bad option fails here, and not inside an actor
    device = device_of(monte_carlo)
    # Ray hides every GPU that it did not hand out, and renumbers those that it did.
    visible = {"runtime_env": {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}}
    gpus = {} if device.name == "cpu" else {"num_gpus": 1} if device.index is None else visible
    stored = ray.put(monte_carlo)
    return dataset.map_batches(
        Sampler,
        fn_constructor_args=(stored,),
        fn_constructor_kwargs=options,
        batch_size=batch_size,
        batch_format="numpy",
        compute=data.ActorPoolStrategy(size=workers),
        num_cpus=int(workers < ray.cluster_resources().get("CPU", 0)),
        **gpus,
    )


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
