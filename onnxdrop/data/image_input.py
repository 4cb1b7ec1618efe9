"""How a model takes an image: which input, with which axes, after which steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final

import numpy as np

from onnxdrop.cells import listing
from onnxdrop.data import fit
from onnxdrop.data.feed import Context
from onnxdrop.data.preprocess import Preprocessing, make_recipe
from onnxdrop.data.remembering import check_steps
from onnxdrop.errors import InputError
from onnxdrop.options.reading import IMAGE, ReadOptions
from onnxdrop.origins import image_inputs, implied_sizes
from onnxdrop.signature import Array, InputSpec, is_float

PIXEL_MASK: Final = "pixel_mask"
# The inputs that only describe the image.
DESCRIBING: Final = (PIXEL_MASK, *implied_sizes((0, 0)))


@dataclass(frozen=True)
class ImageInput:
    """
    Attributes:
        pattern: the declared shape of one row, whose axes `layout` names: "chw", "hwc", or "hw" for grey.
        described: the other inputs that only describe the image.
    """

    spec: InputSpec
    pattern: list[int | str | None]
    layout: str
    channels: int
    recipe: Preprocessing
    described: list[InputSpec]

    @property
    def is_scaled(self) -> bool:
        return is_float(self.spec.dtype)


def image_input(specs: Sequence[InputSpec], unfed: Sequence[InputSpec], context: Context) -> ImageInput:
    """One of `specs`. Steps other than a calibration's are refused."""
    context.used |= IMAGE
    spec = _only_image_input(specs)
    pattern = list(fit.row_pattern(spec) or (3, None, None))
    layout = "hw" if len(pattern) == 2 else "hwc" if pattern[2] in (1, 3) and pattern[0] not in (1, 3) else "chw"
    sizes = dict(zip(layout, pattern, strict=True))
    channels = declared if isinstance(declared := sizes.get("c", 1), int) else 3
    if channels not in (1, 3):
        raise InputError(f"input {spec.name!r} expects {spec.describe()}, but an image has 1 or 3 channels. Use .npy.")
    height, width = sizes["h"], sizes["w"]
    scaled = is_float(spec.dtype)
    model_size = (height, width) if isinstance(height, int) and isinstance(width, int) else None
    recipe = make_recipe(model_size, scaled, context.options)
    recipe.check_channels(channels, f"input {spec.name!r}")

    def describe(options: ReadOptions) -> list[object]:
        steps = make_recipe(model_size, scaled, options)
        resizing = steps.size, steps.shortest, steps.longest, steps.resample, steps.crop, steps.bgr
        return [steps.scaling(), resizing, (steps.pad, steps.fill, steps.stride)]

    check_steps(context, IMAGE, describe)
    described = [each for each in unfed if each.name in DESCRIBING and each is not spec]
    return ImageInput(spec, pattern, layout, channels, recipe, described)


def description(spec: InputSpec, given: tuple[int, int]) -> Array:
    if spec.name == PIXEL_MASK:
        return np.ones((1, *mask_shape(spec, given)), spec.dtype)
    return np.array([implied_sizes(given)[spec.name]], spec.dtype)


def mask_shape(spec: InputSpec, given: tuple[Any, Any]) -> list[Any]:
    """That of one row of DETR's mask of the pixels that are no padding, for an image of this size. It has none."""
    sizes = zip(fit.row_pattern(spec) or given, given, strict=False)
    return [size if isinstance(size, int) else side for size, side in sizes]


def _only_image_input(specs: Sequence[InputSpec]) -> InputSpec:
    if len(found := image_inputs(specs)) == 1:
        return found[0]
    if found:
        raise InputError(f"images fit {listing([spec.name for spec in found])}. Give each as INPUT=PATH.")
    expected = listing([f"{spec.name}: {spec.describe()}" for spec in specs])
    raise InputError(f"images need an input such as [batch, 3, height, width], but the model has {expected}.")
