"""Finding a model's companion files: given by path, in a folder, or on Hugging Face."""

import re
from pathlib import Path
from typing import Any

from onnxdrop.data.decoding import load_json, open_text
from onnxdrop.data.feed import Context
from onnxdrop.errors import InputError
from onnxdrop.extras import require
from onnxdrop.limits import JSON_BYTES
from onnxdrop.options.reading import ReadOptions

_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def is_repository(name: str) -> bool:
    return (
        bool(_REPOSITORY.fullmatch(name)) and not name.endswith((".json", ".txt", ".csv")) and not Path(name).exists()
    )


def find_file(place: str, filename: str, extra: str, needed: bool = True) -> Path | None:
    """`filename` in a folder, beside a file, or in a Hugging Face repository. None if it is not there.

    Offline, a file that is not in the cache is an error, unless it is not `needed`.
    """
    if not is_repository(place):
        path = Path(place)
        if not path.exists():
            raise InputError(
                f"{place} does not exist. Give a file, a folder, or a Hugging Face name such as org/model."
            )
        found = (path if path.is_dir() else path.parent) / filename
        return found if found.is_file() else None
    hub = require("huggingface_hub", extra, f"fetching {place} from Hugging Face")
    try:
        return Path(hub.hf_hub_download(place, filename))
    except hub.errors.LocalEntryNotFoundError as error:
        # A mirror's plain 404 is an answer too.
        if not needed or getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
            return None
        raise InputError(
            f"Hugging Face cannot be reached, or is set to offline, and the {filename} of {place} is not in its cache. "
            "Run once with a connection, or give a folder that holds the files."
        ) from error
    except hub.errors.EntryNotFoundError:
        return None
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{place} is not a file or folder here, and fetching it from Hugging Face failed: {cause} "
            f"Check the name, or give the path of a {filename}."
        ) from error


def load_config(path: Path) -> dict[str, Any]:
    config = load_json(open_text(path, Context(ReadOptions()), JSON_BYTES))
    if not isinstance(config, dict):
        raise InputError(f"{path} should hold a JSON object, but holds a {type(config).__name__}.")
    return config
