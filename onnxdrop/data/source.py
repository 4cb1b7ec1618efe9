"""The rows of users' inputs, in batches that fit a model."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Final, Self

import numpy as np
from numpy.typing import NDArray

from onnxdrop.batch import Batch
from onnxdrop.cells import shorten
from onnxdrop.data.feed import Chunk, Feed, Regrouper, Role, count, split_by_shape
from onnxdrop.data.labels import as_labels
from onnxdrop.data.opening import Inputs, Opened, RandomRows
from onnxdrop.data.tokenizer import Tokenizer
from onnxdrop.errors import InputError, OptionError
from onnxdrop.limits import BATCH_TOKENS
from onnxdrop.options.reading import ReadOptions
from onnxdrop.signature import Array, InputSpec, token_mask_of

_WINDOW_BYTES = 1 << 23
_WINDOW_ROWS = 4096
_GROWTH = 16
# 2^64 over the golden ratio, whose multiples lie as evenly as any.
_GOLDEN: Final = np.uint64(0x9E3779B97F4A7C15)
_RANKED_AT_ONCE: Final = 1 << 20


class Source:
    """Inputs, read as a stream of batches for a model. It can be read any number of times.

    Args:
        paths: files or folders, whose rows follow one another, and "INPUT=PATH" for each of several inputs. Or rows
            in memory: a data frame, or by name the model's arrays, columns of text, or the `path` of each image.
        inputs: what the model expects, such as `MonteCarlo.inputs`.
        texts: how many a row must hold, if the last is to be read whole, in windows.
        tokenizers: those that are loaded already, by their places. It is added to.
        stated: the options that the model itself states, which hold unless others are given.

    Attributes:
        notices: what was skipped, cut or assumed. It grows as the files are read.
        total: the number of rows. For text formats it is an estimate from the number of lines.
    """

    def __init__(
        self,
        paths: Inputs,
        inputs: Sequence[InputSpec],
        options: ReadOptions | None = None,
        *,
        texts: int = 0,
        tokenizers: dict[str, Tokenizer] | None = None,
        stated: Mapping[str, Any] | None = None,
    ) -> None:
        self._specs = inputs
        loaded = {} if tokenizers is None else tokenizers
        self.opened = Opened(paths, inputs, options or ReadOptions(), texts, loaded, stated or {})
        self.notices = self.opened.context.notices
        self.total = max(feed.total for feed in self.opened.feeds)

    @classmethod
    def random(cls, inputs: Sequence[InputSpec], *, rows: int = 4, seed: int = 0) -> Self:
        """Made-up rows, for a first look at a model."""
        return cls(RandomRows(seed, rows), inputs)

    def __iter__(self) -> Iterator[Batch]:
        return self.batches()

    def batches(self, size: int | None = None) -> Iterator[Batch]:
        """Batches of at most `size` rows; by default as many as make a few megabytes."""
        for window in self.windows(size):
            yield from window

    def windows(
        self, size: int | None, extra_bytes: Callable[[int], int] = int, *, skips_errors: bool = False, first: int = 1
    ) -> Iterator[list[Batch]]:
        """Runs of consecutive rows, each split into batches of one shape.

        Without `size` they grow from `first` rows to a few megabytes. `extra_bytes(rows)` is asked after each, and
        tells what else the caller held for it.
        """
        if size is not None and size < 1:
            raise OptionError(f"the batch size must be at least 1, but is {size}.")
        feeds, skips_errors = self.opened.feeds, skips_errors or self.opened.context.options.on_error == "skip"
        streams = [Regrouper(feed.chunks(skips_errors=skips_errors)) for feed in feeds]
        done, wanted = 0, size or first
        while True:
            chunks = [stream.take(1 if self.opened.is_unbatched else wanted) for stream in streams]
            counts = list(map(count, chunks))
            if len(set(counts)) > 1:
                short, long = (feeds[counts.index(end(counts))].name for end in (min, max))
                raise InputError(f"{short} ends after {done + min(counts)} rows, but {long} has more.")
            if not counts[0]:
                break
            _check_ids(feeds, chunks, done)
            merged = {key: v for chunk in chunks for key, v in chunk.items()}
            if errors := [chunk[Role.ERROR] for chunk in chunks if Role.ERROR in chunk]:
                merged[Role.ERROR] = np.maximum.reduce(errors)
            window = list(self._split(merged, np.arange(done, done + counts[0], dtype=np.int64), size))
            yield window
            done += counts[0]
            held = extra_bytes(counts[0]) + sum(values.nbytes for batch in window for values in batch.inputs.values())
            # In steps, since the first rows may be far smaller than the rest.
            wanted = size or max(1, min(_GROWTH * wanted, _WINDOW_ROWS, _WINDOW_BYTES * counts[0] // max(1, held)))
        if not done:
            raise InputError(f"{feeds[0].name} holds no rows.")

    def spread(self, rows: int) -> list[Batch]:
        """About so many rows from all over the input. No other row is converted, and unreadable ones are left out."""
        positions = _spread_positions(self.total, rows)
        picked = [feed.pick(positions) for feed in self.opened.feeds]
        if rows < (total := min(each[2] for each in picked)) <= positions[-1]:
            # The same rows must decide, whether or not their file's lines told their number.
            positions = _spread_positions(total, rows)
            picked = [feed.pick(positions) for feed in self.opened.feeds]
        if not len(found := functools.reduce(np.intersect1d, (each[0] for each in picked))):
            return []
        merged = {key: values[np.isin(own, found)] for own, chunk, _ in picked for key, values in chunk.items()}
        return list(self._split(merged, found, 1 if self.opened.is_unbatched else None))

    def labels(self) -> NDArray[Any]:
        """The label column, in the order of the rows: float64 if every label is a number, else strings."""
        for feed in self.opened.feeds:
            if parts := list(self._label_parts(feed)):
                return as_labels(parts, feed.name)
        raise InputError("the input has no labels. Name their column with --labels.")

    def written_labels(self) -> Iterator[Array]:
        """The label column as it is written, in runs of rows."""
        for parts in map(self._label_parts, self.opened.feeds):
            if (first := next(parts, None)) is not None:
                yield first
                yield from parts
                return

    def _label_parts(self, feed: Feed) -> Iterator[Array]:
        chunks = feed.chunks(with_inputs=False, skips_errors=self.opened.context.options.on_error == "skip")
        return (chunk[Role.LABEL] for chunk in chunks if Role.LABEL in chunk)

    def _split(self, chunk: Chunk, numbers: Array, size: int | None) -> Iterator[Batch]:
        if (errors := chunk.pop(Role.ERROR, None)) is not None and (bad := errors != "").any():
            keys: Chunk = {role: chunk[role][bad] for role in (Role.ID, Role.KEPT) if role in chunk}
            yield dataclasses.replace(self._batch(keys, numbers[bad]), inputs={}, errors=errors[bad].tolist())
            chunk, numbers = {key: values[~bad] for key, values in chunk.items()}, numbers[~bad]
        for chosen, part in split_by_shape(chunk) if len(numbers) else ():
            rows = numbers[chosen]
            indices = [
                v[0].size for key, v in part.items() if key in self.opened.specs and v.dtype in (np.int32, np.int64)
            ]
            step = size or max(1, BATCH_TOKENS // max([1, *indices]))
            for start in range(0, len(rows), step):
                yield self._batch({key: v[start : start + step] for key, v in part.items()}, rows[start : start + step])

    def _batch(self, part: Chunk, rows: Array) -> Batch:
        inputs = {
            name: part[name][0, ...]
            if self.opened.is_unbatched
            else np.moveaxis(part[name], 0, spec.row_axis or 0).copy()
            for name, spec in self.opened.specs.items()
            if name in part
        }
        ids, texts = (part[role].tolist() if role in part else None for role in (Role.ID, Role.TEXT))
        kept = dict(zip(self.opened.context.kept, part[Role.KEPT].T, strict=True)) if Role.KEPT in part else {}
        inputs |= self.opened.shared
        mask = part.get(Role.TOKEN_MASK)
        return Batch(
            inputs=inputs,
            rows=rows,
            ids=ids,
            texts=texts,
            truncated=part[Role.TRUNCATED].astype(bool) if Role.TRUNCATED in part else None,
            labels=part.get(Role.LABEL),
            kept=kept,
            token_mask=token_mask_of(inputs, self._specs) if mask is None else mask,
            origins=part.get(Role.ORIGIN),
            scenes=part.get(Role.SCENE),
        )


def spread_ranks(rows: Array) -> Array:
    """Of any rows, those of the lowest ranks lie evenly over all of them."""
    return rows.astype(np.uint64) * _GOLDEN


def _spread_positions(total: int, rows: int) -> Array:
    best = np.zeros(0, np.int64)
    for start in range(0, max(total, 1), _RANKED_AT_ONCE):
        best = np.concatenate([best, np.arange(start, min(start + _RANKED_AT_ONCE, max(total, 1)))])
        best = best[np.argpartition(spread_ranks(best), min(rows, len(best)) - 1)[:rows]]
    return np.sort(best)


def _check_ids(feeds: list[Feed], chunks: list[Chunk], first: int) -> None:
    """The files of several inputs are paired by position, which is wrong if their id columns differ."""
    keyed = [(feed.name, chunk[Role.ID]) for feed, chunk in zip(feeds, chunks, strict=True) if feed.has_id_column]
    for (name, ids), (other, other_ids) in itertools.pairwise(keyed):
        for row in np.flatnonzero(ids != other_ids)[:1]:
            raise InputError(
                f"row {first + row + 1} has the id {shorten(ids[row])} in {name}, but {shorten(other_ids[row])} in "
                f"{other}. Rows are paired by position: sort the files alike."
            )
