"""The steps from a decoded image to a model's input, read from a Hugging Face config or from options."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxdrop import limits
from onnxdrop.card.config import is_timm
from onnxdrop.cells import split
from onnxdrop.data.feed import Context, reading
from onnxdrop.data.hub import find_file, load_config
from onnxdrop.data.remembering import check_steps
from onnxdrop.data.timm import timm_steps
from onnxdrop.errors import InputError
from onnxdrop.options.reading import CENTRED, IMAGE, SCALING, STRETCHED, UNPADDED, ReadOptions
from onnxdrop.signature import Array

Size = tuple[int, int]  # height, width

_BILINEAR, _BICUBIC = 2, 3
_TAKEN_PIXELS = 1 << 18
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_CLIP = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
_CROPPING = {"resample": _BICUBIC, "do_center_crop": True, "crop_size": 224}
# What each processor assumes where its config is silent. "shortest" means that a bare size is the shorter side.
_FAMILIES: dict[str, dict[str, Any]] = {
    "vit": {"size": 224},
    "deit": {"size": 256, **_CROPPING},
    "convnext": {"size": 384, "shortest": True, "crop_pct": 224 / 256, "resample": _BICUBIC},
    "bit": {"size": 224, "shortest": True, **_CROPPING, **_CLIP},
    "clip": {"size": 224, "shortest": True, **_CROPPING, **_CLIP},
    "siglip": {"size": (224, 224), "shortest": True, "resample": _BICUBIC},
    "mobilenetv2": {"size": 256, "shortest": True, "do_center_crop": True, "crop_size": 224},
    "mobilevit": {
        **_CROPPING,
        "size": 224,
        "shortest": True,
        "crop_size": 256,
        "do_flip_channel_order": True,
        "do_normalize": False,
    },
    "levit": {"size": 224, "shortest": True, "enlarged": 256 / 224, **_CROPPING, **_IMAGENET},
    "segformer": {"size": 512, **_IMAGENET},
    "detr": {"size": {"shortest_edge": 800, "longest_edge": 1333}, "shortest": True, **_IMAGENET},
}
# Steps of other processors, which would change the pixels if they were ignored.
_UNSUPPORTED = ("keep_aspect_ratio", "rescale_offset", "do_color_quantize", "do_thumbnail", "size_divisor", "do_pad")


@dataclass(frozen=True)
class Preprocessing:
    """Resize, cut from the centre or pad, scale, normalise.

    Attributes:
        size: resize to exactly this.
        shortest: or resize the shorter side to this, while the longer stays within `longest`.
        rounds_margin: half a pixel before a crop goes to the even number, as in torchvision, and not down.
        pad: CENTRED or TOP_LEFT, where the image lies. It keeps its shape, as large as fits `size`, and the rest is the
            grey `fill`. It is then resized bilinearly with no antialiasing, as OpenCV does for a detector's training.
            STRETCHED fills `size`, and is resized in the same way.
        stride: with `pad`, each side is padded only until it lacks a multiple of this to `size`.
    """

    size: Size | None = None
    shortest: int | None = None
    longest: int | None = None
    resample: int = _BILINEAR
    crop: Size | None = None
    rounds_margin: bool = False
    scale: float = 1 / 255
    mean: Sequence[float] = (0.0,)
    std: Sequence[float] = (1.0,)
    bgr: bool = False
    pad: str | None = None
    fill: int = 114
    stride: int | None = None

    def resized(self, height: Any, width: Any) -> Size:
        """Here and in `window` the sides are ints, or Numbers of an export, which no `if` can look at."""
        if self.pad not in (None, STRETCHED) and self.size:
            ratio = np.minimum(self.size[0] / height, self.size[1] / width)
            # Ultralytics rounds, and YOLOX cuts off.
            whole: Any = round if self.pad == CENTRED else math.floor
            return whole(np.maximum(height * ratio, 1)), whole(np.maximum(width * ratio, 1))
        if self.size or not self.shortest:
            return self.size or (height, width)
        short, long = np.minimum(height, width), np.maximum(height, width)
        exact: Any = self.shortest
        if self.longest:
            exact = np.where(long / short * exact > self.longest, self.longest * short / long, exact)
        shorter, longer = round(np.maximum(exact, 1)), exact * long / short
        is_tall = height > width
        return math.floor(np.where(is_tall, longer, shorter)), math.floor(np.where(is_tall, shorter, longer))

    def window(self, height: Any, width: Any) -> tuple[Size, tuple[int, int, int, int]]:
        """The size after resizing, and the left, top, right and bottom of what the model sees of that.

        Padding lies outside the resized image.
        """
        height, width = self.resized(height, width)
        if self.pad and self.size:
            down, across = self.size[0] - height, self.size[1] - width
            if self.stride:
                down, across = down % self.stride, across % self.stride
            top, left = (down // 2, across // 2) if self.pad == CENTRED else (0, 0)
            return (height, width), (-left, -top, width + across - left, height + down - top)
        rows, columns = self.crop or (height, width)
        half: Any = round if self.rounds_margin else math.floor
        top, left = half((height - rows) / 2), half((width - columns) / 2)
        return (height, width), (left, top, left + columns, top + rows)

    def seen(self, height: int, width: int) -> tuple[float, float, float, float]:
        """The left, top, right and bottom of what the model sees, in the pixels of an image of this size."""
        (rows, columns), (left, top, right, bottom) = self.window(height, width)
        return left * width / columns, top * height / rows, right * width / columns, bottom * height / rows

    def pixels(self, image: Any) -> Array:
        """uint8 [height, width, channels], before scaling."""
        (height, width), box = self.window(image.height, image.width)
        if height * width > limits.IMAGE_PIXELS:
            raise ValueError(f"resizing makes it {width}x{height}, over the limit of {limits.IMAGE_PIXELS:,} pixels")
        if self.pad:
            image = _padded(image, (height, width), box, self.fill)
        elif image.size != (width, height) or box != (0, 0, width, height):
            is_tall = is_height_first((image.height, image.width), (height, width))
            halfway = image.resize((image.width, height) if is_tall else (width, image.height), self.resample)
            image = halfway.resize((width, height), self.resample).crop(box)
        return self.as_array(image)

    def as_array(self, image: Any) -> Array:
        """`pixels`, at the image's own size."""
        pixels = np.atleast_3d(np.asarray(image))
        return pixels[..., ::-1] if self.bgr else pixels

    def scaling(self) -> object:
        """Equal for two that give a pixel the same value."""
        mean, std = np.resize(self.mean, 3), np.resize(self.std, 3)
        return [f"{value:.4g}" for value in (*(self.scale / std), *(mean / std))]

    def check_channels(self, channels: int, where: str) -> None:
        if not {len(self.mean), len(self.std)} <= {1, channels}:
            raise InputError(
                f"{where} has {channels} channels, but the mean has {len(self.mean)} values and the std "
                f"{len(self.std)}. Give one value, or one for each channel."
            )

    def scaled(self, planes: Any) -> Any:
        """float64 [..., channels, height, width], as an array or as a Number of an export."""
        mean, std = (np.reshape(values, (-1, 1, 1)) for values in (self.mean, self.std))
        return (planes * self.scale - mean) / std

    def normalise(self, pixels: Array) -> Array:
        """float32 [channels, height, width]."""
        # A table for each channel rounds once, and is faster than the arithmetic.
        tables = np.broadcast_to(self.scaled(np.arange(256))[:, 0].astype(np.float32), (pixels.shape[2], 256))
        planes = np.empty((len(tables), *pixels.shape[:2]), np.float32)
        # `take` turns its indices into int64 first, so it gets a few rows at a time.
        for rows in split(range(len(pixels)), _TAKEN_PIXELS // pixels.shape[1] + 1):
            for channel, table in enumerate(tables):
                planes[channel, rows.start : rows.stop] = table.take(pixels[rows.start : rows.stop, :, channel])
        return planes


def is_height_first(size: tuple[Any, Any], resized: Size) -> Any:
    """The order of the two passes changes the rounding. This is Pillow 13's, and is kept on every version."""
    return size[0] - resized[0] > 2 * np.maximum(size[1] - resized[1], 0)


def _padded(image: Any, size: Size, box: tuple[int, int, int, int], fill: int) -> Any:
    """Pillow's `resize` averages over all the pixels that one covers, and its `transform` reads the nearest four."""
    from PIL import Image

    left, top, right, bottom = box
    if size != (image.height, image.width):
        image = image.transform(size[::-1], Image.Transform.EXTENT, (0, 0, *image.size), Image.Resampling.BILINEAR)
    canvas = Image.new(image.mode, (right - left, bottom - top), (fill,) * len(image.getbands()))
    canvas.paste(image, (-left, -top))
    return canvas


def make_recipe(model_size: Size | None, scaled: bool, options: ReadOptions) -> Preprocessing:
    """The config's steps, overridden by the options. `scaled` is false for a model that takes bytes."""
    recipe = _from_config(options.preprocessor, model_size) if options.preprocessor else Preprocessing(size=model_size)
    size = options.image_size or model_size or recipe.crop or recipe.size
    if options.image_resize:
        crop = size or (options.image_resize, options.image_resize)
        recipe = dataclasses.replace(recipe, size=None, shortest=options.image_resize, longest=None, crop=crop)
    elif options.image_pad not in (None, UNPADDED):
        if size is None:
            raise InputError("--image-pad needs the size to pad to, but the model takes any. Give --image-size.")
        fill = recipe.fill if options.image_fill is None else options.image_fill
        stride = None if model_size else options.image_stride
        recipe = dataclasses.replace(recipe, size=size, crop=None, pad=options.image_pad, fill=fill, stride=stride)
    elif options.image_size:
        recipe = dataclasses.replace(recipe, size=options.image_size, crop=None)
    if scaled and not _states_scaling(options):
        raise InputError(
            "nothing says how the model's pixels are scaled, and another scale gives wrong answers. Give "
            "--preprocessor, or --image-mean and --image-std. For pixels from 0 to 1 give --image-scale 1/255, and for "
            "0 to 255 --image-scale 1."
        )
    given = {name.removeprefix("image_"): getattr(options, name) for name in SCALING}
    given = {name: value for name, value in given.items() if value is not None}
    return dataclasses.replace(recipe, **given, bgr=recipe.bgr or options.bgr)


def pixel_scaler(where: str, shape: tuple[int, ...], context: Context) -> Callable[[Array], Array]:
    """What scales images of this shape that come as integers in an array, for an input of floats."""
    options = context.options
    if not _states_scaling(options):
        raise InputError(
            f"{where} holds images as integers, but the model takes floats, and nothing says how to scale them. Give "
            "--image-scale 1/255 or --image-scale 1, perhaps with --image-mean and --image-std; or save them as floats."
        )
    if not options.preprocessor and all(getattr(options, name) is None for name in SCALING):
        return np.asarray
    context.used |= {*SCALING, "preprocessor"}
    recipe, axis = make_recipe((1, 1), True, options), 3 if shape[2] <= 4 < shape[0] else 1
    check_steps(context, IMAGE, lambda each: [make_recipe((1, 1), True, each).scaling()])
    recipe.check_channels(shape[axis - 1], where)

    def scale(images: Array) -> Array:
        if images.dtype != np.uint8 and (images.min() < 0 or images.max() > 255):
            raise InputError(f"{where} holds pixels outside 0 to 255. Scale them yourself, and save them as floats.")
        return np.moveaxis(np.stack([recipe.normalise(each) for each in np.moveaxis(images, axis, -1)]), 1, axis)

    return scale


def _states_scaling(options: ReadOptions) -> bool:
    is_assumed = bool(options.remembered and options.remembered.assumes_scale)
    return is_assumed or bool(options.preprocessor) or any(getattr(options, name) is not None for name in SCALING)


def can_follow(place: str) -> bool:
    """Whether onnxdrop knows the steps in this config."""
    try:
        return bool(_from_config(place, None))
    except InputError:
        return False


def _config_file(place: str) -> Path:
    if Path(place).is_file():
        return Path(place)
    # From version 5, transformers saves a processor's steps as one member of another file.
    path = find_file(place, "processor_config.json", "image", needed=False)
    if path and "image_processor" in load_config(path):
        return path
    if path := find_file(place, "preprocessor_config.json", "image", needed=False):
        return path
    if (path := find_file(place, "config.json", "image")) and is_timm(load_config(path)):
        return path
    raise InputError(
        f"found no preprocessor_config.json in {place}. Check the name and the connection, "
        "or give --image-size, --image-mean and --image-std."
    )


def _from_config(place: str, model_size: Size | None) -> Preprocessing:
    path = _config_file(place)
    stored = load_config(path)
    with reading(path, "an image processor's config"):
        recipe = Preprocessing(**timm_steps(stored, model_size)) if is_timm(stored) else _of_transformers(stored, path)
        if not all(map(math.isfinite, (recipe.scale, *recipe.mean, *recipe.std))) or min(recipe.std) <= 0:
            raise ValueError("its scale, mean and std must be finite, and its std positive")
    return recipe


def _of_transformers(stored: dict[str, Any], path: Path) -> Preprocessing:
    stored = inner if isinstance(inner := stored.get("image_processor"), dict) else stored
    given = {key: value for key, value in stored.items() if value is not None}
    kind = str(given.get("image_processor_type") or given.get("feature_extractor_type") or "ViT")
    family = kind.removesuffix("Fast").removesuffix("Pil").removesuffix("ImageProcessor")
    family = family.removesuffix("FeatureExtractor").lower()
    if not given.keys() & {"size", "image_mean", "do_resize", "image_processor_type"}:
        raise InputError(f"{path} does not describe an image processor. Give the model's preprocessor_config.json.")
    # DETR pads only to the largest image of a batch, and here a batch holds images of one size.
    if steps := [key for key in _UNSUPPORTED if given.get(key) and (family, key) != ("detr", "do_pad")]:
        raise InputError(
            f"{path} asks for {steps[0]}, which is not supported. Preprocess the images into an .npy file."
        )
    if family not in _FAMILIES:
        raise InputError(
            f"{path} describes {kind}, whose steps onnxdrop does not know. If it only resizes, crops and normalises, "
            "give --image-size, --image-resize, --image-mean and --image-std in place of --preprocessor. Otherwise "
            "preprocess the images into an .npy file."
        )
    assumed = _FAMILIES[family]
    config = {"image_mean": 0.5, "image_std": 0.5, **assumed, **given}
    recipe = Preprocessing(
        **(_resizing(config) if config.get("do_resize", True) else {}),
        resample=int(config.get("resample", _BILINEAR)),
        scale=float(config.get("rescale_factor", 1 / 255)) if config.get("do_rescale", True) else 1.0,
        bgr=bool(config.get("do_flip_channel_order")),
    )
    if config.get("do_center_crop"):
        recipe = dataclasses.replace(recipe, crop=_size(config["crop_size"]))
    if config.get("do_normalize", True):
        mean, std = (tuple(map(float, np.ravel(config[key]))) for key in ("image_mean", "image_std"))
        recipe = dataclasses.replace(recipe, mean=mean, std=std)
    return recipe


def _resizing(config: dict[str, Any]) -> dict[str, Any]:
    size = config["size"]
    if isinstance(size, int) and config.get("shortest"):
        size = {"shortest_edge": size, "longest_edge": config.get("max_size")}
    if not isinstance(size, dict) or "shortest_edge" not in size:
        return {"size": _size(size)}
    side = _side(size["shortest_edge"] * config.get("enlarged", 1))
    if "crop_pct" not in config:
        return {"shortest": side, "longest": size.get("longest_edge") and _side(size["longest_edge"])}
    # ConvNeXt and ResNet crop below 384 pixels, and warp from there on.
    return (
        {"shortest": _side(side / config["crop_pct"]), "crop": (side, side)} if side < 384 else {"size": (side, side)}
    )


def _size(size: Any) -> Size:
    height, width = (size["height"], size["width"]) if isinstance(size, dict) else np.broadcast_to(size, 2)
    return _side(height), _side(width)


def _side(side: Any) -> int:
    if not 1 <= side <= limits.IMAGE_SIDE:
        raise ValueError(f"a side must be from 1 to {limits.IMAGE_SIDE} pixels, but is {side}")
    return int(side)
