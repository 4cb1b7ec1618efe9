"""The nets, each with an input, a rate and, where there is one, its PyTorch module."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tests import gallery, real_models


class Net(NamedTuple):
    path: Path
    feeds: dict[str, np.ndarray]
    rate: float
    module: Callable[[], Any] | None = None


def _unet(width: int) -> Net:
    path, module = real_models.wide_unet(width, image := gallery.photo(128))
    return Net(path, {"image": image}, 0.1, module)


def _resnet() -> Net:
    def module() -> Any:
        from transformers import AutoModelForImageClassification

        return AutoModelForImageClassification.from_pretrained(real_models.RESNET)

    return Net(real_models.resnet50(), {"pixel_values": (gallery.photo(224) - 0.45) / 0.225}, 0.1, module)


def _clouds() -> Net:
    return Net(*gallery.cloud_unet(), 0.1)


def _text() -> Net:
    page = 2 * gallery.writing(320, 320, "Dropout 42\nonnx files") - 1
    return Net(gallery.fetch("ch_PP-OCRv4_det_infer.onnx"), {"x": page}, 0.005)


NETS: dict[str, Callable[[], Net]] = {
    "unet": lambda: _unet(32),
    "resnet": _resnet,
    "clouds": _clouds,
    "narrow-unet": lambda: _unet(16),
    "text": _text,
}
