"""What a model's metadata states."""

import ast
from collections.abc import Mapping

from onnxdrop.card.facts import ModelCard
from onnxdrop.model_io import Model


def card_of(model: Model) -> ModelCard:
    entries = {each.key: each.value for each in model.proto.metadata_props}
    is_ultralytics = entries.get("author") == "Ultralytics"
    return ModelCard(class_names=_class_names(entries), reading={"image_scale": 1 / 255} if is_ultralytics else {})


def _class_names(entries: Mapping[str, str]) -> list[str] | None:
    """Ultralytics writes them as a Python dictionary."""
    try:
        names = ast.literal_eval(entries["names"])
        return [str(names[at]) for at in range(len(names))] or None
    except (ValueError, SyntaxError, LookupError, TypeError, RecursionError, MemoryError):
        return None
