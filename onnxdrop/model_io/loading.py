"""Reading a model, and saying what is wrong with a file that is not one."""

import os
from pathlib import Path
from typing import Final

from google.protobuf.message import DecodeError
from onnx import ModelProto

from onnxdrop.atomic import note_read
from onnxdrop.errors import ModelError
from onnxdrop.model_io import external, hub, wire
from onnxdrop.model_io.locating import locate
from onnxdrop.model_io.model import Model
from onnxdrop.model_io.neighbours import Neighbours
from onnxdrop.model_io.store import HELD_FROM_BYTES, Store

Source = str | os.PathLike[str] | ModelProto | Model

# Protobuf parses 100 levels of messages. A subgraph takes three, and the shape of one of its values five more.
MOST_NESTED: Final = 31

# (offset, bytes, what such a file is)
_LOOKALIKES: Final = (
    (0, b"version https://git-lfs", "a Git LFS pointer. Fetch the model with `git lfs pull`"),
    (0, b"PK\x03\x04", "a zip archive, as PyTorch checkpoints and .npz files are. Export the model to ONNX first"),
    (0, b"\x93NUMPY", "a NumPy array. The model comes first, then its inputs"),
    (0, b"\x1f\x8b", "compressed with gzip. Unpack it first"),
    (0, b"\x89HDF", "an HDF5 file, as Keras writes. Export the model to ONNX first"),
    (4, b"ORTM", "in onnxruntime's own format. Give the .onnx file that it was made from"),
    (4, b"TFL3", "a TensorFlow Lite model. Convert it to ONNX first"),
    (8, b'{"', "a safetensors file, which holds weights but no graph. Export the model to ONNX first"),
    (0, b"<!", "a web page. Download the file itself, not the page that shows it"),
)


def load(source: Source) -> Model:
    """Load a file, a folder's model or Hugging Face's, or take a snapshot of a proto. External data is not read."""
    if isinstance(source, Model):
        return source
    if isinstance(source, ModelProto):
        return _from_proto(source)
    if not isinstance(source, str | os.PathLike):
        raise ModelError(f"a model must be a path or an onnx.ModelProto, but is of type {type(source).__name__}.")
    return _from_file(*locate(source))


def _from_proto(source: ModelProto) -> Model:
    if not source.HasField("graph"):
        raise ModelError("the ModelProto holds no graph. Load a model into it, or give a model's path.")
    store, full, proto = Store(), ModelProto(), ModelProto()
    full.CopyFrom(source)
    for tensor in full.graph.initializer:
        store.hold(tensor)
    # A proto frees the memory of a cleared field only when all of it goes.
    proto.CopyFrom(full)
    return Model(proto, None, proto, store)


def _from_file(path: Path, neighbours: Neighbours) -> Model:
    store = Store()
    try:
        data = store.open(path)
    except FileNotFoundError as error:
        raise ModelError(f"the model {path} does not exist. Check the path.") from error
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read the model {path}: {getattr(error, 'strerror', error)}.") from error
    try:
        pieces = wire.rewrite(data, lambda start, end: end - start >= HELD_FROM_BYTES, store.hold_from_file)
        proto = ModelProto.FromString(b"".join(pieces))
    except (wire.WireError, DecodeError, RecursionError) as error:
        raise _not_a_model(path, data, cut_short=isinstance(error, wire.TruncatedError)) from error
    # The graph and the opsets are written in that order, so a file can end cleanly before either.
    if not proto.HasField("graph") or not (proto.opset_import or proto.ir_version in (1, 2)):
        raise _not_a_model(path, data, cut_short=proto.ir_version > 0)
    model = Model(proto, path.absolute(), proto, store, neighbours)
    if neighbours.repository:
        for name in set(map(external.location, model.external_tensors(proto))):
            hub.fetch_beside(neighbours.repository, path, name)
    note_read(path, *(external.locate(tensor, path).path for tensor in model.external_tensors(proto)))
    return model


def _not_a_model(path: Path, data: memoryview, *, cut_short: bool) -> ModelError:
    if not data:
        return ModelError(f"{path} is empty. Export or download the model again.")
    for offset, magic, what in _LOOKALIKES:
        if data[offset : offset + len(magic)] == magic:
            return ModelError(f"{path} is not an ONNX model: it is {what}.")
    if (depth := wire.nesting(data)) > MOST_NESTED:
        return ModelError(
            f"{path} nests If, Loop or Scan {depth} deep, over the limit of {MOST_NESTED} that protobuf sets for "
            "onnx and onnxruntime too. Export it with fewer levels."
        )
    # A model starts with the tag of its IR version.
    if cut_short and data[0] == 8:
        return ModelError(f"{path} is truncated: it ends after {len(data)} bytes. Export or download the model again.")
    return ModelError(f"{path} is not an ONNX model, or is damaged. Give a binary .onnx file.")
