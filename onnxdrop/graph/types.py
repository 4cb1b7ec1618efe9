"""The declared and inferred types of a model's tensors."""

from collections.abc import Iterator

from onnx import GraphProto, TensorProto, TypeProto, ValueInfoProto, checker, helper, shape_inference

from onnxdrop.graph.facts import declared_shape
from onnxdrop.graph.protos import subgraphs
from onnxdrop.graph.view import Scope, Value, View

Shape = list[int | str | None]


class Types:
    """Types by value. Build it before editing. Inside a function they depend on the call, and are not known."""

    def __init__(self, view: View) -> None:
        try:
            inferred = shape_inference.infer_shapes(view.model, data_prop=True).graph
        except (shape_inference.InferenceError, checker.ValidationError, ValueError, RuntimeError):
            inferred = view.model.graph
        self._types: dict[Value, TypeProto] = {}
        self._symbols: set[str] = set()
        elements = helper.get_all_tensor_dtypes()
        for scope, graph in _paired(view.main, inferred):
            assert isinstance(scope.proto, GraphProto)
            for info in (*scope.proto.input, *scope.proto.output, *scope.proto.value_info):
                self._symbols.update(size for size in declared_shape(info) or () if isinstance(size, str))
            for tensor in graph.initializer:
                if tensor.data_type in elements:
                    self._types[scope.find(tensor.name)] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
            for info in (*graph.value_info, *graph.output, *graph.input):
                if info.type.tensor_type.elem_type in elements:
                    self._types[scope.find(info.name)] = info.type

    def element(self, value: Value) -> int:
        """The element type, or `TensorProto.UNDEFINED`."""
        return self._types[value].tensor_type.elem_type if value in self._types else TensorProto.UNDEFINED

    def shape(self, value: Value) -> Shape | None:
        """A size, a symbol that the model declares, or None for each axis; None itself if the rank is unknown."""
        shape = declared_shape(ValueInfoProto(type=self._types[value])) if value in self._types else None
        if shape is None:
            return None
        return [size if isinstance(size, int) or size in self._symbols else None for size in shape]


def _paired(scope: Scope, graph: GraphProto) -> Iterator[tuple[Scope, GraphProto]]:
    yield scope, graph
    for index, node in enumerate(scope.nodes):
        if node.bodies:
            for body, (_, inner) in zip(node.bodies, subgraphs(graph.node[index].attribute), strict=True):
                yield from _paired(body, inner)
