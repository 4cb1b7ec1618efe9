"""What every reader produces: chunks of rows, which can be regrouped to any size."""

import contextlib
import enum
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxdrop.atomic import note_read
from onnxdrop.cells import is_ragged, objects
from onnxdrop.data.options import Passages, ReadOptions
from onnxdrop.errors import InputError, OnnxdropError, RowError
from onnxdrop.signature import Array

# Large enough to hide Python's overhead, and small enough to stay in cache.
CHUNK_BYTES = 1 << 20


class Role(enum.Enum):
    """What a chunk may hold besides the model's inputs. A chunk of a row with an ERROR has none of those."""

    ID = enum.auto()
    TEXT = enum.auto()
    LABEL = enum.auto()
    KEPT = enum.auto()
    ERROR = enum.auto()
    REAL = enum.auto()
    ORIGIN = enum.auto()


# Every array has rows first. Where rows differ in shape, it is a vector of objects, each an array.
Chunk = dict[str | Role, Array]


@dataclass(frozen=True)
class Feed:
    """An opened input that can be read any number of times.

    Attributes:
        total: the number of rows, or an estimate.
        inputs: the model's inputs that it provides.
        chunks: starts a pass. Given False, it may leave the model's inputs out.
        has_id_column: its ids come from the id column, rather than from the names of files.
    """

    name: str
    total: int
    inputs: tuple[str, ...]
    chunks: Callable[[bool], Iterator[Chunk]]
    has_id_column: bool = False


@dataclass
class Context:
    """What the readers of one source share.

    Attributes:
        widths: the numbers of cells in a row of the model's inputs, where those are fixed.
        used: the options that some reader has a use for.
        features: for each input, the names of the columns that the first table gave it. It had `width` columns.
        kept: the names of the columns that are handed on.
    """

    options: ReadOptions
    input_names: Sequence[str] = ()
    widths: Sequence[int | None] = ()
    notices: list[str] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    features: dict[str, list[str]] = field(default_factory=dict)
    width: int | None = None
    kept: list[str] = field(default_factory=list)
    _topics: dict[str, int] = field(default_factory=dict)

    @property
    def texts(self) -> int:
        """How many a row must hold, if they are read as passages. Else 0."""
        return self.options.texts if isinstance(self.options, Passages) else 0

    def notice(self, text: str, topic: str | None = None) -> None:
        """Add a notice once. A later one on the same topic replaces it."""
        index = self._topics.setdefault(topic or text, len(self.notices))
        self.notices[index : index + 1] = [text]

    def hint(self, option: str) -> Any:
        """What the option was at calibration. It settles only what this file leaves open."""
        return self.options.remembered.options.get(option) if self.options.remembered else None

    def salvaged(self, convert: Callable[[slice], Chunk], start: int, stop: int) -> Iterator[Chunk]:
        """The chunk for these rows. Under `on_error="skip"`, a row that fails gets one with its reason."""
        try:
            yield convert(slice(start, stop))
        except RowError as error:
            if self.options.on_error != "skip":
                raise
            if stop - start == 1:
                yield {Role.ERROR: objects([str(error)])}
            for part in itertools.pairwise((start, (start + stop) // 2, stop)) if stop - start > 1 else ():
                yield from self.salvaged(convert, *part)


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
    return objects(["" if key in (Role.ERROR, Role.TEXT, Role.ORIGIN) else np.empty(0)] * rows)


def beside(chunks: Iterable[Chunk], keys: Chunk) -> Iterator[Chunk]:
    """Consecutive parts of some rows, each with its share of `keys`."""
    done = 0
    for chunk in chunks:
        yield chunk | {key: values[done : done + count(chunk)] for key, values in keys.items()}
        done += count(chunk)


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
