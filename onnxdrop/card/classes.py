"""The labels that a graph gives its classes, as scikit-learn's exports do."""

from typing import Final

from onnx import GraphProto

from onnxdrop.graph import flow
from onnxdrop.graph.features import constants_of, listed, value_of

_TELLING: Final = ("ArgMax", "LinearClassifier", "SVMClassifier", "TreeEnsembleClassifier", "ZipMap")


def class_labels(graph: GraphProto) -> list[str] | None:
    """Those that a ZipMap or a classifier lists, or else those that an ArgMax looks up."""
    if not any(node.op_type in _TELLING for node in graph.node):
        return None
    nodes = flow.in_order(graph.node)
    sigmoids = {node.output[0] for node in nodes if flow.is_standard(node, "Sigmoid")}
    # A multilabel model has a column for each label, and lists only 0 and 1.
    if any(node.op_type == "Binarizer" and node.input[0] in sigmoids for node in nodes):
        return None
    by_kind = (
        [listed(node, "classlabels_") for node in nodes if node.op_type == "ZipMap"],
        _looked_up(graph, nodes),
        [listed(node, "classlabels_") for node in nodes if node.op_type.endswith("Classifier")],
    )
    # The last is the whole model's, where it joins several.
    return next(([str(label) for label in found[-1]] for found in by_kind if found and found[-1]), None)


def _looked_up(graph: GraphProto, nodes: flow.Nodes) -> list[list[object]]:
    """The tables of labels from which an ArgMax picks an output."""
    constants, winners = constants_of(graph), set[str]()
    tables: dict[str, list[object]] = {}
    for node in nodes:
        first, second = (*node.input, "", "")[:2]
        moves = flow.is_standard(node, "Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
        if flow.is_standard(node, "ArgMax") or (moves and first in winners):
            winners.add(node.output[0])
        elif moves and first in tables:
            tables[node.output[0]] = tables[first]
        elif node.op_type in ("ArrayFeatureExtractor", "Gather") and second in winners:
            table = value_of(constants.get(first))
            if table is not None and table.ndim == 1 and table.dtype.kind in "iuO":
                tables[node.output[0]] = table.tolist()
        elif node.op_type in ("CategoryMapper", "LabelEncoder") and first in winners:
            keys = listed(node, "cats_int64s") or listed(node, "keys_")
            by_index = dict(zip(keys, listed(node, "cats_strings") or listed(node, "values_"), strict=False))
            if by_index.keys() == set(range(len(by_index))):
                tables[node.output[0]] = [by_index[at] for at in range(len(by_index))]
    return [tables[value.name] for value in graph.output if value.name in tables]
