"""Tensors whose data lies in another file."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Final

from onnx import AttributeProto, GraphProto, ModelProto, SparseTensorProto, TensorProto, helper

from onnxdrop.errors import ModelError

_CHUNK: Final = 1 << 20


@dataclass(frozen=True)
class Span:
    """A run of bytes in a file."""

    path: Path
    offset: int
    length: int

    def chunks(self) -> Iterator[bytes]:
        try:
            with self.path.open("rb", buffering=0) as file:
                file.seek(self.offset)
                left = self.length
                while left:
                    chunk = file.read(min(left, _CHUNK))
                    if not chunk:
                        raise ModelError(f"{self.path} has shrunk since its model was loaded. Load the model again.")
                    left -= len(chunk)
                    yield chunk
        except OSError as error:
            raise ModelError(f"cannot read the weights in {self.path}: {error.strerror}.") from error


def location(tensor: TensorProto) -> str:
    return next((entry.value for entry in reversed(tensor.external_data) if entry.key == "location"), "")


def point(tensor: TensorProto, **entries: object) -> None:
    """Make `tensor` refer to other data."""
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def locate(tensor: TensorProto, model_path: Path) -> Span:
    """Where a tensor of the model at `model_path` has its data, which must all be there, in the model's folder."""
    name = location(tensor)
    what = f"{model_path} keeps the tensor {tensor.name!r} in {name!r}"
    if not isinstance(name, str) or not name or "\0" in name:
        raise ModelError(f"{what}, which is not a file name. The model is damaged: export it again.")
    path = Path(os.path.realpath(model_path.parent / name))
    # Download caches link both the model and its weights into one other folder.
    homes = (Path(os.path.realpath(model_path.parent)), Path(os.path.realpath(model_path)).parent)
    climbs = os.path.normpath(name).split(os.sep)[0] == os.pardir
    if climbs or PureWindowsPath(name).anchor or not any(path.is_relative_to(home) for home in homes):
        raise ModelError(
            f"{what}, which is outside the model's folder and is not read. "
            "Save the model with its weights in a file beside it."
        )
    if not os.path.isfile(path):
        raise ModelError(f"{what}, which is missing. Put that file in {model_path.parent}, beside the model.")
    size = path.stat().st_size
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        offset = int(entries.get("offset") or 0)
        # Several tensors may share a file and give only their offsets. onnxruntime reads a length of 0 as none.
        length = int(entries.get("length") or 0) or _bytes_needed(tensor, max(size - offset, 0))
    except ValueError:
        offset = length = -1
    if offset < 0 or length < 0:
        raise ModelError(f"{what}, at an offset or length that is not a count. The model is damaged: export it again.")
    if (end := offset + length) > size:
        raise ModelError(f"{what} up to byte {end}, but that file has {size} bytes. It is truncated: copy it again.")
    return Span(path, offset, length)


def _bytes_needed(tensor: TensorProto, if_unknown: int) -> int:
    if tensor.data_type not in helper.get_all_tensor_dtypes():
        return if_unknown
    # The names of packed types, such as INT4, hold their width.
    packed = re.search(r"(?:INT|FLOAT)([246])(?!\d)", TensorProto.DataType.Name(tensor.data_type))
    bits = int(packed[1]) if packed else 8 * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    return -(-math.prod(tensor.dims) * bits // 8)


def external_tensors(model: ModelProto) -> list[TensorProto]:
    return [tensor for tensor in tensors(model) if tensor.data_location == TensorProto.EXTERNAL]


def tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Every tensor of a model, wherever it is stored."""
    yield from _in_graph(model.graph)
    for info in model.training_info:
        yield from _in_graph(info.initialization)
        yield from _in_graph(info.algorithm)
    for function in model.functions:
        yield from _in_attributes(function.attribute_proto)
        yield from _in_attributes(attribute for node in function.node for attribute in node.attribute)


def _in_graph(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    yield from _in_sparse(graph.sparse_initializer)
    yield from _in_attributes(attribute for node in graph.node for attribute in node.attribute)


def _in_sparse(sparse: Iterable[SparseTensorProto]) -> Iterator[TensorProto]:
    for each in sparse:
        yield each.values
        yield each.indices


def _in_attributes(attributes: Iterable[AttributeProto]) -> Iterator[TensorProto]:
    for attribute in attributes:
        if attribute.type in (AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT):
            continue
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("g"):
            yield from _in_graph(attribute.g)
        if attribute.HasField("sparse_tensor"):
            yield from _in_sparse([attribute.sparse_tensor])
        yield from attribute.tensors
        yield from _in_sparse(attribute.sparse_tensors)
        for graph in attribute.graphs:
            yield from _in_graph(graph)
