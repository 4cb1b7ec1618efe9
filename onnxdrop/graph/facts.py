"""What tracing knows about one tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Final

from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, TypeProto, ValueInfoProto, helper, numpy_helper

# Values are followed up to this many elements: enough for any arithmetic on shapes.
SMALL: Final = 64
_FLOATS: Final = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
_FOLLOWED: Final = (TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64, *_FLOATS)


@dataclass(frozen=True, eq=False)
class Fact:
    """`dtype` is a TensorProto type, or 0. None stands for an unknown shape, size or value."""

    dtype: int
    shape: tuple[int | None, ...] | None
    value: NDArray[Any] | None = None

    @cached_property
    def key(self) -> object:
        """Equal for equal facts."""
        return self.dtype, self.shape, None if self.value is None else self.value.tobytes()

    @cached_property
    def sizes(self) -> tuple[int, ...] | None:
        """The shape, if all of it is known."""
        if self.shape is None or None in self.shape:
            return None
        return tuple(size or 0 for size in self.shape)

    @property
    def size(self) -> int:
        """The number of elements, or -1."""
        return -1 if self.sizes is None else math.prod(self.sizes)

    @staticmethod
    def of_array(array: NDArray[Any]) -> "Fact":
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        return Fact(dtype, array.shape, array if array.size <= SMALL and dtype in _FOLLOWED else None)

    @staticmethod
    def of_tensor(tensor: TensorProto) -> "Fact":
        fact = Fact(tensor.data_type, tuple(tensor.dims))
        if fact.size > SMALL or tensor.data_type not in _FOLLOWED or tensor.data_location == TensorProto.EXTERNAL:
            return fact
        try:
            return Fact.of_array(numpy_helper.to_array(tensor))
        except ValueError:
            return fact

    @staticmethod
    def of_type(proto: TypeProto) -> "Fact":
        shape = declared_shape(ValueInfoProto(type=proto))
        sizes = None if shape is None else tuple(size if isinstance(size, int) else None for size in shape)
        return Fact(proto.tensor_type.elem_type, sizes)


UNKNOWN: Final = Fact(0, None)


def declared_shape(value: ValueInfoProto) -> tuple[int | str | None, ...] | None:
    """A size, a symbol or None for each axis. Some writers put -1 for an open size."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in value.type.tensor_type.shape.dim
    )


def named_batch_axis(shape: Sequence[int | str | None] | None) -> int | None:
    names = {axis: size.lower() for axis, size in enumerate(shape or ()) if isinstance(size, str)}
    found = [axis for axis, name in names.items() if "batch" in name]
    return next(iter(found or [axis for axis, name in names.items() if name in ("b", "bs", "n")]), None)


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)
