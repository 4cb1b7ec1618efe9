"""What every reader produces: chunks of rows, which can be regrouped to any size."""

import contextlib
import enum
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxdrop.atomic import note_read
from onnxdrop.cells import is_ragged, objects
from onnxdrop.data.tables.ids import Ids
from onnxdrop.errors import InputError, OnnxdropError, RowError
from onnxdrop.notices import Notices
from onnxdrop.options.reading import ReadOptions
from onnxdrop.signature import Array, Feature

# Large enough to hide Python's overhead, and small enough to stay in cache.
CHUNK_BYTES = 1 << 20
# As a column of labels, it stands for the folder that holds each image.
FOLDER = "folder"
_NEAR_ROWS = 3


class Role(enum.Enum):
    """What a chunk may hold besides the model's inputs. A chunk of a row with an ERROR has none of those."""

    ID = enum.auto()
    TEXT = enum.auto()
    LABEL = enum.auto()
    KEPT = enum.auto()
    ERROR = enum.auto()
    TOKEN_MASK = enum.auto()
    TRUNCATED = enum.auto()
    ORIGIN = enum.auto()
    SCENE = enum.auto()


# Every array has rows first. Where rows differ in shape, it is a vector of objects, each an array.
Chunk = dict[str | Role, Array]


@dataclass(frozen=True)
class Part:
    """Some consecutive rows that were read, and are converted only when they are asked for.

    Attributes:
        convert: gives some of them. RowError: one of those cannot be read.
        keys: gives what names all of them, which a row has even then.
    """

    count: int
    convert: Callable[[slice], Chunk]
    keys: Callable[[], Chunk] = dict

    def chunks(self, skips_errors: bool) -> Iterator[Chunk]:
        """With `skips_errors`, a row that fails gets a chunk with its reason."""
        done, keys = 0, self.keys()
        for rows, chunk in self._salvaged(0, self.count, skips_errors):
            yield chunk | {key: values[done : done + rows] for key, values in keys.items()}
            done += rows

    def pick(self, wanted: Array) -> Iterator[tuple[Array, Chunk]]:
        """Those of these sorted rows that can be read. Near ones are converted at once, with those between them."""
        keys = self.keys()
        for near in np.split(wanted, np.flatnonzero(np.diff(wanted) > _NEAR_ROWS) + 1):
            start = int(near[0])
            for size, chunk in self._salvaged(start, int(near[-1]) + 1, skips_errors=True):
                if Role.ERROR not in chunk and len(rows := near[(start <= near) & (near < start + size)]):
                    inputs = {key: values[rows - start] for key, values in chunk.items()}
                    yield rows, inputs | {key: values[rows] for key, values in keys.items()}
                start += size

    def _salvaged(self, start: int, stop: int, skips_errors: bool) -> Iterator[tuple[int, Chunk]]:
        try:
            yield stop - start, self.convert(slice(start, stop))
        except RowError as error:
            if not skips_errors:
                raise
            if stop - start == 1:
                yield 1, {Role.ERROR: objects([str(error)])}
            for half in itertools.pairwise((start, (start + stop) // 2, stop)) if stop - start > 1 else ():
                yield from self._salvaged(*half, skips_errors)


@dataclass(frozen=True)
class Feed:
    """An opened input that can be read any number of times.

    Attributes:
        total: the number of rows, or an estimate that is not too low.
        inputs: the model's inputs that it provides.
        parts: starts a pass. Given False, it may leave the model's inputs out.
        has_id_column: its ids come from the id column, rather than from the names of files.
        ids: reads all that could name a table's rows, whether or not it was asked for.
    """

    name: str
    total: int
    inputs: tuple[str, ...]
    parts: Callable[[bool], Iterator[Part]]
    has_id_column: bool = False
    ids: Callable[[], Sequence[Ids]] = tuple

    def chunks(self, *, with_inputs: bool = True, skips_errors: bool = False) -> Iterator[Chunk]:
        for part in self.parts(with_inputs):
            yield from part.chunks(skips_errors)

    def pick(self, positions: Array) -> tuple[Array, Chunk, int]:
        """Those of these sorted positions whose rows can be read, their rows, and the number of rows in all."""
        found, chunks, first = [positions[:0]], [], 0
        for part in self.parts(True):
            start, stop = np.searchsorted(positions, [first, first + part.count])
            for rows, chunk in part.pick(positions[start:stop] - first) if stop > start else ():
                found.append(first + rows)
                chunks.append(chunk)
            first += part.count
        return np.concatenate(found), Regrouper(iter(chunks)).take(len(positions)), first


@dataclass
class Context:
    """What the readers of one source share.

    Attributes:
        widths: the numbers of cells in a row of the model's inputs, where those are fixed.
        stated: what the model states of the columns of all its inputs.
        texts: how many a row must hold, if the last is read whole, in windows. Else 0.
        used: the options that some reader has a use for. `decided` holds those that the data decided.
        features: for each input, the names of the columns that the first table gave it. It had `width` columns.
        kept: the names of the columns that are handed on.
        images: all the image files. `resized` says whether some has been.
        steps: gives a digest of what the tokenizer or the images' preprocessing does.
    """

    options: ReadOptions
    input_names: Sequence[str] = ()
    widths: Sequence[int | None] = ()
    texts: int = 0
    notices: Notices = field(default_factory=Notices)
    stated: Sequence[Feature] = ()
    used: set[str] = field(default_factory=set)
    decided: dict[str, Any] = field(default_factory=dict)
    features: dict[str, list[str]] = field(default_factory=dict)
    width: int | None = None
    kept: list[str] = field(default_factory=list)
    images: list[Path] = field(default_factory=list)
    resized: bool = False
    steps: Callable[[], str] | None = None

    def hint(self, option: str) -> Any:
        """What the option was at calibration. It answers only what this file leaves open."""
        return self.options.remembered.options.get(option) if self.options.remembered else None


class Unchanged:
    """Rows from two versions of a file would make a result that is true of neither."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._state = self._look()

    def check(self) -> None:
        if self._look() != self._state:
            raise InputError(f"{self._path} changed while it was read. Run again when it is complete, or on a copy.")

    def guarded(self, feed: Feed) -> Feed:
        def parts(with_inputs: bool) -> Iterator[Part]:
            try:
                for part in feed.parts(with_inputs):
                    self.check()
                    yield part
            except InputError:
                self.check()
                raise
            self.check()

        return replace(feed, parts=parts)

    def _look(self) -> tuple[int, int, int] | None:
        try:
            status = os.stat(self._path)
        except (OSError, ValueError):
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns


class Regrouper:
    """Hands out the rows of a stream of chunks in any amounts."""

    def __init__(self, chunks: Iterator[Chunk]) -> None:
        self._chunks = chunks
        self._held: Chunk = {}

    def take(self, wanted: int) -> Chunk:
        """The next `wanted` rows; fewer at the end, and then an empty chunk."""
        parts = []
        while wanted > 0:
            if not count(self._held):
                self._held = next(self._chunks, {})
                if not self._held:
                    break
            parts.append({key: values[:wanted] for key, values in self._held.items()})
            self._held = {key: values[wanted:] for key, values in self._held.items()}
            wanted -= count(parts[-1])
        if len(parts) < 2:
            return parts[0] if parts else {}
        keys = dict.fromkeys(key for part in parts for key in part)
        return {key: join([part[key] if key in part else _blank(key, count(part)) for part in parts]) for key in keys}


def _blank(key: str | Role, rows: int) -> Array:
    """For rows that lack a key: they have no error, or nothing but one."""
    return objects(
        ["" if key in (Role.ERROR, Role.TEXT, Role.ORIGIN, Role.SCENE, Role.TRUNCATED) else np.empty(0)] * rows
    )


def count(chunk: Chunk) -> int:
    return len(next(iter(chunk.values()), ()))


def stack(rows: Sequence[Array]) -> Array:
    return np.stack(rows) if len({row.shape for row in rows}) == 1 else objects(rows)


def split_by_shape(chunk: Chunk) -> Iterator[tuple[list[int] | slice, Chunk]]:
    """Groups of rows that have one shape, as their positions in the chunk and as plain arrays."""
    groups: dict[tuple[tuple[int, ...], ...], list[int]] = {}
    for row, parts in enumerate(zip(*filter(is_ragged, chunk.values()), strict=True)):
        groups.setdefault(tuple(part.shape for part in parts), []).append(row)
    if not groups:
        yield slice(None), chunk
    for chosen in groups.values():
        yield chosen, {key: np.stack(list(v[chosen])) if is_ragged(v) else v[chosen] for key, v in chunk.items()}


def join(parts: list[Array]) -> Array:
    if len({part.shape[1:] for part in parts}) == 1 and len(set(map(is_ragged, parts))) == 1:
        return np.concatenate(parts)
    return objects([np.asarray(row) for part in parts for row in part])


@contextlib.contextmanager
def reading(path: str | os.PathLike[str], kind: str, fault: type[InputError] = InputError) -> Iterator[None]:
    """Turn whatever a parser raises on a damaged file into an InputError. Parsers document no closed set."""
    if isinstance(path, os.PathLike):
        note_read(path)
    try:
        yield
    except (OnnxdropError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise fault(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
        raise fault(f"cannot read {path} as {kind}: {cause}. Is it cut short, or in another format?") from error
