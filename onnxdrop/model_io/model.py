"""A loaded model: a proto that is cheap to copy, and the way to its weights."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Final, Self

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, TensorProto, numpy_helper

from onnxdrop.errors import ModelError
from onnxdrop.model_io import external, wire
from onnxdrop.model_io.neighbours import Neighbours
from onnxdrop.model_io.store import HELD, Store

# Protobuf cannot read a longer message.
MAX_PROTO_BYTES: Final = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Model:
    """A model whose weights stay where they were until something needs them.

    Attributes:
        proto: in it, each large tensor is a placeholder, with its name, type and shape, that is marked as external.
            Treat it as read-only: edit `copy().proto`.
        path: the file that it was loaded from. Real external data is relative to that file's folder.
        source: `proto` as it was loaded, before any pass.
    """

    proto: ModelProto
    path: Path | None
    source: ModelProto
    store: Store
    neighbours: Neighbours = field(default_factory=Neighbours)

    def with_proto(self, proto: ModelProto) -> Self:
        """Another model on the same weights: `proto` may hold any of this one's tensors, anywhere, under any name."""
        return replace(self, proto=proto)

    def copy(self) -> Self:
        proto = ModelProto()
        proto.CopyFrom(self.proto)
        return self.with_proto(proto)

    def to_proto(self) -> ModelProto:
        """A new, ordinary proto. External data stays external."""
        proto = self.copy().proto
        if self.store:
            for tensor in filter(self.store.holds, external.external_tensors(proto)):
                tensor.raw_data = bytes(self.store.take(tensor))
        return proto

    def pieces(self) -> list[wire.Piece]:
        """`to_proto()`, serialised, without a copy of the weights. An unedited model gives its file's own bytes."""
        if self.path is not None and self.proto is self.source:
            return [self.store.file()]
        data = self.proto.SerializeToString()
        marker = HELD.encode()

        def restore(start: int, end: int) -> list[wire.Piece]:
            tensor = TensorProto.FromString(data[start:end])
            return wire.join_tensor(tensor, self.store.take(tensor)) if self.store.holds(tensor) else [data[start:end]]

        if not self.store:
            return [data]
        return wire.rewrite(memoryview(data), lambda start, end: data.find(marker, start, end) >= 0, restore)

    def for_runtime(self, aside: dict[str, NDArray[Any]] | None = None) -> tuple[bytes, Path | None]:
        """The serialised model, and the folder in which a runtime finds its external data, if it has any.

        The initializers of a large file are not copied: they become external data that lies in that file.
        Nor are those that a pass made, if there is an `aside` to put their arrays in. The runtime must be given those.
        """
        model = self.copy()
        folder = None
        outside = self.external_tensors(model.proto)
        if outside:
            # A runtime refuses links that leave the folder, so each file is named by where it really is.
            spans = [self.locate(tensor) for tensor in outside]
            folder = min((span.path.parent for span in spans), key=lambda path: len(path.parts))
            while not all(span.path.is_relative_to(folder) for span in spans):
                folder = folder.parent
            for tensor, span in zip(outside, spans, strict=True):
                external.point(tensor, location=span.path.relative_to(folder), offset=span.offset, length=span.length)
        elif file := self.store.mapped_path():
            folder = file.parent
            for tensor in model.proto.graph.initializer:
                self.store.point_into_file(tensor, file.name)
        for tensor in model.proto.graph.initializer:
            if aside is not None and (values := self.store.array_of(tensor)) is not None:
                aside[tensor.name] = values
                external.point(tensor, location="aside")
        pieces = model.pieces()
        if sum(map(len, pieces)) > MAX_PROTO_BYTES:
            raise ModelError("a model over 2 GB cannot run from memory. Save it with external data, and give its path.")
        return b"".join(pieces), folder

    def array(self, tensor: TensorProto) -> NDArray[Any]:
        """The values of one of the model's tensors, wherever they are."""
        raw = None
        if tensor.data_location == TensorProto.EXTERNAL:
            stored, tensor = tensor, TensorProto()
            tensor.CopyFrom(stored)
            held = self.store.holds(stored)
            raw = bytes(self.store.take(tensor)) if held else b"".join(self.locate(stored).chunks())
            tensor.data_location = TensorProto.DEFAULT
        try:
            # The way through a message copies large weights twice more.
            if raw is not None and tensor.data_type == TensorProto.FLOAT:
                return np.frombuffer(raw, "<f4").reshape(tensor.dims[:])
            if raw is not None:
                tensor.raw_data = raw
            return numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError) as error:
            raise ModelError(f"the tensor {tensor.name!r} is damaged ({error}). Export the model again.") from error

    def sha256(self) -> str:
        """The hash of the model as it was loaded, then of its external weights. For one file, that is the file's."""
        digest = hashlib.sha256()
        for piece in self.with_proto(self.source).pieces():
            digest.update(piece)
        for span in dict.fromkeys(map(self.locate, self.external_tensors(self.source))):
            for chunk in span.chunks():
                digest.update(chunk)
        return digest.hexdigest()

    def external_tensors(self, proto: ModelProto) -> list[TensorProto]:
        """The tensors of `proto` that lie in other files."""
        return [tensor for tensor in external.external_tensors(proto) if not self.store.holds(tensor)]

    def locate(self, tensor: TensorProto) -> external.Span:
        if self.path is None:
            raise ModelError(
                f"the tensor {tensor.name!r} is kept in {external.location(tensor)!r}, and a ModelProto does not say "
                "in which folder. Give the model's path instead."
            )
        return external.locate(tensor, self.path)
