"""An image's preprocessing as ONNX nodes, so that an export takes a photo's own pixels."""

from collections.abc import Sequence
from typing import Any, Final

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper

from onnxdrop.data.feed import Context
from onnxdrop.data.image_input import PIXEL_MASK, ImageInput, image_input, mask_shape
from onnxdrop.data.resampling import Axis, write_interpolation, write_resize
from onnxdrop.errors import InputError
from onnxdrop.graph.flow import Tape
from onnxdrop.graph.numbers import Number
from onnxdrop.origins import implied_sizes
from onnxdrop.schema import FRAME
from onnxdrop.signature import InputSpec, matches

PHOTO: Final = "image"
# Pillow's weights of red, green and blue in a grey, out of 2^16.
_GREY: Final = (19595, 38470, 7471)
_FAR: Final = 1e30


def write_photo_input(
    context: Context, tape: Tape, specs: Sequence[InputSpec]
) -> tuple[ValueInfoProto, dict[str, str]]:
    """The new input, and the tensors that stand for those of the model's inputs which follow from it."""
    if context.options.tile:
        raise InputError(
            "the calibration was made with --tile, and an export runs no tiles. Leave out --with-preprocessing, and "
            "send it tiles."
        )
    taken = image_input(specs, specs, context)
    spec, recipe = taken.spec, taken.recipe
    _check_size(taken)
    height, width = (Number.of(tape, tape.size(PHOTO, axis)) for axis in (1, 2))
    (rows, columns), (left, top, right, bottom) = recipe.window(height, width)
    axes = Axis(height, rows, top, bottom), Axis(width, columns, left, right)

    planes = tape.op("Transpose", PHOTO, perm=[0, 3, 1, 2])
    if taken.channels == 1:
        planes = _write_grey(tape, planes)
    if recipe.pad:
        planes = write_interpolation(tape, planes, *axes, recipe.fill)
    elif recipe.size or recipe.shortest or recipe.crop:
        planes = write_resize(tape, planes, *axes, recipe.resample)
    made = {each.name: _write_described(tape, each, planes) for each in taken.described}
    made[spec.name] = _write_values(tape, taken, planes)
    made[FRAME] = _write_frame(tape, *axes, is_padded=bool(recipe.pad))
    count = 1 if spec.row_axis is None else spec.shape[spec.row_axis] if spec.shape else None
    return helper.make_tensor_value_info(PHOTO, TensorProto.UINT8, [count or "n", "height", "width", 3]), made


def _check_size(taken: ImageInput) -> None:
    """For a wide and a tall photo, so that the first request does not find it out."""
    for photo in ((480, 641), (641, 480)):
        _, (left, top, right, bottom) = taken.recipe.window(*photo)
        sizes = {"c": taken.channels, "h": bottom - top, "w": right - left}
        if not matches(shape := tuple(sizes[axis] for axis in taken.layout), taken.pattern):
            raise InputError(
                f"input {taken.spec.name!r} expects {taken.spec.describe()}, but preprocessing makes a photo "
                f"{list(shape)}. Check --preprocessor, or give --image-size."
            )


def _write_frame(tape: Tape, rows: Axis, columns: Axis, *, is_padded: bool) -> str:
    """What a Frame knows, for a task that tells places in the photo."""
    by_axis = []
    for axis in (columns, rows):
        length, resized, start, _ = (Number.of(tape, each) for each in axis)
        limits = (0, length) if is_padded else (-_FAR, _FAR)
        lines = (Number.of(tape, each).name for each in (length / resized, start * length / resized, *limits))
        by_axis.append(tape.reshape(tape.op("Concat", *lines, axis=0), 4, 1))
    return tape.op("Concat", *by_axis, *by_axis, axis=1)


def _write_grey(tape: Tape, planes: str) -> str:
    """Every sum is below 2^24, and so is exact in float32."""
    weights = tape.constant(np.reshape(_GREY, (3, 1, 1)) / 2**16, np.float32)
    weighted = tape.op("Mul", tape.op("Cast", planes, to=TensorProto.FLOAT), weights)
    sums = tape.op("Add", tape.reduce("ReduceSum", weighted, 1, keep=True), tape.constant(0.5, np.float32))
    return tape.op("Cast", sums, to=TensorProto.UINT8)


def _write_values(tape: Tape, taken: ImageInput, planes: str) -> str:
    """From uint8 [n, channels, height, width] to what the model takes."""
    if taken.recipe.bgr:
        planes = tape.op("Gather", planes, tape.constant(np.arange(taken.channels)[::-1]), axis=1)
    if taken.is_scaled:
        planes = taken.recipe.scaled(Number.of(tape, planes)).cast(TensorProto.FLOAT)
    if taken.layout == "hw":
        planes = tape.op("Gather", planes, tape.constant(0), axis=1)
    elif taken.layout == "hwc":
        planes = tape.moveaxis(planes, 4, 1, 3)
    return _write_as(tape, planes, 1 + len(taken.layout), taken.spec)


def _write_described(tape: Tape, spec: InputSpec, planes: str) -> str:
    count = tape.size(planes, 0)
    given: Any = tape.size(planes, 2), tape.size(planes, 3)

    def joined(*sizes: str | int) -> str:
        return tape.op("Concat", *(each if isinstance(each, str) else tape.constant([each]) for each in sizes), axis=0)

    if spec.name == PIXEL_MASK:
        return _write_as(tape, tape.op("Expand", tape.constant(1), joined(count, *mask_shape(spec, given))), 3, spec)
    return _write_as(tape, tape.op("Expand", joined(*implied_sizes(given)[spec.name]), joined(count, 2)), 2, spec)


def _write_as(tape: Tape, tensor: str, rank: int, spec: InputSpec) -> str:
    """A tensor with its rows first, in an input's type and with that input's axis of rows."""
    if spec.row_axis is None:
        tensor = tape.op("Gather", tensor, tape.constant(0))
    else:
        tensor = tape.moveaxis(tensor, rank, 0, spec.row_axis)
    return tape.op("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(spec.dtype))
