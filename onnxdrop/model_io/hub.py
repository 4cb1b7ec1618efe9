"""Fetching a model from Hugging Face, with its neighbours, into that hub's own cache."""

import contextlib
import json
import os
from pathlib import Path, PurePosixPath
from typing import Any, Final

from onnxdrop.errors import ModelError
from onnxdrop.extras import require
from onnxdrop.model_io.choosing import ONNX_FOLDER, plain_file
from onnxdrop.model_io.neighbours import PATTERNS

# Between a repository's name and one of its files.
SEPARATOR: Final = ":"


def fetch(repository: str, file: str | None) -> Path:
    """The repository's plain ONNX file, or `file`. One that was fetched before needs no request."""
    hub = _client(repository)
    # The cache cannot tell a file that a repository lacks from one that was never fetched, so its listing is kept.
    assets = require("huggingface_hub.constants", "text", "fetching a model").HF_ASSETS_CACHE
    kept = Path(assets, "onnxdrop", f"{repository.replace('/', '--')}.json")
    with contextlib.suppress(OSError, ValueError, ModelError):
        cached = [
            hub.try_to_load_from_cache(repository, name)
            for name in _needed(json.loads(kept.read_bytes()), repository, file)
        ]
        if all(isinstance(path, str) for path in cached):
            return Path(cached[-1])
    try:
        files = hub.list_repo_files(repository)
    except Exception as error:
        return _from_cache(repository, file, error)
    paths = [download(repository, name) for name in _needed(files, repository, file)]
    with contextlib.suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(files), encoding="utf-8")
    return paths[-1]


def fetch_beside(repository: str, model: Path, name: str) -> None:
    """A file of the model's external data. One that lies outside its folder is left for the loader to refuse."""
    path, snapshot = Path(os.path.normpath(model.parent / name)), snapshot_of(model)
    if snapshot and path.is_relative_to(model.parent) and not os.path.exists(path):
        download(repository, path.relative_to(snapshot).as_posix(), snapshot.name)


def download(repository: str, name: str, revision: str | None = None) -> Path:
    hub = _client(repository)
    try:
        return Path(hub.hf_hub_download(repository, name, revision=revision))
    except Exception as error:
        raise ModelError(
            f"cannot fetch {name} of {repository} from Hugging Face: {_cause(error)} Try again with a connection, or "
            "give a folder that holds the files."
        ) from error


def snapshot_of(path: Path) -> Path | None:
    """The folder of one revision in a Hugging Face cache, if `path` lies in one."""
    folders = Path(os.path.abspath(path)).parents
    return next(
        (f for f in folders if f.parent.name == "snapshots" and f.parent.parent.name.startswith("models--")), None
    )


def _needed(files: list[str], repository: str, file: str | None) -> list[str]:
    """The model's neighbours, and last the model."""
    if file is None:
        file = plain_file(files, repository, SEPARATOR)
    elif file not in files:
        held = ", ".join(name for name in files if name.endswith(".onnx")) or "none"
        raise ModelError(f"{repository} holds no {file}. Its ONNX files are: {held}.")
    folder = PurePosixPath(file).parent
    folders = (folder, folder.parent) if folder.name == ONNX_FOLDER else (folder,)
    patterns = [f"/{each / pattern}" for each in folders for pattern in PATTERNS]
    return [*(name for name in files if any(map(PurePosixPath("/", name).match, patterns))), file]


def _from_cache(repository: str, file: str | None, error: Exception) -> Path:
    """Where the hub gives no listing, what any program has fetched must do."""
    hub = _client(repository)
    with contextlib.suppress(OSError):
        folder = Path(hub.snapshot_download(repository, allow_patterns=[], local_files_only=True))
        files = [path.relative_to(folder).as_posix() for path in folder.rglob("*.onnx")]
        if file in files or (files and file is None):
            return folder / (file or plain_file(files, repository, SEPARATOR))
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403, 404):
        raise ModelError(
            f"{repository} is no file or folder here, and Hugging Face has no such model that you may read. Check the "
            "name or the path. For a private model, run `hf auth login`."
        ) from error
    raise ModelError(
        f"{repository} is no file or folder here, nor a model in the Hugging Face cache, and the hub cannot be reached "
        "or is set to offline. Check the path, or run once with a connection."
    ) from error


def _client(repository: str) -> Any:
    return require(
        "huggingface_hub", "text", f"{repository} is no file or folder here, and fetching it from Hugging Face"
    )


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") + "."
