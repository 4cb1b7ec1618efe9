"""The steps by which timm prepares an image for evaluation, from its config.json."""

import math
from typing import Any, Final

from onnxdrop import limits
from onnxdrop.errors import InputError

# As Pillow numbers them.
_FILTERS: Final = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3, "box": 4, "hamming": 5}
_DEFAULTS: Final[dict[str, Any]] = {
    "input_size": (3, 224, 224),
    "interpolation": "bicubic",
    "crop_pct": 0.875,
    "crop_mode": "center",
    "mean": (0.485, 0.456, 0.406),
    "std": (0.229, 0.224, 0.225),
}


def timm_steps(config: dict[str, Any], size: tuple[int, int] | None) -> dict[str, Any]:
    """The fields of `Preprocessing`, for images of `size` or else of the config's."""
    steps = _DEFAULTS | {key: value for key, value in config.get("pretrained_cfg", config).items() if value}
    height, width = size or steps["input_size"][1:]
    share = steps["crop_pct"]
    if [height, width] == list(steps.get("test_input_size", ())[1:]) != list(steps["input_size"][1:]):
        share = steps.get("test_crop_pct", share)
    resized = math.floor(height / share), math.floor(width / share)
    if not all(1 <= side <= limits.IMAGE_SIDE for side in (height, width, *resized)):
        raise ValueError(f"a side must be from 1 to {limits.IMAGE_SIDE} pixels")
    if steps["crop_mode"] == "squash":
        resizing: dict[str, Any] = {"size": resized}
    elif steps["crop_mode"] == "center" and height == width:
        resizing = {"shortest": resized[0]}
    else:
        raise InputError(
            f"timm's config asks for the crop_mode {steps['crop_mode']} at {height}x{width} pixels, which is not "
            "supported. Give --image-size, --image-mean and --image-std, or preprocess the images into an .npy file."
        )
    return resizing | {
        "resample": _FILTERS[steps["interpolation"]],
        "crop": (int(height), int(width)),
        "rounds_margin": True,
        "mean": tuple(map(float, steps["mean"])),
        "std": tuple(map(float, steps["std"])),
    }
