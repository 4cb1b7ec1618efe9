"""The one place where MODEL, which is a file, a folder or a Hugging Face name, becomes an ONNX file."""

import os
import re
from pathlib import Path
from typing import Final

from onnxdrop.model_io import hub
from onnxdrop.model_io.choosing import ONNX_FOLDER, plain_file
from onnxdrop.model_io.neighbours import Neighbours

_NAME: Final = re.compile(rf"(?P<repository>(?P<owner>\w[\w.-]+)/\w[\w.-]*)(?:{hub.SEPARATOR}(?P<file>.+))?", re.ASCII)
# How a model's file may end, even when mistyped. Hub names end as resnet18.a1_in1k or Qwen2.5 do.
_FILE_ENDING: Final = re.compile(
    r"\.([onx]{2,5}|ort|pb|pth?|bin|safetensors|json|txt|csv|np[yz]|zip|gz)$", re.IGNORECASE
)


def locate(source: str | os.PathLike[str]) -> tuple[Path, Neighbours]:
    """Only a text can be a Hugging Face name, and only if it is no path, whether whole or mistyped."""
    path = Path(source)
    if os.path.isdir(path):
        files = [
            each.relative_to(path).as_posix() for place in (path, path / ONNX_FOLDER) for each in place.glob("[!.]*")
        ]
        path /= plain_file(files, str(path), "/")
    elif isinstance(source, str) and (name := _NAME.fullmatch(source)) and _is_remote(name):
        path = hub.fetch(name["repository"], name["file"])
        return path, Neighbours(path, name["repository"])
    return path, Neighbours(path)


def default_output(model: Path, suffix: str) -> Path:
    """Beside the model, with `suffix` in place of .onnx. For one in Hugging Face's cache, in the current folder."""
    stem = model.name.removesuffix(".onnx")
    if not (snapshot := hub.snapshot_of(model)):
        return model.with_name(stem + suffix)
    repository = snapshot.parent.parent.name.rpartition("--")[2]
    return Path(repository + ("" if stem == "model" else f".{stem}") + suffix)


def _is_remote(name: re.Match[str]) -> bool:
    return not os.path.lexists(name["owner"]) and not _FILE_ENDING.search(name["repository"])
