"""The names of classes, as configs and metadata hold them."""

import unicodedata
from collections.abc import Mapping
from importlib import resources
from typing import Any, Final

_IMAGENET_CLASSES: Final = 1000


def plain_name(name: str) -> str:
    """One spelling for names that look the same."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def in_index_order(names: Mapping[Any, Any]) -> list[Any] | None:
    """The values of a mapping such as `id2label`, or None unless its keys count from 0, as numbers or as text."""
    by_index = {str(index): name for index, name in names.items()}
    indices = list(map(str, range(len(names))))
    return [by_index[index] for index in indices] if by_index.keys() == set(indices) else None


def as_names(stated: object) -> list[str] | None:
    """From a list, or a mapping by index. None unless it names every class."""
    listed = in_index_order(stated) if isinstance(stated, Mapping) else stated
    if not isinstance(listed, list | tuple) or not all(isinstance(name, str | int) for name in listed):
        return None
    names = [plain_name(str(name).encode(errors="replace").decode()) for name in listed]
    return names if names and all(names) else None


def timm_names(config: Mapping[str, Any]) -> list[str] | None:
    """A config of timm that names none of its 1,000 classes means those of ImageNet."""
    names = as_names(config.get("label_names") or config.get("labels") or config.get("id2label"))
    if names and isinstance(described := config.get("label_descriptions"), Mapping):
        return as_names([described.get(name, name) for name in names]) or names
    if names or config.get("num_classes") != _IMAGENET_CLASSES:
        return names
    return resources.files(__package__).joinpath("imagenet.txt").read_text(encoding="utf-8").splitlines()[1:]
