"""Writing a model so that it finds its weights, and so that a failure leaves every file as it was."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Final

from onnx import TensorProto

from onnxdrop.atomic import destination, replacing
from onnxdrop.errors import OutputError
from onnxdrop.model_io import external
from onnxdrop.model_io.model import MAX_PROTO_BYTES, Model
from onnxdrop.model_io.wire import Piece

# Tensors start on a page, so that a runtime can map them.
_ALIGNMENT: Final = 4096


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write `model`. It shares the source's external data if that lies in its folder, and else gets `PATH.data`."""
    path = Path(path)
    outside = model.external_tensors(model.proto)
    if model.path is None:
        # The folder that a bare proto refers to is unknown, so its weights must be at the destination already.
        source, weights = None, {external.locate(tensor, path).path for tensor in outside}
    else:
        source = Path(os.path.realpath(model.path))
        weights = {model.locate(tensor).path for tensor in model.external_tensors(model.source)}
    real = Path(os.path.realpath(path))
    if real in weights:
        raise OutputError(f"cannot write {path}: it is a part of the source model. Choose another output name.")
    pieces = model.pieces()
    too_long = sum(map(len, pieces)) > MAX_PROTO_BYTES
    # A download cache's link leads to a file that is named by its hash and shared. And external data could lie
    # beside a link or beside its target, but not both.
    follow_link = real != source and not outside and not too_long
    target = destination(path, follow_link=follow_link)
    moves = source not in (None, target) and not all(_is_found_from(target.parent, model, each) for each in outside)
    with replacing(path, follow_link=follow_link) as temporary, contextlib.ExitStack() as stack:
        if moves or too_long:
            data_path = next(
                each for each in _data_paths(path) if Path(os.path.realpath(each)) not in {source, *weights}
            )
            model = model.copy()
            with stack.enter_context(replacing(data_path, follow_link=False)).open("wb") as file:
                _move_weights(model, file, data_path.name, outside=moves, held=too_long)
            pieces = model.pieces()
        with temporary.open("wb") as file:
            file.writelines(pieces)
            # Both files are on the disk before either takes its name.
            file.flush()
            os.fsync(file.fileno())


def _is_found_from(folder: Path, model: Model, tensor: TensorProto) -> bool:
    """Whether a plain file in `folder` can keep this reference. A runtime follows no link out of the folder."""
    file = Path(os.path.realpath(folder / external.location(tensor)))
    return file == model.locate(tensor).path and file.is_relative_to(folder)


def _data_paths(path: Path) -> Iterator[Path]:
    yield path.with_name(f"{path.name}.data")
    for number in itertools.count(1):
        yield path.with_name(f"{path.name}.{number}.data")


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
