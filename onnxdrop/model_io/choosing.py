"""Which of a folder's or a repository's ONNX files is the model."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Final

from onnxdrop.errors import ModelError

# The subfolder in which a Hugging Face repository keeps its exports.
ONNX_FOLDER: Final = "onnx"
# What quantisers, optimisers and onnxdrop's own manual put after a model's name.
_VARIANT: Final = re.compile(
    r"[._-](quant(ized)?|q?u?int[48]|q[48](f16)?|bnb4|b?fp?16|half|o[1-4]|opt(imized)?|sim(plified)?|stripped|mc)"
    r"([._-].*)?$"
)
_LISTED: Final = 12


def base_name(file: str) -> str:
    """A file's name without its suffix, and without what marks it as a variant of another."""
    return _VARIANT.sub("", PurePosixPath(file).stem.lower())


def plain_file(files: Iterable[str], place: str, separator: str) -> str:
    """The one that is no variant of another. `place`, `separator` and a file's name are how a user picks one."""
    found = sorted((name for name in files if name.lower().endswith(".onnx")), key=lambda name: (name.count("/"), name))
    if not found:
        raise ModelError(
            f"{place} holds no ONNX file. Export the model first, as with `optimum-cli export onnx --model {place} "
            "FOLDER` or torch.onnx.export, and give the folder that holds the export and the config.json."
        )
    if len(found) == 1:
        return found[0]
    for name in ("model.onnx", f"{ONNX_FOLDER}/model.onnx"):
        if name in found:
            return name
    plain = [name for name in found if PurePosixPath(name).stem.lower() == base_name(name)]
    if len(plain) == 1 and len(set(map(base_name, found))) == 1:
        return plain[0]
    listed = ", ".join(found[:_LISTED]) + (f" and {len(found) - _LISTED} more" if len(found) > _LISTED else "")
    raise ModelError(
        f"{place} holds several ONNX files, and none is the plain one: {listed}. "
        f"Give one of them, as in {place}{separator}{(plain or found)[0]}."
    )
