"""What a graph does with each column of a table: which categories it knows, and whether it fills in gaps.

The columns are followed from the inputs through the nodes that only pick, join or scale them, as scikit-learn's exports
do before their encoders and imputers.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Final

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from onnxdrop.graph import flow
from onnxdrop.graph.facts import attribute, declared_shape
from onnxdrop.graph.rows import FLOATS
from onnxdrop.signature import Array, Feature

Value = str | float

_ENCODERS: Final = ("CategoryMapper", "LabelEncoder", "OneHotEncoder")
_TREES: Final = ("TreeEnsemble", "TreeEnsembleClassifier", "TreeEnsembleRegressor")
_RESHAPES: Final = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
# Each value comes from one value and from constants, and NaN stays NaN.
_SCALINGS: Final = ("Abs", "Add", "Div", "Dropout", "Exp", "Log", "Mul", "Neg", "Scaler", "Sqrt", "Sub")
# How a gap is spelled that an encoder has learned as a category.
_NULLS: Final = ("nan", "", "None", "<NA>", math.nan)


@dataclass(frozen=True)
class _Encoder:
    categories: tuple[Value, ...]
    refuses_others: bool
    meets_gaps: bool


@dataclass
class _Uses:
    """Of one column of an input.

    Attributes:
        markers: the values that some node takes for a gap, and `filler` what an Imputer puts in their place.
        is_tested: the graph asks whether it is NaN, and so knows what to do.
        leaks: a node computes with it before any gap is filled.
    """

    encoders: list[_Encoder] = field(default_factory=list)
    markers: set[Value] = field(default_factory=set)
    filler: float | None = None
    is_tested: bool = False
    leaks: bool = False


@dataclass(frozen=True)
class _Column:
    """One on its way. It is raw until it is scaled."""

    uses: _Uses
    is_raw: bool = True
    is_filled: bool = False


@dataclass(frozen=True)
class _Traced:
    """The columns in a tensor. Their positions are unknown once it also holds others."""

    columns: Sequence[_Column]
    has_positions: bool = True

    def changed(self, **changes: Any) -> "_Traced":
        return replace(self, columns=[replace(column, **changes) for column in self.columns])


def features_of(graph: GraphProto) -> dict[str, tuple[Feature, ...]]:
    """For each input that is a table of a fixed width, unless the graph says nothing of any column."""
    if not any(node.op_type in (*_ENCODERS, *_TREES, "Imputer", "IsNaN") for node in graph.node):
        return {}
    inputs, stored = {}, {tensor.name for tensor in graph.initializer}
    for value in (each for each in graph.input if each.name not in stored):
        shape = declared_shape(value) or ()
        if len(shape) in (1, 2) and isinstance(width := (*shape, 1)[1], int):
            inputs[value.name] = value.type.tensor_type.elem_type, [_Uses() for _ in range(width)]
    _Tracer(graph, {name: _Traced(list(map(_Column, uses))) for name, (_, uses) in inputs.items()}).run()
    found = {name: tuple(_feature(each, kind) for each in uses) for name, (kind, uses) in inputs.items()}
    return {name: features for name, features in found.items() if any(each != Feature() for each in features)}


def constants_of(graph: GraphProto) -> dict[str, TensorProto]:
    found = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if flow.is_standard(node, "Constant") and node.attribute[0].name == "value":
            found[node.output[0]] = node.attribute[0].t
    return found


def value_of(tensor: TensorProto | None) -> Array | None:
    """None for weights that were not loaded."""
    return None if tensor is None or tensor.data_location == TensorProto.EXTERNAL else numpy_helper.to_array(tensor)


def listed(node: NodeProto, prefix: str) -> list[Any]:
    """The list among the node's attributes whose name starts so, whatever its type. Texts are decoded."""
    for each in (each for each in node.attribute if each.name.startswith(prefix)):
        given = helper.get_attribute_value(each)
        if cells := numpy_helper.to_array(given).ravel().tolist() if isinstance(given, TensorProto) else given:
            return [cell.decode(errors="replace") if isinstance(cell, bytes) else cell for cell in cells]
    return []


