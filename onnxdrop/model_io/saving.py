"""Writing a model so that it finds its weights, and so that a failure leaves every file as it was."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, Final

from onnx import TensorProto

from onnxdrop.atomic import replacing
from onnxdrop.errors import OutputError
from onnxdrop.model_io import external
from onnxdrop.model_io.model import MAX_PROTO_BYTES, Model
from onnxdrop.model_io.wire import Piece

# Tensors start on a page, so that a runtime can map them.
_ALIGNMENT: Final = 4096


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write `model`. Beside its source it shares the source's external data; elsewhere that goes to `PATH.data`."""
    path = Path(path)
    weights = {model.locate(tensor).path for tensor in model.external_tensors(model.source)} if model.path else set()
    _refuse_to_replace(path, weights)
    outside = model.external_tensors(model.proto)
    if model.path is None:
        # The folder that a bare proto refers to is unknown, so its weights must be at the destination already.
        for tensor in outside:
            weights.add(external.locate(tensor, path).path)
        _refuse_to_replace(path, weights)
    moves = bool(outside) and not _shares_weights(model, path)
    pieces = model.pieces()
    too_long = sum(map(len, pieces)) > MAX_PROTO_BYTES
    with replacing(path) as temporary, contextlib.ExitStack() as stack:
        if moves or too_long:
            data_path = path.with_name(f"{path.name}.data")
            _refuse_to_replace(data_path, weights | ({Path(os.path.realpath(model.path))} if model.path else set()))
            model = model.copy()
            with stack.enter_context(replacing(data_path)).open("wb") as file:
                _move_weights(model, file, data_path.name, outside=moves, held=too_long)
            pieces = model.pieces()
        with temporary.open("wb") as file:
            file.writelines(pieces)
            # Both files are on the disk before either takes its name.
            file.flush()
            os.fsync(file.fileno())


def _shares_weights(model: Model, path: Path) -> bool:
    if model.path is None:
        return True
    same_folder = os.path.realpath(path.parent) == os.path.realpath(model.path.parent)
    return same_folder or os.path.realpath(path) == os.path.realpath(model.path)


def _refuse_to_replace(path: Path, needed: set[Path]) -> None:
    if Path(os.path.realpath(path)) in needed:
        raise OutputError(f"cannot write {path}: it is a part of the source model. Choose another output name.")


def _move_weights(model: Model, file: BinaryIO, name: str, *, outside: bool, held: bool) -> None:
    def append(chunks: Iterable[Piece]) -> tuple[int, int]:
        file.write(bytes(-file.tell() % _ALIGNMENT))
        offset = file.tell()
        file.writelines(chunks)
        return offset, file.tell() - offset

    def point(tensor: TensorProto, offset: int, length: int) -> None:
        external.point(tensor, location=name, offset=offset, length=length)

    # Tied weights refer to one span, and stay tied.
    copied: dict[external.Span, tuple[int, int]] = {}
    for tensor in external.external_tensors(model.proto):
        if model.store.holds(tensor):
            if held:
                point(tensor, *append([model.store.take(tensor)]))
        elif outside:
            span = model.locate(tensor)
            if span not in copied:
                copied[span] = append(span.chunks())
            point(tensor, *copied[span])
