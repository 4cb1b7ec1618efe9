"""Nodes of the domain `ai.onnxdrop`. Positional arguments are tensor names: the inputs, then the output."""

import operator
from collections.abc import Iterable, Sequence

from onnx import AttributeProto, NodeProto, OperatorSetIdProto, helper

from onnxdrop import schema
from onnxdrop.errors import OptionError

# Every attribute is always written, so the absence of a seed needs a value.
_NO_SEED = -1


def dropout(
    x: str,
    ratio: str,
    keys: str,
    active: str,
    y: str,
    *,
    site: int = 0,
    batch_axis: int = 0,
    shared_axes: Sequence[int] = (),
    variant: str = "inverted",
    name: str = "",
) -> NodeProto:
    """Drop elements of `x`, with the mask that `keys` and `site` determine."""
    return _node(schema.DROPOUT, [x, ratio, keys, active], y, site, batch_axis, shared_axes, variant, name)


def dropout_grad(
    dy: str,
    ratio: str,
    keys: str,
    active: str,
    dx: str,
    *,
    site: int = 0,
    batch_axis: int = 0,
    shared_axes: Sequence[int] = (),
    variant: str = "inverted",
    name: str = "",
) -> NodeProto:
    """The gradient of the `dropout` node that has the same keys and attributes, and of itself."""
    return _node(schema.DROPOUT_GRAD, [dy, ratio, keys, active], dx, site, batch_axis, shared_axes, variant, name)


def dropout_mask(
    x: str,
    ratio: str,
    keys: str,
    active: str,
    mask: str,
    *,
    site: int = 0,
    batch_axis: int = 0,
    shared_axes: Sequence[int] = (),
    variant: str = "inverted",
    name: str = "",
) -> NodeProto:
    """The mask of the `dropout` node that has the same inputs and attributes, at one bit an element."""
    return _node(schema.DROPOUT_MASK, [x, ratio, keys, active], mask, site, batch_axis, shared_axes, variant, name)


def dropout_apply(
    x: str,
    ratio: str,
    mask: str,
    active: str,
    y: str,
    *,
    site: int = 0,
    batch_axis: int = 0,
    shared_axes: Sequence[int] = (),
    variant: str = "inverted",
    name: str = "",
) -> NodeProto:
    """Multiply `x` by a kept mask and the variant's scale. `site` and `shared_axes` are already in the mask."""
    return _node(schema.DROPOUT_APPLY, [x, ratio, mask, active], y, site, batch_axis, shared_axes, variant, name)


def seed(output: str, *, seed: int | None = None, name: str = "") -> NodeProto:
    """A new int64 on each run: from the system's entropy, or the next of the sequence that `seed` names."""
    value = _NO_SEED if seed is None else _integer("seed", seed, lowest=0)
    return helper.make_node(schema.SEED, [], [output], name=name or None, domain=schema.DOMAIN, seed=value)


def opset_import() -> OperatorSetIdProto:
    """The entry that a model's `opset_import` needs for these nodes."""
    return helper.make_opsetid(schema.DOMAIN, schema.DOMAIN_VERSION)


def _node(
    op_type: str,
    inputs: list[str],
    output: str,
    site: int,
    batch_axis: int,
    shared_axes: Sequence[int],
    variant: str,
    name: str,
) -> NodeProto:
    if variant not in schema.VARIANTS:
        raise OptionError(f"variant must be one of {', '.join(schema.VARIANTS)}, but is {variant!r}.")
    if not all([*inputs, output]):
        raise OptionError(f"{op_type} has no optional inputs or outputs, but a name is empty in {[*inputs, output]}.")
    if not isinstance(shared_axes, Iterable):
        raise OptionError(f"shared_axes must be a sequence of integers, but is {shared_axes!r}.")
    axes = [_integer("each of shared_axes", axis) for axis in shared_axes]
    node = helper.make_node(op_type, inputs, [output], name=name or None, domain=schema.DOMAIN)
    node.attribute.extend(
        [
            helper.make_attribute(schema.SITE, _integer("site", site)),
            helper.make_attribute(schema.BATCH_AXIS, _integer("batch_axis", batch_axis)),
            helper.make_attribute(schema.SHARED_AXES, axes, attr_type=AttributeProto.INTS),
            helper.make_attribute(schema.VARIANT, schema.VARIANTS.index(variant)),
        ]
    )
    return node


def _integer(what: str, value: int, lowest: int = -(2**63)) -> int:
    if not hasattr(value, "__index__") or not lowest <= operator.index(value) < 2**63:
        raise OptionError(f"{what} must be an integer from {lowest} to {2**63 - 1}, but is {value!r}.")
    return operator.index(value)