class _Tracer:
    def __init__(self, graph: GraphProto, inputs: Mapping[str, _Traced]) -> None:
        self._graph, self._traced, self._constants = graph, dict(inputs), constants_of(graph)
        # skl2onnx finds a text's gaps with a LabelEncoder, whose result it casts to a Where's condition.
        self._conditions = {
            node.input[0]
            for node in graph.node
            if flow.is_standard(node, "Cast") and attribute(node, "to") == TensorProto.BOOL
        }
        self._computed_with = {name for node in graph.node if node.op_type not in _ENCODERS for name in node.input}
        self._gap_tests: set[str] = set()

    def run(self) -> None:
        for node in flow.in_order(self._graph.node):
            if node.op_type == "Cast" and node.input[0] in self._gap_tests:
                self._gap_tests.add(node.output[0])
            read = [self._traced[name] for name in flow.reads(node) if name in self._traced]
            if read and not flow.is_measure(node) and not self._take(node):
                _leak(*read)
        _leak(*(self._traced[value.name] for value in self._graph.output if value.name in self._traced))

    def _take(self, node: NodeProto) -> bool:
        """Whether the node's use of the columns is understood."""
        first = self._traced.get(node.input[0]) if node.input else None
        if (passed := self._passed_on(node, first)) is not None:
            self._traced[node.output[0]] = passed
            return True
        if first is None:
            return False
        if node.op_type == "LabelEncoder" and node.output[0] in self._conditions and len(listed(node, "keys_")) == 1:
            self._gap_tests.add(node.output[0])
            _mark(first, listed(node, "keys_")[0])
        elif node.op_type in _ENCODERS and all(column.is_raw for column in first.columns):
            categories, refuses_others = _categories(node)
            for column in first.columns:
                column.uses.encoders.append(_Encoder(categories, refuses_others, not column.is_filled))
        elif node.op_type == "IsNaN":
            self._gap_tests.add(node.output[0])
            _mark(first, math.nan)
            for column in first.columns:
                column.uses.is_tested |= not column.is_filled
        elif node.op_type in _TREES and _has_ways_for_gaps(node):
            _mark(first, math.nan)
        else:
            return False
        return True

    def _passed_on(self, node: NodeProto, first: _Traced | None) -> _Traced | None:
        """The columns in the node's output, if they are still themselves."""
        kind, given = node.op_type, [self._traced[name] for name in node.input if name in self._traced]
        if kind in ("Concat", "FeatureVectorizer") and attribute(node, "axis", 1) in (1, -1):
            has_positions = len(given) == len(node.input) and all(each.has_positions for each in given)
            return _Traced([column for each in given for column in each.columns], has_positions)
        if kind == "Where" and node.input[0] in self._gap_tests and node.input[2] in self._traced and len(given) == 1:
            return given[0].changed(is_filled=True)
        if kind in _SCALINGS and sum(name not in self._constants for name in node.input if name) == 1:
            return given[0].changed(is_raw=False)
        if first is None:
            return None
        if kind == "Cast" and attribute(node, "to") not in FLOATS and node.output[0] in self._computed_with:
            _leak(first)
        if kind in ("Cast", "Identity"):
            return first
        if kind in _RESHAPES:
            return replace(first, has_positions=first.has_positions and len(first.columns) == 1)
        if kind == "Imputer":
            return _imputed(node, first)
        if kind == "ArrayFeatureExtractor" or (kind == "Gather" and attribute(node, "axis", 0) in (1, -1)):
            picked, width = value_of(self._constants.get(node.input[1])), len(first.columns)
            if picked is not None and first.has_positions and ((-width <= picked) & (picked < width)).all():
                return _Traced([first.columns[at] for at in picked.ravel().tolist()])
        return None


