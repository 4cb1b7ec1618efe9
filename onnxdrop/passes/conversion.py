"""Writing the custom nodes of `enable`."""

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Final

import numpy as np
from onnx import TensorProto, helper

from onnxdrop import ops, schema
from onnxdrop.errors import ModelError
from onnxdrop.graph.edits import Builder, redirect, sweep
from onnxdrop.graph.flat import by_flat_name
from onnxdrop.graph.types import Shape
from onnxdrop.graph.view import Node, Scope, Value
from onnxdrop.passes import fused, headroom, removal, wiring
from onnxdrop.passes.find import Analysis
from onnxdrop.passes.found import CHAIN, OWN, STANDARD, SWITCHABLE, Found
from onnxdrop.passes.sites import Site

_ELEMENTS: Final = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)


@dataclass(frozen=True)
class EnabledSite:
    """One place where a mask is drawn.

    Attributes:
        name: the tensor that the custom node writes.
        kind: as in `--sites` for a new node, and as `inspect` shows it for the model's own.
        rate: None if the model computes it at run time.
        site: the node's `site` attribute.
        place: the function and the subgraphs that hold it; empty in the main graph.
    """

    name: str
    kind: str
    rate: float | None
    site: int
    place: str


@dataclass(eq=False)
class _Group:
    """Custom nodes that share one mask. They exist, but are not wired yet."""

    kind: str
    rate: float | None
    site: int
    nodes: list[tuple[Node, Scope]] = field(default_factory=list)  # With the scope whose keys each takes.


