"""The one opener: from paths, arrays, texts or a data frame to the feeds of a model's inputs."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Final

import numpy as np

from onnxdrop.cells import listing
from onnxdrop.data import fit, formats, images
from onnxdrop.data.arrays import Stored, array_feed, in_memory, pick, random_arrays
from onnxdrop.data.feed import FOLDER, Chunk, Context, Feed, Part, Role, Unchanged
from onnxdrop.data.remembering import check_steps, inherited
from onnxdrop.data.stated import holds_texts, unopposed
from onnxdrop.data.tables.feeding import table_feed
from onnxdrop.data.tables.frames import DataFrame, as_frame, columns_of, frame_table, index_of, is_series
from onnxdrop.data.tables.ids import Ids, joined_ids
from onnxdrop.data.tables.table import IN_MEMORY, Table, fold, table_of
from onnxdrop.data.text import Encoder, text_steps
from onnxdrop.data.tokenizer import Tokenizer
from onnxdrop.errors import InputError
from onnxdrop.options.declaring import flag_of
from onnxdrop.options.reading import KEYS, PATH_OPTIONS, TEXT, ReadOptions
from onnxdrop.signature import Array, InputSpec, takes_text

PathLike = str | os.PathLike[str]
# In memory, the column that holds the paths of images.
PATH: Final = "path"
_ANYWHERE: Final = ("on_error", "label_set", "remembered")


@dataclasses.dataclass(frozen=True)
class RandomRows:
    """Stands for rows that are made up."""

    seed: int
    count: int = 4


Inputs = PathLike | Sequence[PathLike] | Mapping[str, Any] | DataFrame | RandomRows


def holds_arrays(
    columns: Mapping[str, Any], specs: Sequence[InputSpec], options: ReadOptions, stated: Mapping[str, Any]
) -> bool:
    """Whether these are the model's own arrays, and not a table's features, its texts or the paths of images."""
    before = options.remembered
    tokenises = "tokenizer" in stated or bool(before and before.options.get("tokenizer"))
    if options.tokenizer or options.columns:
        return False
    if any(spec.features for spec in specs) and all(fit.width(spec) == 1 for spec in specs):
        # A column for each input is a table, whose cells may be gaps or categories of another type.
        return any(
            np.ndim(columns[spec.name][:1]) > 1
            for spec in specs
            if isinstance(columns.get(spec.name), list | np.ndarray)
        )
    if given := [columns[spec.name] for spec in specs if spec.name in columns]:
        return not (tokenises and isinstance(next(iter(given[0]), None), str))
    return not (tokenises or all(map(takes_text, specs)) or PATH in columns or (before and before.features))


class Opened:
    """Some inputs, ready to be read.

    Args:
        tokenizers: those that are loaded already, by their places. It is added to.

    Attributes:
        is_unbatched: the model has no batch axis. It has one in `specs`, and loses it again in batches of one row.
        shared: the inputs that are the same for all rows.
        stated: the options that hold because the model states them.
        index: that of a data frame of pandas.
    """

    def __init__(
        self,
        inputs: Inputs,
        specs: Sequence[InputSpec],
        options: ReadOptions,
        texts: int,
        tokenizers: dict[str, Tokenizer],
        stated: Mapping[str, Any],
    ) -> None:
        self.is_unbatched = all(spec.row_axis is None for spec in specs)
        if self.is_unbatched:
            specs = [
                dataclasses.replace(spec, shape=None if spec.shape is None else ("rows", *spec.shape), row_axis=0)
                for spec in specs
            ]
        self.specs = {spec.name: spec for spec in specs}
        self._given, self._tokenizers = options, tokenizers
        self.stated = unopposed(stated, options)
        self._filled_in = self.stated | inherited(options)
        self.context = Context(
            dataclasses.replace(options, **self._filled_in),
            list(self.specs),
            list(map(fit.width, specs)),
            texts,
            stated=[feature for spec in specs for feature in spec.features],
            features=dict(options.remembered.features) if options.remembered else {},
        )
        self.feeds: list[Feed] = []
        self.shared: dict[str, Array] = {}
        self.encoder: Encoder | None = None

        self.index: Any = None

        if isinstance(inputs, RandomRows):
            self._add_arrays("the random input", random_arrays(specs, inputs.count, inputs.seed))
            self.context.notices.add("random-input", "the input is random, so the results say nothing about real data.")
            self._finish(needed=())
        elif isinstance(inputs, Mapping):
            self._open_columns(inputs)
        elif (frame := as_frame(inputs)) is not None:
            self._open_frame(frame)
        else:
            self._open_files(inputs)
        # The model brings these files again, wherever it lies, so a calibration keeps only what they do.
        self.context.used -= self.stated.keys() & PATH_OPTIONS

    def _open_files(self, given: Any) -> None:
        paths = [given] if isinstance(given, str | os.PathLike) else given
        if not isinstance(paths, Iterable) or not all(isinstance(path, str | os.PathLike) for path in paths):
            raise InputError(
                "inputs must map names to arrays or texts, name files, or be a data frame, but is a "
                f"{type(given).__name__}. The model's inputs are {list(self.specs)}."
            )
        named, unnamed = self._sort(list(paths))
        rest = [spec for spec in self.specs.values() if spec.name not in named]
        if unnamed and not rest:
            raise InputError(f"every input of the model has its file, so there is no use for {unnamed[0]}.")
        for name, texts in named.items():
            self._add(texts, [self.specs[name]], [] if unnamed else rest, tokenised=not unnamed and len(named) == 1)
        if unnamed:
            self._add(unnamed, rest, rest, tokenised=True)
        self._finish()

    def _open_frame(self, frame: Any) -> None:
        columns, self.index = columns_of(frame), index_of(frame)
        cells = next(iter(columns.values()))
        reads_words = self.context.options.tokenizer or any(map(takes_text, self.specs.values()))
        if is_series(frame) and isinstance(cells[0], str | os.PathLike) and not reads_words:
            self._open_listed_images(list(cells), frame_table(frame, columns))
        else:
            self._open_table(columns, partial(frame_table, frame))

    def _open_columns(self, columns: Mapping[str, Any]) -> None:
        context, specs = self.context, list(self.specs.values())
        if holds_arrays(columns, specs, self._given, self.stated):
            if not any(name in columns for name in self.specs):
                wanted, found = listing(list(self.specs)), listing(list(columns)) or "nothing"
                raise InputError(
                    f"the model expects {wanted}, but {IN_MEMORY} holds {found}. Give each array by its input's name."
                )
            members = {name: partial(in_memory, values, IN_MEMORY) for name, values in columns.items()}
            self._add_arrays(IN_MEMORY, pick(IN_MEMORY, members, specs, context))
            # A program may hold one set of options for these and for its files.
            self._finish(needed=())
        else:
            self._open_table(columns, table_of)

    def _open_table(self, columns: Mapping[str, Any], table: Callable[[Mapping[str, Any]], Table]) -> None:
        context, specs = self.context, list(self.specs.values())
        is_named = any(name in columns for name in self.specs)
        if PATH in columns and not (is_named or context.options.tokenizer or context.options.columns):
            if others := [path for path in columns[PATH] if not formats.is_image(Path(str(path)))]:
                raise InputError(f"each cell of the column {PATH!r} must name one image, but one is {others[0]!r}.")
            self._open_listed_images(list(columns[PATH]), table(columns))
        else:
            if context.options.tokenizer:
                self._forget_text_column(columns)
            self.feeds.append(self._table_feed(table(columns), specs, tokenised=True))
            self._finish()

    def _open_listed_images(self, paths: list[Any], table: Table) -> None:
        """Their table may also hold their ids, their labels and columns to keep."""
        options = self.context.options
        by_folder = options.label_column == FOLDER and FOLDER not in table.names
        own = dataclasses.replace(options, label_column=None if by_folder else options.label_column, remembered=None)
        beside = dataclasses.replace(self.context, options=own, used=set())
        keys = table_feed(table, [], beside, None)
        self.context.used |= beside.used - ({"label_column"} if by_folder else set())
        self.context.kept = beside.kept
        self._open_files(paths)
        if own.id_column or own.label_column or own.keep_columns:
            self.feeds.append(keys)
        else:
            self.feeds[0] = dataclasses.replace(self.feeds[0], ids=keys.ids)

    def _forget_text_column(self, columns: Mapping[str, Any]) -> None:
        """A program need not call a row's one text as the calibration's file did."""
        context = self.context
        names = list(itertools.chain(*context.features.values()))
        before, given = context.options.remembered, {fold(str(name)) for name in columns}
        if before and not context.options.columns and len(names) == 1 and fold(names[0]) not in given:
            forgotten = dataclasses.replace(before, features={}, width=None)
            context.options, context.features = dataclasses.replace(context.options, remembered=forgotten), {}

    def _table_feed(self, table: Table, specs: list[InputSpec], tokenised: bool) -> Feed:
        context = self.context
        tokenised = tokenised and bool(context.options.tokenizer) and not self._holds_ids(table)
        if tokenised and self.encoder is None:
            self.encoder = Encoder(self._tokenizer(context.options), specs, context)
            check_steps(context, TEXT, lambda options: [text_steps(self._tokenizer(options), specs, options)])
        with_rows = [spec for spec in specs if spec.row_axis is not None]
        if not with_rows:
            raise InputError(f"input {specs[0].name!r} is the same for all rows, so give it as .npy or .json.")
        return table_feed(table, with_rows, context, self.encoder if tokenised else None)

    def _holds_ids(self, opened: object) -> bool:
        """A tokenizer that only lies beside the model does not say that the rows are texts."""
        if "tokenizer" not in self.stated:
            return False
        return not (isinstance(opened, Table) and holds_texts(opened, list(self.specs.values()), self.context.options))

    def _tokenizer(self, options: ReadOptions) -> Tokenizer:
        if not (place := options.tokenizer):
            raise InputError("text needs a --tokenizer.")
        if place not in self._tokenizers:
            self._tokenizers[place] = Tokenizer(place)
        return self._tokenizers[place]

    def _add_arrays(self, name: str, arrays: dict[str | Role, Stored]) -> None:
        if feed := self._from_arrays(name, arrays):
            self.feeds.append(feed)

    def _sort(self, paths: Sequence[PathLike]) -> tuple[dict[str, list[str]], list[str]]:
        named: dict[str, list[str]] = {}
        unnamed = []
        for text in (os.fspath(path) for path in paths):
            name = max((name for name in self.specs if text.startswith(f"{name}=")), key=len, default=None)
            stem = Path(text).stem
            if name is not None and not os.path.exists(text):
                named.setdefault(name, []).append(text[len(name) + 1 :])
            elif "=" in text and not os.path.exists(text) and os.path.exists(formats.split_key(text.split("=")[-1])[0]):
                raise InputError(
                    f"the model has no input {text.rpartition('=')[0]!r}. Its inputs are {listing(list(self.specs))}."
                )
            elif stem in self.specs and len(self.specs) > 1 and len(paths) > 1:
                named.setdefault(stem, []).append(text)
            elif text.lower().endswith(".pb") and len(self.specs) > 1 and (name := self._tensor_name(text)):
                named.setdefault(name, []).append(text)
            else:
                unnamed.append(text)
        return named, unnamed

    def _tensor_name(self, text: str) -> str | None:
        opened = formats.open_file(Path(text), None, self.context, words=False)
        return None if isinstance(opened, Stored | Table) else next(iter(opened))

    def _add(self, texts: list[str], specs: list[InputSpec], unfed: list[InputSpec], tokenised: bool) -> None:
        """Open files whose rows follow one another."""
        feeds = []
        for pictures, group in itertools.groupby(
            texts, lambda text: os.path.isdir(text) or formats.is_image(Path(text))
        ):
            if pictures:
                found = [
                    images.list_images(path, self.context) if path.is_dir() else [path] for path in map(Path, group)
                ]
                feeds.append(images.image_feed(list(itertools.chain(*found)), specs, unfed, self.context))
            else:
                feeds += [feed for text in group if (feed := self._open(text, specs, tokenised))]
        if feeds:
            self.feeds.append(_chain(feeds))

    def _open(self, text: str, specs: list[InputSpec], tokenised: bool) -> Feed | None:
        file = Unchanged(formats.split_key(text)[0])
        feed = self._file_feed(text, specs, tokenised)
        return feed and file.guarded(feed)

    def _file_feed(self, text: str, specs: list[InputSpec], tokenised: bool) -> Feed | None:
        context = self.context
        tokenizer = context.options.tokenizer if tokenised else None
        path, key = formats.split_key(text)
        words = bool(tokenizer) or all(map(takes_text, specs))
        if not words and all(spec.dtype.kind in "iu" for spec in specs) and formats.is_prose(path, context):
            raise InputError(f"{path} holds words, but input {specs[0].name!r} takes ids. For text, give --tokenizer.")
        opened = formats.open_file(path, key, context, words)
        if tokenizer and self._holds_ids(opened):
            opened, tokenised = formats.open_file(path, key, context, words=False), False
        if isinstance(opened, Table):
            return self._table_feed(opened, specs, tokenised)
        required = [spec for spec in specs if not spec.optional] or specs
        if not isinstance(opened, Stored):
            if len(specs) == 1 < len(self.specs) and len(opened) == 1 and path.suffix != ".pb":
                return self._from_arrays(text, {specs[0].name: next(iter(opened.values()))()})
            return self._from_arrays(text, pick(path, opened, specs, context))
        if len(required) > 1:
            raise InputError(
                f"the model has the inputs {listing([spec.name for spec in required])}, but {text} holds one array. "
                "Give INPUT=PATH for each, or one .npz file that holds them by name."
            )
        return self._from_arrays(text, {required[0].name: opened})

    def _from_arrays(self, name: str, arrays: dict[str | Role, Stored]) -> Feed | None:
        for spec in self.specs.values():
            if spec.row_axis is None and spec.name in arrays:
                array = arrays.pop(spec.name)
                _, shape = fit.fit_array(spec, array.shape, array.dtype, array.where)
                values = fit.convert(array.whole().reshape(1, *shape), spec, array.where)[0, ...]
                if not np.array_equal(self.shared.setdefault(spec.name, values), values):
                    raise InputError(f"input {spec.name!r} is the same for all rows, but {name} gives it a new value.")
        specs = [spec for spec in self.specs.values() if spec.name in arrays]
        return array_feed(name, arrays, specs, self.context) if specs else None

    def _finish(self, needed: Sequence[str] = KEYS) -> None:
        """An option that went unused is an error if it is `needed`, and else draws a notice."""
        given = {*self.shared, *(name for feed in self.feeds for name in feed.inputs)}
        for spec in self.specs.values():
            if spec.name not in given and not spec.optional:
                raise InputError(f"input {spec.name!r}, {spec.describe()}, has no data. Add {spec.name}=PATH.")
        if not self.feeds:
            raise InputError("no input with rows was given. Name a file for one of the model's inputs.")
        options = self.context.options
        used = {*self.context.used, *self._filled_in, *_ANYWHERE}
        for field in dataclasses.fields(ReadOptions):
            if field.name not in used and (value := getattr(options, field.name)) != field.default:
                flag = "--labels" if field.name == "label_column" else flag_of(field.name)
                if field.name in needed:
                    asked = value if isinstance(value, str) else ",".join(value)
                    raise InputError(f"{flag} asks for {asked!r}, but {self.feeds[0].name} has no such column.")
                self.context.notices.add("no-effect", f"{flag} has no effect on this input.")


def _chain(feeds: list[Feed]) -> Feed:
    if len(feeds) == 1:
        return feeds[0]
    for feed in feeds[1:]:
        if (set(feed.inputs), feed.has_id_column) != (set(feeds[0].inputs), feeds[0].has_id_column):
            raise _misfit(feed, feeds[0])

    def parts(with_inputs: bool) -> Iterator[Part]:
        keys: set[str | Role] = set()

        def convert(feed: Feed, part: Part, rows: slice) -> Chunk:
            chunk = part.convert(rows)
            if not keys:
                keys.update(chunk)
            if chunk.keys() != keys:
                raise _misfit(feed, feeds[0])
            return chunk

        for feed in feeds:
            for part in feed.parts(with_inputs):
                yield dataclasses.replace(part, convert=partial(convert, feed, part))

    def ids() -> list[Ids]:
        return joined_ids([feed.ids() for feed in feeds])

    return dataclasses.replace(feeds[0], total=sum(feed.total for feed in feeds), parts=parts, ids=ids)


def _misfit(feed: Feed, first: Feed) -> InputError:
    return InputError(
        f"the rows of {feed.name} cannot follow those of {first.name}, as they hold other inputs or ids. For a file "
        "that holds one of several inputs, write INPUT=PATH."
    )
