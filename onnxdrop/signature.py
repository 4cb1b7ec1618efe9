"""What a model expects as input: the meeting point of readers and samplers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
# The input that marks a text's tokens with 1, and its padding with 0.
MASK = "attention_mask"
Shape = tuple[int, ...]
Pattern = Sequence[int | str | None]


@dataclass(frozen=True)
class Feature:
    """What a model states of one column of a table.

    Attributes:
        categories: those that it knows. With `refuses_others`, it has no answer for any other value.
        missing: what it takes for a gap, if it has a way to treat one.
    """

    categories: tuple[str | float, ...] = ()
    refuses_others: bool = False
    missing: str | float | None = None


@dataclass(frozen=True)
class InputSpec:
    """One input of a model.

    Attributes:
        shape: a size, a symbol or None for each axis; None itself when the rank is unknown.
        row_axis: the axis that runs over rows, or None for an input that all rows share. It takes any number of
            rows, even where `shape` fixes its size.
        optional: the model holds a default value.
        features: one for each value of a row, if the model states anything of them.
    """

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...] | None
    row_axis: int | None
    optional: bool = False
    features: tuple[Feature, ...] = field(default=(), repr=False, compare=False)

    def describe(self) -> str:
        """Such as `float32 [batch, 3, 224, 224]`."""
        if self.shape is None:
            return f"{self.dtype} of any shape"
        return f"{self.dtype} [{', '.join('?' if size is None else str(size) for size in self.shape)}]"


def matches(shape: Shape, pattern: Pattern) -> bool:
    return len(shape) == len(pattern) and all(
        size == wanted for size, wanted in zip(shape, pattern, strict=True) if isinstance(wanted, int)
    )


def holds_pixels(dtype: np.dtype[Any], row: Shape, spec: InputSpec) -> bool:
    """Whether rows of this type and shape are unscaled images, for an input of floats."""
    if len(row) != 3 or dtype.kind not in "iu" or not is_float(spec.dtype):
        return False
    return dtype == np.uint8 or 3 in (row[0], row[2]) or (1 in (row[0], row[2]) and min(row[1], max(row[::2])) > 1)


def takes_text(spec: InputSpec) -> bool:
    return spec.dtype.kind in "OUST"


def is_float(dtype: np.dtype[Any]) -> bool:
    """NumPy's own floats, and bfloat16 and the 8-bit ones, whose kind does not say so."""
    return "float" in dtype.name


def convertible(dtype: np.dtype[Any], spec: InputSpec) -> bool:
    if takes_text(spec):
        return dtype.kind in "OUST"
    return dtype == spec.dtype or dtype.kind in "biu" or is_float(dtype)


def cast(values: Array, spec: InputSpec) -> tuple[Array, Shape | None]:
    """`values` in the input's dtype, and the index of the first one that did not survive."""
    if takes_text(spec):
        return (np.char.decode(values) if values.dtype.kind == "S" else values).astype(object), None
    if values.dtype == spec.dtype:
        return values, None
    with np.errstate(all="ignore"):
        converted = values.astype(spec.dtype)
        if is_float(spec.dtype):
            lost = ~np.isfinite(converted) & np.isfinite(values)
        else:
            lost = (converted.astype(values.dtype) != values) | ((converted < 0) != (values < 0))
    return converted, tuple(map(int, np.argwhere(lost)[0])) if lost.any() else None


def made_up(spec: InputSpec, shape: Sequence[int], generator: np.random.Generator) -> Array:
    """Normal floats, and 0 or 1 elsewhere, which is valid as any index. Masks are all ones."""
    if "mask" in spec.name.lower():
        values: Array = np.ones(shape)
    else:
        values = generator.standard_normal(shape) if is_float(spec.dtype) else generator.integers(0, 2, shape)
    values = np.asarray(values, str if takes_text(spec) else None).astype(spec.dtype)
    return with_known_categories(values, spec.features, generator)


def with_known_categories(values: Array, features: Sequence[Feature], generator: np.random.Generator) -> Array:
    """Made-up rows, whose cells are categories in each column that has some."""
    if not features or values.size % len(features):
        return values
    table = values.reshape(-1, len(features)).copy()
    for at, feature in enumerate(features):
        if feature.categories:
            table[:, at] = generator.choice(np.array(feature.categories, values.dtype), len(table))
    return table.reshape(values.shape)


def take_rows(feeds: Mapping[str, Array], specs: Sequence[InputSpec], rows: Array) -> dict[str, Array]:
    axes = {spec.name: spec.row_axis for spec in specs}
    return {name: value if axes[name] is None else value.take(rows, axes[name]) for name, value in feeds.items()}


def token_mask_of(feeds: Mapping[str, Array], specs: Sequence[InputSpec]) -> Array | None:
    """bool [rows, tokens], false for padding, if an input says which tokens are that."""
    spec = next((each for each in specs if each.name == MASK and MASK in feeds), None)
    if spec is None or feeds[MASK].ndim != 1 + (spec.row_axis is not None):
        return None
    real: Array = np.asarray(feeds[MASK]) != 0
    return real[None] if spec.row_axis is None else np.moveaxis(real, spec.row_axis, 0)


def row_axes(specs: Sequence[InputSpec]) -> dict[str, int]:
    return {spec.name: spec.row_axis for spec in specs if spec.row_axis is not None}


def fixed_batch(specs: Sequence[InputSpec]) -> int | None:
    """The number of rows that the model takes at a time, if it fixes one."""
    sizes = [spec.shape[spec.row_axis] for spec in specs if spec.shape and spec.row_axis is not None]
    return next((size for size in sizes if isinstance(size, int)), None) or None
