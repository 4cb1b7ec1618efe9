"""Which of a graph's tensors have their channels last, and the nodes that move them from one layout to the other.

A tensor with its channels last has a new name, and the old name always means the model's own layout.
"""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from onnxdrop import schema
from onnxdrop.graph import flow
from onnxdrop.graph.facts import UNKNOWN, Fact
from onnxdrop.passes.precision.conv.layer import Layer, Map
from onnxdrop.passes.precision.rewrite import Rewrite, Weights


def to_last(rank: int) -> list[int]:
    """The model's axes, in the order in which a map holds them."""
    return [0, *range(2, rank), 1]


def to_first(rank: int) -> list[int]:
    """Where a map holds each of the model's axes."""
    return [0, rank - 1, *range(1, rank - 1)]


class Maps:
    """A layer is written only once its result is read, so that until then it can take in further nodes."""

    def __init__(self, rewrite: Rewrite, tape: flow.Tape, weights: Weights, uses: Counter[str]) -> None:
        self._rewrite, self._tape, self._weights, self._uses = rewrite, tape, weights, uses
        self._facts: Mapping[str, Fact] = rewrite.facts
        self._made: dict[str, Map] = {}
        self._moved: dict[str, Map] = {}
        self._unwritten: dict[str, Layer] = {}
        self._restored: set[str] = set()
        self._unjoined: dict[str, list[str]] = {}
        self._ones: dict[object, str] = {}

    def get(self, name: str) -> Map | None:
        """The tensor, if it is made with its channels last. It may not be written yet."""
        return self._made.get(name)

    def fact(self, name: str) -> Fact:
        return self._facts.get(name, UNKNOWN)

    def described(self, name: str, rank: int) -> Map | None:
        """What `read` would give, if the tensor is known to have this rank."""
        if made := self._made.get(name):
            return made if made.rank == rank else None
        shape = self.fact(name).shape
        return Map(name, rank, shape[1], set(shape[2:]) == {1}) if shape is not None and len(shape) == rank else None

    def add(self, name: str, like: Map) -> Map:
        """A map in the place of this tensor. If `like` has no name, it gets one, and the caller writes its node."""
        if inferred := self.described(name, like.rank):
            like = like._replace(
                channels=like.channels or inferred.channels, is_pooled=like.is_pooled or inferred.is_pooled
            )
        self._made[name] = like._replace(name=like.name or self._tape.name("map"))
        return self._made[name]

    def join(self, name: str, like: Map, parts: list[Map]) -> None:
        """The tensor is these maps' channels side by side. A layer reads those where they are."""
        self._unjoined[name] = [part.name for part in parts]
        self.add(name, like)

    def read_parts(self, name: str, rank: int) -> tuple[Map, list[str]]:
        if name in self._unjoined:
            return self._made[name], self._unjoined[name]
        whole = self.read(name, rank)
        return whole, [whole.name]

    def ones(self, like: Map) -> str:
        """[samples, channels, 1, ...]: one pixel of the map, in the model's own layout."""
        if (key := (like.measured, like.channels, like.rank)) not in self._ones:
            tape, pixel = self._tape, [1] * (like.rank - 2)
            ones = self._rewrite.store("ones", np.ones((1, like.channels or 0, *pixel), np.float32))
            for name in sorted(like.measured):
                ones = tape.op(
                    "Expand", ones, tape.op("Concat", tape.size(name, 0), tape.constant([1, *pixel]), axis=0)
                )
            self._ones[key] = ones
        return self._ones[key]

    def step_name(self) -> str:
        """For a result between two steps of one node."""
        self._uses[name := self._tape.name("step")] = 1
        return name

    def hold(self, name: str, layer: Layer) -> None:
        self._made[name], self._unwritten[name] = layer.result, layer

    def open_layer(self, name: str, reads: int = 1) -> Layer | None:
        """The layer that makes a tensor, if it is not written yet and has no readers but these."""
        return self._unwritten.get(name) if self._uses[name] == reads else None

    def extend(self, name: str, result: str) -> None:
        """The layer of `name` has taken in nodes, and now makes `result`."""
        del self._made[name]
        self.hold(result, self._unwritten.pop(name))

    def read(self, name: str, rank: int) -> Map:
        """The tensor with its channels last. It has this rank, or is a constant that is broadcast to it."""
        if layer := self._unwritten.pop(name, None):
            self._write(layer)
            self._made[name] = layer.result
        if parts := self._unjoined.pop(name, None):
            self._tape.op("Concat", *parts, output=self._made[name].name, axis=rank - 1)
        if made := self._made.get(name):
            return made
        if weight := self._weights.get(name):
            values = self._rewrite.values(weight)
            values = values.reshape((1,) * (rank - values.ndim) + values.shape).transpose(to_last(rank))
            return Map(self._rewrite.store("constant", values), rank, values.shape[-1], set(values.shape[1:-1]) == {1})
        if name not in self._moved:
            moved = self._tape.op(schema.CHANNELS_LAST, name, domain=schema.MC_DOMAIN)
            self._moved[name] = (self.described(name, rank) or Map(name, rank, None))._replace(name=moved)
        return self._moved[name]

    def restore(self, name: str) -> None:
        """Make sure that the tensor exists in the model's own layout."""
        if (made := self._made.get(name)) and name not in self._restored:
            self._tape.op(schema.CHANNELS_FIRST, self.read(name, made.rank).name, output=name, domain=schema.MC_DOMAIN)
            self._restored.add(name)

    def _write(self, layer: Layer) -> None:
        store, one_pixel = self._rewrite.store, (1,) * (layer.result.rank - 1) + layer.table.shape[1:]
        addend = layer.addend or store("zeros", np.zeros(one_pixel, np.float32))
        factors = layer.factors or store("ones", np.ones(one_pixel, np.float32))
        inputs = store("table", layer.table), addend, factors, *layer.weights, *layer.sources
        self._tape.op(layer.op_type, *inputs, output=layer.result.name, domain=schema.MC_DOMAIN, **layer.attributes)
