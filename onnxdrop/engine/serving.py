"""What lets a server use an export with no knowledge of the model: class names, preprocessing and a quiet load."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Final

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, ValueInfoProto, helper

from onnxdrop import schema
from onnxdrop.engine.program import Output
from onnxdrop.graph import flow
from onnxdrop.graph.protos import subgraphs
from onnxdrop.signature import InputSpec

CLASS_NAMES: Final = f"{schema.PREFIX}class_names"
# Writes nodes for a model with these inputs. It gives a new input, and the tensors that stand for some of the old ones.
Preprocess = Callable[[flow.Tape, Sequence[InputSpec]], tuple[ValueInfoProto, Mapping[str, str]]]


def write_label(
    tape: flow.Tape, name: str, output: Output, prediction: str, class_names: Sequence[str]
) -> list[ValueInfoProto]:
    """The output `label`, if there is one. `prediction` has its rows first."""
    places = [size for axis, size in enumerate(output.place.shape, 1) if axis != output.axis]
    if not (rank := output.task.label_rank(places)):
        return []
    prediction = tape.reshape(tape.op("Cast", prediction, to=TensorProto.INT64), *[0] * rank)
    if output.place.axis is None:
        prediction, rank = tape.op("Gather", prediction, tape.constant(0)), rank - 1
    elif rank > 1:
        dropped = output.class_axis is not None and output.class_axis < output.place.axis
        prediction = tape.moveaxis(prediction, rank, 0, output.place.axis - dropped)
    label = tape.op("Gather", tape.constant(np.array(class_names, object), object), prediction, output=f"{name}.label")
    return [helper.make_tensor_value_info(label, TensorProto.STRING, [None] * rank)]


def store_class_names(proto: ModelProto, class_names: Sequence[str]) -> None:
    """A map and a set of labels have no `label`, and a server needs the names for `probs` too."""
    proto.metadata_props.add(key=CLASS_NAMES, value=json.dumps(list(class_names), ensure_ascii=False))


def add_preprocessing(proto: ModelProto, specs: Sequence[InputSpec], preprocess: Preprocess) -> None:
    """In place. A tensor that has the new input's name gets another."""
    graph = proto.graph
    tape = flow.Tape(proto, graph.node, "photo")
    photo, made = preprocess(tape, specs)
    _rename(graph, {photo.name: tape.name("source"), **made})
    inputs = [photo, *(value for value in graph.input if value.name not in made.values())]
    nodes = flow.needed([*tape.nodes, *graph.node], [value.name for value in graph.output])
    del graph.node[:], graph.input[:]
    graph.node.extend(nodes)
    graph.input.extend(inputs)


def bypass_identities(graph: GraphProto) -> None:
    """In place. PyTorch spells equal weights with them, and onnxruntime warns of each one that a Loop reads."""
    ends = {value.name for value in graph.output}
    sources: dict[str, str] = {}
    for node in graph.node:
        if flow.is_standard(node, "Identity") and node.output[0] not in ends:
            sources[node.output[0]] = sources.get(node.input[0], node.input[0])
    nodes = flow.needed([flow.renamed(node, sources) for node in graph.node], ends)
    del graph.node[:]
    graph.node.extend(nodes)


def _rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    for named in (*graph.input, *graph.output, *graph.initializer, *graph.value_info):
        named.name = names.get(named.name, named.name)
    for node in graph.node:
        for tensors in (node.input, node.output):
            tensors[:] = [names.get(each, each) for each in tensors]
        for _, inner in subgraphs(node.attribute):
            _rename(inner, names)