class Conversion:
    """`plan` makes the nodes, with their ratio, keys and switch left open, and `apply` wires them.

    In between, an earlier wiring has no readers and is taken out, which frees its names.
    """

    def __init__(
        self, analysis: Analysis, inputs: Collection[str], variant: str | None, *, keeps_switches: bool
    ) -> None:
        self._analysis, self._view, self._types = analysis, analysis.view, analysis.types
        self._inputs, self._variant = inputs, variant
        self._keeps_switches = keeps_switches and "active" not in inputs
        self._groups: list[_Group] = []
        self._tensors = by_flat_name(self._view)
        self._dropped: dict[tuple[str, tuple[str, ...]], Value] = {}
        self._origins: dict[int, list[Found | Site]] = {}
        self.clipped: dict[Found | Site, str] = {}  # After `apply`, the quantiser that clips what each of these keeps.
        self.always_on = False  # Whether `apply` met a node that has no switch of the model's own.

    def plan(self, existing: Sequence[Found], existing_rate: float | None, sites: Sequence[Site]) -> None:
        types = {each: self._type(each.x, each.y, each.describe()) for each in existing}
        taken = {each.draw[0] for each in existing if isinstance(each.draw, tuple)}
        numbers = (number for number in itertools.count() if number not in taken)
        groups: dict[object, _Group] = {}
        claimed = set()
        for each in existing:
            draw = self._draw(each)
            if draw not in groups:
                own = draw[0] if isinstance(draw, tuple) else None
                number = next(numbers) if own is None or own in claimed else own
                claimed.add(number)
                rate = each.info.ratio if existing_rate is None else existing_rate
                groups[draw] = _Group(each.info.kind, self._checked(rate, each), number)
        # New sites go in first, while the names that they refer to are all still there.
        inserted = [self._insert(site, next(numbers)) for site in sites]
        draws = {each: groups[self._draw(each)] for each in existing}
        for each in existing:
            write = self._open if each.info.form == OWN else self._convert
            write(fused.without_sums(self._view, each), draws[each], *types[each])
        self._groups = [*groups.values(), *inserted]
        origins: list[tuple[Found | Site, _Group]] = [*draws.items(), *zip(sites, inserted, strict=True)]
        for origin, group in origins:
            self._origins.setdefault(group.site, []).append(origin)

    def apply(self) -> tuple[tuple[EnabledSite, ...], list[Value]]:
        """The sites, and the outputs of their nodes."""
        wiring.remove_unused(self._view)
        wires = wiring.Wiring(self._view, self._inputs, len(self._groups))
        for index, group in enumerate(self._groups):
            for node, scope in group.nodes:
                if group.rate is not None:
                    node.set_input(1, wires.ratio(node, index, group.rate))
                if node.input(2) is None:
                    node.set_input(2, wires.keys(scope))
                if node.input(3) is None:
                    self.always_on = True
                    node.set_input(3, wires.active(node.scope))
        for group in self._groups:
            for node, _ in group.nodes:
                for quantiser in headroom.add(self._view, node, self._types):
                    self.clipped |= dict.fromkeys(self._origins[group.site], quantiser)
        if "ratio" in self._inputs:
            wiring.store_rates(self._view.model, {group.site: group.rate or 0.0 for group in self._groups})
        sites = tuple(
            EnabledSite(
                node.outputs[0].name.removeprefix(wiring.UNTYPED), group.kind, group.rate, group.site, node.scope.place
            )
            for group in self._groups
            for node, _ in group.nodes[:1]
        )
        return sites, [node.outputs[0] for group in self._groups for node, _ in group.nodes]

    def _draw(self, found: Found) -> object:
        """A DropoutApply belongs to the DropoutMask whose mask it reads, so that the two keep one ratio."""
        source = found.node.inputs[2].producer if found.node.is_own(schema.DROPOUT_APPLY) else None
        if source is not None and source.is_own(schema.DROPOUT_MASK):
            return source.literal(schema.SITE, 0), source.inputs[2]
        return found.draw

    def _type(self, x: Value, y: Value, what: str) -> tuple[int, Shape | None]:
        known = x if self._types.element(x) else y
        element = self._types.element(known)
        if element and element not in _ELEMENTS and known is x:
            raise ModelError(
                f"{what} is on a tensor of type {TensorProto.DataType.Name(element).lower()}, but the operator takes "
                "float32, float64, float16 or bfloat16. Choose other --sites."
            )
        return element, self._types.shape(known)

    def _checked(self, rate: float | None, found: Found) -> float | None:
        if rate is not None and not 0 <= rate < 1:
            raise ModelError(f"{found.describe()} has the ratio {rate}, not one from 0 to below 1. Give --rate.")
        if rate is None:
            tensor = found.rate[0] if found.rate else found.node.input(1)
            cases = (self._analysis.constants.of(tensor) if found.rate else self._analysis.ratio(found.node)).cases
            if "ratio" in self._inputs or any(case is None for case in cases) or (tensor and wiring.is_ours(tensor)):
                raise ModelError(f"{found.describe()} has no one ratio that the model fixes. Give --rate.")
        return rate

    def _node(
        self, build: Builder, x: Value, y: str, group: _Group, axes: Sequence[int], variant: str, name: str
    ) -> Node:
        proto = ops.dropout(x.name, "?", "?", "?", y, site=group.site, shared_axes=axes, variant=variant, name=name)
        proto.input[1:] = ["", "", ""]
        if not axes:
            # graphsurgeon cannot export an empty list.
            proto.attribute.remove(next(each for each in proto.attribute if each.name == schema.SHARED_AXES))
        if not build.scope.root.is_function:
            node = build.add(proto).producer
        else:
            proto.output[0] = self._view.names.fresh(wiring.UNTYPED + y)
            node = build.add(proto).producer
            wiring.restore_type(build, build.scope.find(proto.output[0]), x, y)
        assert node is not None
        return node

    def _insert(self, site: Site, number: int) -> _Group:
        x = self._tensors[site.tensor]
        if site.is_returned:
            return self._insert_last(site, x, number)
        scope, made = x.scope, [self._tensors[name] for name in site.consumers]
        # A subgraph's input stands for the node that feeds it, and a holder's output for the subgraph's own.
        consumers = {each.producer or each.scope.holder for each in made if each.scope.lies_in(scope)}
        if scope.holder and not all(each.scope.lies_in(scope) for each in made):
            consumers.add(scope.copy_output(x, self._view.names.fresh(f"{schema.PREFIX}result")))
        # A second site before the same readers comes after the first.
        x = self._dropped.get((site.tensor, site.consumers), x)
        readers = [reader for reader in x.readers if not consumers.isdisjoint(reader.holders)]
        first = min((n for each in readers for n in each.holders if n.scope is scope), key=lambda node: node.order)
        group = _Group(site.kind, site.rate, number)
        y = self._view.names.fresh(f"{schema.PREFIX}{site.kind}.{number}")
        build = Builder(self._view, scope, y, first)
        grid = [self._tensors[name] for name in site.quantization or ()]
        if grid:
            floats = build.op("DequantizeLinear", x, *grid)
            element, shape = self._types.element(grid[0]), self._types.shape(x)
        else:
            floats, (element, shape) = x, self._type(self._tensors[site.tensor], x, f"the site {site.tensor!r}")
        node = self._node(build, floats, y, group, site.shared_axes, self._variant or "inverted", y)
        scope.declare(node.outputs[0], element, shape)
        dropped = build.op("QuantizeLinear", node.outputs[0], *grid) if grid else node.outputs[0]
        for reader in readers:
            redirect(reader, x, dropped)
        self._dropped[site.tensor, site.consumers] = dropped
        group.nodes.append((node, scope))
        return group

    def _insert_last(self, site: Site, y: Value, number: int) -> _Group:
        """The new node takes over the name of an output."""
        maker, scope, group = y.producer, y.scope, _Group(site.kind, site.rate, number)
        assert maker is not None
        element, shape = self._type(y, y, f"the site {site.tensor!r}")
        name = self._view.names.fresh(f"{schema.PREFIX}{site.kind}.{number}")
        x = maker.rename_output(y, f"{name}.input")
        scope.declare(x, element, shape)
        after = min((node for node in scope.nodes if node.order > maker.order), key=lambda n: n.order, default=None)
        node = self._node(
            Builder(self._view, scope, name, after), x, y.name, group, (), self._variant or "inverted", name
        )
        node.order = node.order if after else (math.inf, len(scope.nodes), math.inf)
        group.nodes.append((node, scope))
        return group

    def _convert(self, found: Found, group: _Group, element: int, shape: Shape | None) -> None:
        old, scope = found.node, found.node.scope
        y = found.y.name or self._view.names.fresh("dropped")
        build = Builder(self._view, scope, y, old)
        ratio = self._own_ratio(build, found) if group.rate is None else None
        variant = self._variant or found.variant
        nodes = [self._node(build, found.x, y, group, found.shared_axes, variant, old.name)]
        scope.declare(scope.find(y), element, shape)
        if found.info.form == STANDARD:
            nodes[0].proto.metadata_props.extend(old.proto.metadata_props)
            if old.proto.HasField("doc_string"):
                nodes[0].proto.doc_string = old.proto.doc_string
        if found.mask is not None:
            nodes.append(self._mask(build, found, group, element, shape))
        switch = self._own_switch(build, found) if self._stays_switched(found) else None
        for node in nodes:
            for index, value in ((1, ratio), (3, switch)):
                if value is not None:
                    node.set_input(index, value)
            # A chain may draw its mask outside the loop that applies it.
            drawn_in = found.draw.scope if found.info.form == CHAIN and isinstance(found.draw, Node) else scope
            group.nodes.append((node, drawn_in if scope.lies_in(drawn_in) else scope))
        removal.discard(self._analysis, found)

    def _mask(self, build: Builder, found: Found, group: _Group, element: int, shape: Shape | None) -> Node:
        """A consumed mask is the same dropout on ones: positive where it keeps, in every variant."""
        assert found.mask is not None
        boolean = build.opset >= 10
        ones = build.filled_like(found.x, np.array(1, np.float32) if boolean else removal.mask_one(found, element))
        name = build.name("kept")
        node = self._node(build, ones, name, group, (), "inverted", "")
        kept = build.scope.find(name)
        build.scope.declare(kept, TensorProto.FLOAT if boolean and element else element, shape)
        if boolean:
            build.op("Greater", kept, build.constant(np.array(0, np.float32)), output=found.mask.name)
        else:
            build.op("Min", build.op("Ceil", build.op("Relu", kept)), ones, output=found.mask.name)
        return node

    def _own_switch(self, build: Builder, found: Found) -> Value | None:
        if found.switch is None or found.info.form == STANDARD:
            return found.switch and found.switch[0]
        flag = build.reshape(build.cast(found.switch[0], TensorProto.BOOL), [])
        return flag if found.switch[1] else build.op("Not", flag)

    def _own_ratio(self, build: Builder, found: Found) -> Value:
        """The ratio that a dropout gets at run time or from its function's caller, as a float32 tensor."""
        if found.rate is not None:
            given = build.reshape(build.cast(found.rate[0], TensorProto.FLOAT), [])
            return given if found.rate[1] else build.op("Sub", build.constant(np.array(1, np.float32)), given)
        node = found.node
        if (ratio := node.input(1)) is not None:
            return build.cast(ratio, TensorProto.FLOAT)
        # No Constant of these opsets takes a number as its attribute, but LeakyRelu(-1) is minus its alpha.
        attribute = node.attribute("ratio")
        assert attribute is not None
        proto = helper.make_node("LeakyRelu", [build.constant(np.array(-1, np.float32)).name], [build.name("ratio")])
        proto.attribute.add().CopyFrom(attribute)
        proto.attribute[0].name = "alpha"
        return build.op("Neg", build.add(proto))

    def _stays_switched(self, found: Found) -> bool:
        switch = found.switch[0] if found.switch else found.node.input(3)
        return self._keeps_switches and found.info.state == SWITCHABLE and not self._analysis.constants.of(switch).cases

    def _open(self, found: Found, group: _Group, element: int, shape: Shape | None) -> None:
        """Disconnect a custom node that is already there."""
        node = found.node
        headroom.remove(self._view, node)
        slots = [1] if group.rate is not None else []
        if node.op in schema.KEYED_OPS:
            slots.append(2)
            node.set_attribute(schema.SITE, group.site)
        if wiring.is_ours(node.inputs[3]) or not self._stays_switched(found):
            slots.append(3)
        freed = [node.inputs[slot] for slot in slots]
        for slot in slots:
            node.set_input(slot, node.scope.define(""))
        sweep(freed)
        if self._variant is not None:
            node.set_attribute(schema.VARIANT, schema.VARIANTS.index(self._variant))
        if node.op != schema.DROPOUT_MASK:
            node.scope.declare(found.y, element, shape)
        group.nodes.append((node, node.scope))