def _has_ways_for_gaps(trees: NodeProto) -> bool:
    """XGBoost's trees, which alone compare by "less than", have one even if it never is the first branch."""
    takes_first = listed(trees, "nodes_missing_value_tracks_true")
    return any(takes_first) or (bool(takes_first) and "BRANCH_LT" in listed(trees, "nodes_modes"))


def _leak(*tensors: _Traced) -> None:
    for column in (column for each in tensors for column in each.columns):
        column.uses.leaks |= not column.is_filled


def _mark(traced: _Traced, marker: Value) -> None:
    for column in (column for column in traced.columns if not column.is_filled):
        column.uses.markers.add(marker)


def _imputed(node: NodeProto, traced: _Traced) -> _Traced | None:
    fillers = listed(node, "imputed_value_")
    is_whole = bool(listed(node, "imputed_value_int64s"))
    marker = _canonical(attribute(node, "replaced_value_int64" if is_whole else "replaced_value_float", 0))
    if marker is not math.nan and not (math.isfinite(marker) and all(column.is_raw for column in traced.columns)):
        return None
    _mark(traced, marker)
    if traced.has_positions and len(fillers) == len(traced.columns):
        for column, filler in zip(traced.columns, fillers, strict=True):
            if column.is_raw and not column.is_filled:
                column.uses.filler = filler
    return traced.changed(is_filled=True)


def _categories(node: NodeProto) -> tuple[tuple[Value, ...], bool]:
    """Those of an encoder, and whether it has no answer of its own for any other."""
    if node.op_type == "OneHotEncoder":
        return tuple(listed(node, "cats_")), not attribute(node, "zeros", 1)
    keys = listed(node, "keys_") or listed(node, "classes_strings") or listed(node, "cats_strings")
    return tuple(map(_canonical, keys)), not any(each.name.startswith("default_") for each in node.attribute)


def _canonical(value: Any) -> Any:
    """One NaN for all, since a collection finds it only by its identity."""
    return math.nan if value != value else value


def _feature(uses: _Uses, elem_type: int) -> Feature:
    is_text = elem_type == TensorProto.STRING
    encoders = [each for each in uses.encoders if each.categories and isinstance(each.categories[0], str) == is_text]
    strict = [set(each.categories) for each in encoders if each.refuses_others]
    known = dict.fromkeys(category for each in encoders for category in each.categories)
    categories = tuple(each for each in known if each is not math.nan and all(each in other for other in strict))
    missing = _missing(uses, encoders, categories, is_text) if len(encoders) == len(uses.encoders) else None
    if missing is math.nan and elem_type not in FLOATS:
        # An integer cannot be NaN, but it can be what the model would put there.
        is_whole = uses.filler is not None and float(uses.filler).is_integer() and not uses.is_tested
        missing = uses.filler if is_whole else None if uses.markers or encoders else 0
    return Feature(categories, refuses_others=bool(strict), missing=missing)


def _is_learned_gap(null: Value, categories: tuple[Value, ...]) -> bool:
    """scikit-learn sorts the categories, and puts None after them. A "None" among them is a word, as in "Mild, None,
    Severe".
    """
    if null not in categories:
        return False
    return null != "None" or all(each in _NULLS for each in categories[categories.index(null) :])


def _missing(uses: _Uses, encoders: list[_Encoder], categories: tuple[Value, ...], is_text: bool) -> Value | None:
    """What stands for a gap, if every node that can meet it knows what to do with it."""
    if (uses.leaks and not uses.is_tested) or len(uses.markers) > 1:
        return None
    bare = [each for each in encoders if each.meets_gaps]
    learned = [null for null in _NULLS if any(_is_learned_gap(null, each.categories) for each in bare)]
    unknown: Value = "" if is_text else float(np.min(categories)) - 1 if categories else math.nan
    marker = next(iter((*uses.markers, *learned, unknown)))
    is_known = all(marker in each.categories for each in bare if each.refuses_others)
    return marker if is_known and isinstance(marker, str) == is_text else None
