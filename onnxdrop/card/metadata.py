"""What a model's metadata states."""

import ast
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Final

from onnxdrop.card import detectors, evidence
from onnxdrop.card.facts import CLASS_SCORES, ModelCard
from onnxdrop.card.labels import as_names
from onnxdrop.model_io import Model

# The keys under which exporters and people keep the names of classes, besides Ultralytics' `names`.
_NAME_KEYS: Final = ("class_names", "classes", "labels", "id2label")
# The values of ONNX's own Image.NominalPixelRange, which it compares in any letter case.
_RANGES: Final[dict[str, dict[str, Any]]] = {
    "nominalrange_0_255": {"image_scale": 1.0},
    "normalized_0_1": {"image_scale": 1 / 255},
    "normalized_1_1": {"image_scale": 1 / 255, "image_mean": (0.5,), "image_std": (0.5,)},
    "nominalrange_16_235": {"image_scale": 219 / 255, "image_mean": (-16.0,)},
}


def card_of(model: Model) -> ModelCard:
    entries = {each.key.lower(): each.value for each in model.proto.metadata_props}
    values = {key: text if (value := _literal(text)) is None else value for key, text in entries.items()}
    if (detector := detectors.card_of_metadata(model, values)).task:
        return replace(detector, class_names=as_names(values.get("names")))
    if entries.get("author") == "Ultralytics":
        return _ultralytics(entries)
    listed = (as_names(_literal(entries[key])) for key in _NAME_KEYS if key in entries)
    names = next((each for each in listed if each and evidence.has_classes(model.source, len(each))), None)
    reading = dict(_RANGES.get(entries.get("image.nominalpixelrange", "").lower(), {}))
    if entries.get("image.bitmappixelformat", "").lower() == "bgr8":
        reading["bgr"] = True
    return ModelCard(
        class_names=names or as_names(_literal(entries.get("names"))),
        problem_type=CLASS_SCORES if names else None,
        reading=reading,
    )


def _ultralytics(entries: Mapping[str, str]) -> ModelCard:
    names, reading = as_names(_literal(entries.get("names"))), dict[str, Any](image_scale=1 / 255)
    if entries.get("task") != "classify":
        return ModelCard(class_names=names, reading=reading)
    size = _literal(entries.get("imgsz"))
    if isinstance(size, list) and len(size) == 2 and all(isinstance(side, int) for side in size):
        # It crops a square from the centre, and stretches an image to any other shape.
        reading |= {"image_resize": size[0]} if size[0] == size[1] else {"image_size": tuple(size)}
    return ModelCard(class_names=names, problem_type=CLASS_SCORES, reading=reading)


def _literal(text: str | None) -> object:
    """A list or a mapping as Python or JSON writes it."""
    try:
        return ast.literal_eval(text or "")
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
