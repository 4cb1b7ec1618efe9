"""What every reader produces: chunks of rows, which can be regrouped to any size."""

import contextlib
import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxdrop.data.options import ReadOptions
from onnxdrop.errors import InputError, OnnxdropError
from onnxdrop.signature import Array

# Large enough to hide Python's overhead, and small enough to stay in cache.
CHUNK_BYTES = 1 << 20


class Role(enum.Enum):
    """What a chunk may hold besides the model's inputs."""

    ID = enum.auto()
    TEXT = enum.auto()
    LABEL = enum.auto()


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
        used: the options that some reader has a use for.
        features: for each input, the names of the columns that the first table gave it.
    """

    options: ReadOptions
    input_names: Sequence[str] = ()
    notices: list[str] = field(default_factory=list)
    used: set[str] = field(default_factory=set)
    features: dict[str, list[str]] = field(default_factory=dict)
    _topics: dict[str, int] = field(default_factory=dict)

    def notice(self, text: str, topic: str | None = None) -> None:
        """Add a notice once. A later one on the same topic replaces it."""
        index = self._topics.setdefault(topic or text, len(self.notices))
        self.notices[index : index + 1] = [text]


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
        return {key: join([part[key] for part in parts]) for key in parts[0]}


def count(chunk: Chunk) -> int:
    return len(next(iter(chunk.values()), ()))


def objects(items: Sequence[object]) -> Array:
    """A vector of the items themselves, which `np.array` would unpack."""
    return np.fromiter(items, object, len(items))


def is_ragged(values: Array) -> bool:
    return values.dtype == object and values.ndim == 1 and len(values) > 0 and isinstance(values[0], np.ndarray)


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


def listing(items: Sequence[object], most: int = 8) -> str:
    """The first items, for a message."""
    shown = ", ".join(map(shorten, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most} more"


def shorten(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


@contextlib.contextmanager
def reading(path: object, kind: str) -> Iterator[None]:
    """Turn whatever a parser raises on a damaged file into an InputError. Parsers document no closed set."""
    try:
        yield
    except (OnnxdropError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
        cause = str(error).strip().partition("\n")[0][:200].rstrip(".") or type(error).__name__
        raise InputError(f"cannot read {path} as {kind}: {cause}. Is it cut short, or in another format?") from error
