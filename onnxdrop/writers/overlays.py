"""Uncertainty maps, drawn over the image that the model saw."""

from pathlib import Path

import numpy as np

from onnxdrop.atomic import replacing
from onnxdrop.extras import require
from onnxdrop.signature import Array

# Purple, red, yellow: brighter at each step, so the order survives colour blindness and grey print.
_RAMP = np.array([(70, 0, 130), (230, 50, 40), (255, 240, 80)], np.float32)
_MOST_OPAQUE = 0.85


def write_overlay(path: Path, heat: Array, picture: Array | None) -> None:
    """`heat` is [height, width] from 0 to 1. `picture` is grey [height, width] in any range, and sets the size."""
    pil = require("PIL.Image", "image", "drawing overlays")
    heat = np.clip(np.nan_to_num(heat), 0, 1).astype(np.float32)
    if picture is None:
        grey = np.zeros_like(heat)
    else:
        picture = np.nan_to_num(picture.astype(np.float32), posinf=0, neginf=0)
        grey = (picture - picture.min()) * (200 / (np.ptp(picture) or 1))
        heat = np.asarray(pil.fromarray(heat).resize(picture.shape[::-1], pil.Resampling.BILINEAR))
    colour = np.stack([np.interp(heat, np.linspace(0, 1, len(_RAMP)), channel) for channel in _RAMP.T], -1)
    opacity = _MOST_OPAQUE * np.sqrt(heat)[..., None]
    pixels = np.rint(opacity * colour + (1 - opacity) * grey[..., None]).astype(np.uint8)
    with replacing(path) as temporary:
        pil.fromarray(pixels).save(temporary, "PNG")
