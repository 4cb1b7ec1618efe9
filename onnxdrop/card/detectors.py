"""What a detector's metadata states, and what the layers of a well-known one do."""

from collections.abc import Mapping
from typing import Any, Final

import numpy as np

from onnxdrop.card import evidence
from onnxdrop.card.facts import ModelCard
from onnxdrop.graph import flow
from onnxdrop.graph.detectors import YOLO, DetectorFacts
from onnxdrop.graph.facts import declared_shape
from onnxdrop.model_io import Model

_BOXES: Final = "boxes"
_DETECTING: Final = ("detect", "segment", "pose", "obb")
# The size that an export for any size was trained at, unless it says another.
_USUAL_SIZE: Final = (640, 640)
# From which each package suppresses a box.
_ULTRALYTICS_OVERLAP, _YOLOV5_OVERLAP = 0.7, 0.45
# A first layer for pixels of 0 to 255 has filters some hundred times smaller than one for pixels of about 1.
_SMALL_FILTER: Final = 0.2


def card_of_metadata(model: Model, entries: Mapping[str, Any]) -> ModelCard:
    """`entries` holds Python values where they spell one. Ultralytics states a task, and YOLOv5 only its stride."""
    outputs = [declared_shape(value) for value in model.proto.graph.output]
    is_yolov5 = entries.keys() == {"stride", "names"} and len(outputs[0] or ()) == 3
    is_stated = entries.get("task") in _DETECTING and not entries.keys().isdisjoint(("author", "names", "end2end"))
    if not (is_stated or is_yolov5):
        return ModelCard()
    is_detr = (
        entries.get("head") == "RTDETRDecoder" or "detr" in str(entries.get("description")).lower().split(" on ")[0]
    )
    reading: dict[str, Any] = {"image_scale": 1 / 255, "image_pad": "stretch" if is_detr else "centre"}
    if _takes_any_size(model):
        reading["image_size"] = _size(entries.get("imgsz"))
        if isinstance(stride := entries.get("stride"), int) and stride > 0 and not is_detr:
            reading["image_stride"] = stride
    facts = DetectorFacts(
        family="rt-detr" if is_detr else YOLO,
        is_list=entries.get("end2end") is True and not is_detr,
        is_rotated=entries.get("task") == "obb",
        has_poses=entries.get("task") == "pose",
        box_format="cxcywh" if is_detr else "xyxy" if entries.get("end2end") is True else None,
        overlap=1 if is_detr else _YOLOV5_OVERLAP if is_yolov5 else _ULTRALYTICS_OVERLAP,
    )
    return ModelCard(task=_BOXES, detector=facts, reading=reading)


def card_of_layers(model: Model) -> ModelCard:
    """YOLOX states nothing, but only its head joins a box, an objectness and classes on each feature map."""
    graph = model.proto.graph
    kinds = {name: node.op_type for node in graph.node for name in node.output}
    joins = [
        n for n in graph.node if n.op_type == "Concat" and [*map(kinds.get, n.input)] == ["Conv", *["Sigmoid"] * 2]
    ]
    if len(joins) < 2 or len(graph.output) != 1:
        return ModelCard()
    reading: dict[str, Any] = {"image_pad": "top-left"} | (
        {"image_size": _USUAL_SIZE} if _takes_any_size(model) else {}
    )
    # Its first versions, and some trackers, normalise their pixels.
    first = next(node for node in graph.node if flow.is_standard(node, "Conv"))
    weights = next((tensor for tensor in graph.initializer if tensor.name == first.input[1]), None)
    if weights is not None and "BatchNormalization" not in kinds.values():
        filters = model.array(weights).astype(np.float64).reshape(weights.dims[0], -1)
        if np.median(np.linalg.norm(filters, axis=1)) < _SMALL_FILTER:
            reading |= {"image_scale": 1.0, "bgr": True}
    return ModelCard(task=_BOXES, detector=DetectorFacts(family=YOLO), reading=reading)


def _takes_any_size(model: Model) -> bool:
    shapes = [declared_shape(value) for value in evidence.picture_inputs(model.proto)]
    return any(shape is None or not all(isinstance(size, int) for size in shape[-3:]) for shape in shapes[:1])


def _size(stated: object) -> tuple[int, ...]:
    sides: Any = stated if isinstance(stated, list | tuple) else [stated] * 2
    return tuple(sides) if len(sides) == 2 and all(isinstance(side, int) for side in sides) else _USUAL_SIZE
