"""The rows of users' files, in batches that fit a model."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from onnxdrop.cells import listing, shorten
from onnxdrop.data import fit, formats, images
from onnxdrop.data.arrays import Stored, array_feed, in_memory, pick, random_arrays
from onnxdrop.data.feed import Chunk, Context, Feed, Regrouper, Role, count, split_by_shape
from onnxdrop.data.labels import as_labels
from onnxdrop.data.options import IMAGE, KEYS, TEXT, ReadOptions, Remembered
from onnxdrop.data.tables.feeding import table_feed
from onnxdrop.data.tables.table import Table, table_of
from onnxdrop.data.text import Encoder
from onnxdrop.data.tokenizer import Tokenizer
from onnxdrop.errors import InputError, OptionError
from onnxdrop.signature import Array, InputSpec, takes_text

PathLike = str | os.PathLike[str]

_WINDOW_BYTES = 1 << 23
_WINDOW_ROWS = 4096
_GROWTH = 16
# An integer is usually an index, which the model turns into kilobytes.
BATCH_TOKENS = 4096
_ANYWHERE = ("on_error", "remembered")


@dataclass(frozen=True, kw_only=True)
class Batch:
    """Rows of one shape, ready for `MonteCarlo.run(batch.inputs, row_ids=batch.rows)`.

    Attributes:
        rows: each row's position in the whole source, from 0. Where rows differ in length they are not consecutive.
        ids: the cells of the id column, or the images' paths.
        texts: the texts, before tokenising.
        labels: the label column, rows first. From a table they are strings.
        kept: the cells of `keep_columns` as text, by name.
        errors: why these rows cannot be read. Such a batch has no inputs.
    """

    inputs: dict[str, NDArray[Any]]
    rows: NDArray[np.int64]
    ids: list[str] | None = None
    texts: list[str] | None = None
    labels: NDArray[Any] | None = None
    kept: dict[str, NDArray[Any]] = dataclasses.field(default_factory=dict)
    errors: list[str] | None = None
    # bool [rows, tokens], false for a tokenizer's padding. The model may have no input that says so.
    _real: NDArray[np.bool_] | None = None
    # For each row, the Frame of an image file, or the Passage of a text that is read whole.
    _origins: NDArray[Any] | None = None


class Source:
    """Files, read as a stream of batches for a model with these inputs. It can be read any number of times.

    Args:
        paths: files or folders, whose rows follow one another, and "INPUT=PATH" for each of several inputs.
        inputs: what the model expects, such as `MonteCarlo.inputs`.

    Attributes:
        notices: what was skipped, cut or assumed. It grows as the files are read.
        total: the number of rows. For text formats it is an estimate from the number of lines.
    """

    def __init__(
        self, paths: PathLike | Sequence[PathLike], inputs: Sequence[InputSpec], options: ReadOptions | None = None
    ) -> None:
        self._start(inputs, options or ReadOptions())
        named, unnamed = self._sort([paths] if isinstance(paths, str | os.PathLike) else paths)
        rest = [spec for spec in self._specs.values() if spec.name not in named]
        if unnamed and not rest:
            raise InputError(f"every input of the model has its file, so there is no use for {unnamed[0]}.")
        for name, texts in named.items():
            self._add(texts, [self._specs[name]], [] if unnamed else rest, tokenised=not unnamed and len(named) == 1)
        if unnamed:
            self._add(unnamed, rest, rest, tokenised=True)
        self._finish()

    @classmethod
    def random(cls, inputs: Sequence[InputSpec], *, rows: int = 4, seed: int = 0) -> Self:
        """Made-up rows, for a first look at a model."""
        source = cls._of(inputs, ReadOptions(), "the random input", lambda specs, _: random_arrays(specs, rows, seed))
        source.notices.append("the input is random, so the results say nothing about real data.")
        return source

    @classmethod
    def _of(
        cls,
        inputs: Sequence[InputSpec],
        options: ReadOptions,
        name: str,
        make: Callable[[list[InputSpec], Context], dict[str | Role, Stored]],
    ) -> Self:
        """Arrays in memory. A program may hold one set of options for these and for its files."""
        source = cls.__new__(cls)
        source._start(inputs, options)
        feed = source._from_arrays(name, make(list(source._specs.values()), source._context))
        source._feeds += [feed] if feed else []
        source._finish(needed=())
        return source

    def __iter__(self) -> Iterator[Batch]:
        return self.batches()

    def batches(self, size: int | None = None) -> Iterator[Batch]:
        """Batches of at most `size` rows; by default as many as make a few megabytes."""
        for window in windows(self, size):
            yield from window

    def labels(self) -> NDArray[Any]:
        """The label column, in the order of the rows: float64 if every label is a number, else strings."""
        for feed in self._feeds:
            if parts := [chunk[Role.LABEL] for chunk in feed.chunks(False) if Role.LABEL in chunk]:
                return as_labels(parts, feed.name)
        raise InputError("the input has no labels. Name their column with --labels.")

    def _start(self, inputs: Sequence[InputSpec], options: ReadOptions) -> None:
        # A model without a batch axis gets one here, and loses it again in batches of one row.
        self._unbatched = all(spec.row_axis is None for spec in inputs)
        if self._unbatched:
            inputs = [
                dataclasses.replace(spec, shape=None if spec.shape is None else ("rows", *spec.shape), row_axis=0)
                for spec in inputs
            ]
        self._specs = {spec.name: spec for spec in inputs}
        before = options.remembered or Remembered({}, {}, None)
        # These shape what the model sees. The others are about one file, so they are only hints for the next.
        then = {name: value for name, value in before.options.items() if name in TEXT | IMAGE}
        self._inherited = {name: value for name, value in then.items() if not getattr(options, name)}
        options = dataclasses.replace(options, **self._inherited)
        self._context = Context(
            options, list(self._specs), list(map(fit.width, inputs)), features=dict(before.features)
        )
        for name in sorted(TEXT | IMAGE) if options.remembered else ():
            if (value := getattr(options, name)) and not _same(value, then.get(name)):
                how = f"with {_flag(name)} {then[name]}" if name in then else f"with no {_flag(name)}"
                self._context.notice(f"the calibration was made {how}, and may not hold for another.")
        self._feeds: list[Feed] = []
        self._shared: dict[str, Array] = {}
        self._encoder: Encoder | None = None
        self.notices = self._context.notices

    def _sort(self, paths: Sequence[PathLike]) -> tuple[dict[str, list[str]], list[str]]:
        named: dict[str, list[str]] = {}
        unnamed = []
        for text in (os.fspath(path) for path in paths):
            name = max((name for name in self._specs if text.startswith(f"{name}=")), key=len, default=None)
            stem = Path(text).stem
            if name is not None and not os.path.exists(text):
                named.setdefault(name, []).append(text[len(name) + 1 :])
            elif "=" in text and not os.path.exists(text) and os.path.exists(formats.split_key(text.split("=")[-1])[0]):
                raise InputError(
                    f"the model has no input {text.rpartition('=')[0]!r}. Its inputs are {listing(list(self._specs))}."
                )
            elif stem in self._specs and len(self._specs) > 1 and len(paths) > 1:
                named.setdefault(stem, []).append(text)
            elif text.lower().endswith(".pb") and len(self._specs) > 1 and (name := self._tensor_name(text)):
                named.setdefault(name, []).append(text)
            else:
                unnamed.append(text)
        return named, unnamed

    def _tensor_name(self, text: str) -> str | None:
        opened = formats.open_file(Path(text), None, self._context, words=False)
        return None if isinstance(opened, Stored | Table) else next(iter(opened))

    def _add(self, texts: list[str], specs: list[InputSpec], unfed: list[InputSpec], tokenised: bool) -> None:
        """Open files whose rows follow one another."""
        feeds = []
        for pictures, group in itertools.groupby(
            texts, lambda text: os.path.isdir(text) or formats.is_image(Path(text))
        ):
            if pictures:
                found = [
                    images.list_images(path, self._context) if path.is_dir() else [path] for path in map(Path, group)
                ]
                feeds.append(images.image_feed(list(itertools.chain(*found)), specs, unfed, self._context))
            else:
                feeds += [feed for text in group if (feed := self._open(text, specs, tokenised))]
        if feeds:
            self._feeds.append(_chain(feeds))

    def _open(self, text: str, specs: list[InputSpec], tokenised: bool) -> Feed | None:
        context = self._context
        tokenizer = context.options.tokenizer if tokenised else None
        path, key = formats.split_key(text)
        words = bool(tokenizer) or all(map(takes_text, specs))
        if not words and all(spec.dtype.kind in "iu" for spec in specs) and formats.is_prose(path, context):
            raise InputError(f"{path} holds words, but input {specs[0].name!r} takes ids. For text, give --tokenizer.")
        opened = formats.open_file(path, key, context, words)
        if isinstance(opened, Table):
            if tokenizer and self._encoder is None:
                self._encoder = Encoder(Tokenizer(tokenizer), specs, context)
            with_rows = [spec for spec in specs if spec.row_axis is not None]
            if not with_rows:
                raise InputError(f"input {specs[0].name!r} is the same for all rows, so give it as .npy or .json.")
            return table_feed(opened, with_rows, context, self._encoder if tokenizer else None)
        required = [spec for spec in specs if not spec.optional] or specs
        if not isinstance(opened, Stored):
            if len(specs) == 1 < len(self._specs) and len(opened) == 1 and path.suffix != ".pb":
                return self._from_arrays(text, {specs[0].name: next(iter(opened.values()))()})
            return self._from_arrays(text, pick(path, opened, specs, context))
        if len(required) > 1:
            raise InputError(
                f"the model has the inputs {listing([spec.name for spec in required])}, but {text} holds one array. "
                "Give INPUT=PATH for each, or one .npz file that holds them by name."
            )
        return self._from_arrays(text, {required[0].name: opened})

    def _from_arrays(self, name: str, arrays: dict[str | Role, Stored]) -> Feed | None:
        for spec in self._specs.values():
            if spec.row_axis is None and spec.name in arrays:
                array = arrays.pop(spec.name)
                _, shape = fit.fit_array(spec, array.shape, array.dtype, array.where)
                values = fit.convert(array.whole().reshape(1, *shape), spec, array.where)[0, ...]
                if not np.array_equal(self._shared.setdefault(spec.name, values), values):
                    raise InputError(f"input {spec.name!r} is the same for all rows, but {name} gives it a new value.")
        specs = [spec for spec in self._specs.values() if spec.name in arrays]
        return array_feed(name, arrays, specs, self._context) if specs else None

    def _finish(self, needed: Sequence[str] = KEYS) -> None:
        """An option that went unused is an error if it is `needed`, and else draws a notice."""
        given = {*self._shared, *(name for feed in self._feeds for name in feed.inputs)}
        for spec in self._specs.values():
            if spec.name not in given and not spec.optional:
                raise InputError(f"input {spec.name!r}, {spec.describe()}, has no data. Add {spec.name}=PATH.")
        if not self._feeds:
            raise InputError("no input with rows was given. Name a file for one of the model's inputs.")
        self.total = max(feed.total for feed in self._feeds)
        options = self._context.options
        used = {*self._context.used, *self._inherited, *_ANYWHERE}
        for field in dataclasses.fields(ReadOptions):
            if field.name not in used and (value := getattr(options, field.name)) not in (field.default, []):
                flag = _flag(field.name)
                if field.name in needed:
                    asked = value if isinstance(value, str) else ",".join(value)
                    raise InputError(f"{flag} asks for {asked!r}, but {self._feeds[0].name} has no such column.")
                self._context.notice(f"{flag} has no effect on this input.")

    def _split(self, chunk: Chunk, first: int, size: int | None) -> Iterator[Batch]:
        numbers = np.arange(first, first + count(chunk), dtype=np.int64)
        if (errors := chunk.pop(Role.ERROR, None)) is not None and (bad := errors != "").any():
            keys: Chunk = {role: chunk[role][bad] for role in (Role.ID, Role.KEPT) if role in chunk}
            yield dataclasses.replace(self._batch(keys, numbers[bad]), inputs={}, errors=errors[bad].tolist())
            chunk, numbers = {key: values[~bad] for key, values in chunk.items()}, numbers[~bad]
        for chosen, part in split_by_shape(chunk) if len(numbers) else ():
            rows = numbers[chosen]
            indices = [v[0].size for key, v in part.items() if key in self._specs and v.dtype in (np.int32, np.int64)]
            step = size or max(1, BATCH_TOKENS // max([1, *indices]))
            for start in range(0, len(rows), step):
                yield self._batch({key: v[start : start + step] for key, v in part.items()}, rows[start : start + step])

    def _batch(self, part: Chunk, rows: Array) -> Batch:
        inputs = {
            name: part[name][0, ...] if self._unbatched else np.moveaxis(part[name], 0, spec.row_axis or 0).copy()
            for name, spec in self._specs.items()
            if name in part
        }
        ids, texts = (part[role].tolist() if role in part else None for role in (Role.ID, Role.TEXT))
        kept = dict(zip(self._context.kept, part[Role.KEPT].T, strict=True)) if Role.KEPT in part else {}
        return Batch(
            inputs=inputs | self._shared, rows=rows, ids=ids, texts=texts, labels=part.get(Role.LABEL), kept=kept,
            _real=part.get(Role.REAL), _origins=part.get(Role.ORIGIN),
        )  # fmt: skip


def how_read(source: Source) -> Remembered:
    """For a calibration to store. A path is made absolute, as later runs may start elsewhere."""
    context, options = source._context, source._context.options
    given = {
        each.name: getattr(options, each.name) for each in dataclasses.fields(options) if each.name in context.used
    }
    given = {name: value for name, value in given.items() if value != getattr(ReadOptions, name)}
    for name in ("tokenizer", "preprocessor"):
        given |= {name: os.path.abspath(given[name])} if os.path.exists(given.get(name, "")) else {}
    given |= {
        name: np.asarray(value).tolist() for name, value in given.items() if name not in ("tokenizer", "preprocessor")
    }
    return Remembered(given, context.features, context.width)


def _same(one: Any, other: Any) -> bool:
    return np.array_equal(one, other) or (isinstance(one, str) and os.path.abspath(one) == other)


def _flag(option: str) -> str:
    return "--labels" if option == "label_column" else f"--{option.replace('_', '-')}"


def in_arrays(arrays: Mapping[str, Any], inputs: Sequence[InputSpec], options: ReadOptions) -> Source:
    """Rows that are in memory already, read as those of an .npz file are."""
    where = "the input"
    if not any(spec.name in arrays for spec in inputs):
        wanted, found = listing([spec.name for spec in inputs]), listing(list(arrays)) or "nothing"
        raise InputError(f"the model expects {wanted}, but {where} holds {found}. Give each array by its input's name.")
    members = {key: partial(lambda each: in_memory(np.asarray(each), where), values) for key, values in arrays.items()}
    return Source._of(inputs, options, where, partial(pick, where, members))


def in_columns(
    columns: Mapping[str, Any], inputs: Sequence[InputSpec], options: ReadOptions, tokenizer: Tokenizer
) -> Source:
    """Texts that are in memory already, as the columns of a table."""
    source = Source.__new__(Source)
    source._start(inputs, options)
    specs, context = list(source._specs.values()), source._context
    source._feeds.append(table_feed(table_of(columns), specs, context, Encoder(tokenizer, specs, context)))
    source._finish()
    return source


def windows(source: Source, size: int | None, extra_bytes: Callable[[int], int] = int) -> Iterator[list[Batch]]:
    """Runs of consecutive rows, each split into batches of one shape.

    Without `size` they grow from one row to a few megabytes. `extra_bytes(rows)` is asked after each, and tells
    what else the caller held for it.
    """
    if size is not None and size < 1:
        raise OptionError(f"the batch size must be at least 1, but is {size}.")
    streams = [Regrouper(feed.chunks(True)) for feed in source._feeds]
    done, wanted = 0, size or 1
    while True:
        chunks = [stream.take(1 if source._unbatched else wanted) for stream in streams]
        counts = list(map(count, chunks))
        if len(set(counts)) > 1:
            short, long = (source._feeds[counts.index(end(counts))].name for end in (min, max))
            raise InputError(f"{short} ends after {done + min(counts)} rows, but {long} has more.")
        if not counts[0]:
            break
        _check_ids(source._feeds, chunks, done)
        merged = {key: v for chunk in chunks for key, v in chunk.items()}
        if errors := [chunk[Role.ERROR] for chunk in chunks if Role.ERROR in chunk]:
            merged[Role.ERROR] = np.maximum.reduce(errors)
        window = list(source._split(merged, done, size))
        yield window
        done += counts[0]
        held = extra_bytes(counts[0]) + sum(values.nbytes for batch in window for values in batch.inputs.values())
        # In steps, since the first rows may be far smaller than the rest.
        wanted = size or max(1, min(_GROWTH * wanted, _WINDOW_ROWS, _WINDOW_BYTES * counts[0] // max(1, held)))
    if not done:
        raise InputError(f"{source._feeds[0].name} holds no rows.")


def _check_ids(feeds: list[Feed], chunks: list[Chunk], first: int) -> None:
    """The files of several inputs are paired by position, which is wrong if their id columns differ."""
    keyed = [(feed.name, chunk[Role.ID]) for feed, chunk in zip(feeds, chunks, strict=True) if feed.has_id_column]
    for (name, ids), (other, other_ids) in itertools.pairwise(keyed):
        for row in np.flatnonzero(ids != other_ids)[:1]:
            raise InputError(
                f"row {first + row + 1} has the id {shorten(ids[row])} in {name}, but {shorten(other_ids[row])} in "
                f"{other}. Rows are paired by position: sort the files alike."
            )


def _chain(feeds: list[Feed]) -> Feed:
    def chunks(with_inputs: bool) -> Iterator[Chunk]:
        keys = None
        for feed in feeds:
            for chunk in feed.chunks(with_inputs):
                if Role.ERROR not in chunk and chunk.keys() != (keys := keys or chunk.keys()):
                    raise InputError(
                        f"the rows of {feed.name} cannot follow those of {feeds[0].name}, as they hold other inputs "
                        "or ids. For a file that holds one of several inputs, write INPUT=PATH."
                    )
                yield chunk

    inputs = tuple(dict.fromkeys(name for feed in feeds for name in feed.inputs))
    return Feed(feeds[0].name, sum(feed.total for feed in feeds), inputs, chunks, feeds[0].has_id_column)
