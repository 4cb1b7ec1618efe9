"""The files that are published with a model, such as its config.json."""

import json
import os
from pathlib import Path
from typing import Any, Final

from onnxdrop.atomic import note_read
from onnxdrop.errors import ModelError
from onnxdrop.limits import JSON_BYTES
from onnxdrop.model_io.choosing import ONNX_FOLDER

# All that onnxdrop may read beside a model, and so all that it fetches with one.
PATTERNS: Final = (
    "config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*_Pooling/config.json",
)
# A broken file with none of these words is some other program's.
_MARKS: Final = ("model_type", "architecture", "id2label", "sentence_transformers", "pooling_mode", "max_seq")


class Neighbours:
    """Nothing says yet that they are this model's: `onnxdrop.card` decides that.

    What was read is kept, and goes with a pickled model to a machine that lacks the files.

    Attributes:
        folders: the model's own, and the one above if that is a repository's `onnx`. None for a model in memory.
        repository: its Hugging Face name, if it was given by that.
    """

    def __init__(self, model: Path | None = None, repository: str | None = None) -> None:
        self.folders: tuple[Path, ...] = ()
        self.repository = repository
        self._read: dict[str, Any] = {}
        if model is not None:
            folder = Path(os.path.abspath(model)).parent
            self.folders = (folder, folder.parent) if folder.name == ONNX_FOLDER else (folder,)

    def find(self, name: str) -> Path | None:
        return next((folder / name for folder in self.folders if os.path.isfile(folder / name)), None)

    def json(self, name: str) -> Any:
        """What the file holds, or None if there is none."""
        if name not in self._read:
            path = self.find(name)
            self._read[name] = path and _load(path)
        return self._read[name]

    def mapping(self, name: str) -> dict[str, Any]:
        """The JSON object in the file, or an empty one."""
        found = self.json(name)
        return found if isinstance(found, dict) else {}


def _load(path: Path) -> Any:
    note_read(path)
    try:
        with path.open("rb") as file:
            data = file.read(JSON_BYTES)
    except OSError as error:
        raise ModelError(f"cannot read {path}, which lies beside the model: {error.strerror}.") from error
    text = data.decode(json.detect_encoding(data), errors="replace")
    try:
        return json.loads(text.rstrip("\x1a"))
    except (ValueError, RecursionError) as error:
        if not any(mark in text for mark in _MARKS):
            return None
        raise ModelError(
            f"{path} describes the model beside it, but is not valid JSON: {error}. Correct it, or fetch it again."
        ) from None
