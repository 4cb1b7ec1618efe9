"""The last steps of a sentence-transformers model, which its usual export leaves out."""

from collections.abc import Sequence
from typing import Final

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from onnxdrop.card import evidence
from onnxdrop.card.sentences import Pooling
from onnxdrop.errors import ModelError
from onnxdrop.graph import flow
from onnxdrop.graph.facts import declared_shape
from onnxdrop.graph.rows import FLOATS

POOLED: Final = "sentence_embedding"
# Far below any token's value, and far above the least float.
_MASKED: Final = -1e9


def add_pooling(proto: ModelProto, nodes: list[NodeProto], pooling: Pooling, asked: Sequence[str] | None) -> None:
    """Give the model the output POOLED, unless it has one vector for a text already, or others are asked for."""
    floats = [value for value in proto.graph.output if value.type.tensor_type.elem_type in FLOATS]
    if not floats or any(POOLED in node.output for node in nodes) or (asked is not None and POOLED not in asked):
        return
    tokens, shape = floats[0].name, declared_shape(floats[0])
    if shape is not None and (len(shape) != 3 or (isinstance(shape[2], int) and pooling.width not in (None, shape[2]))):
        return
    if pooling.unknown:
        raise ModelError(
            f"the modules.json beside the model asks for {pooling.unknown}, and the graph ends before that. Export the "
            f"model with all its modules, or give --outputs {tokens} for the vector of each token."
        )
    tape = flow.Tape(proto, nodes, "pooling")
    vectors = tape.op("Cast", tokens, to=TensorProto.FLOAT)
    mask = _token_mask(tape, proto)
    parts = [_pooled(tape, mode, vectors, mask) for mode in pooling.modes]
    joined = parts[0] if len(parts) == 1 else tape.op("Concat", *parts, axis=1)
    if pooling.normalises:
        length = tape.op("Max", tape.reduce("ReduceL2", joined, 1, keep=True), tape.constant(1e-12, np.float32))
        joined = tape.op("Div", joined, length)
    tape.op("Identity", joined, output=POOLED)
    nodes += tape.nodes
    declared = [shape[0] if shape else None, pooling.width and pooling.width * len(parts)]
    proto.graph.output.append(helper.make_tensor_value_info(POOLED, TensorProto.FLOAT, declared))


def _token_mask(tape: flow.Tape, proto: ModelProto) -> str:
    """[rows, tokens, 1], with 0 for padding."""
    masks = [value.name for value in evidence.fed_inputs(proto) if "mask" in value.name.lower()]
    if masks:
        return tape.unsqueeze(tape.op("Cast", masks[0], to=TensorProto.FLOAT), axis=2)
    ids = tape.unsqueeze(tape.op("Cast", evidence.token_inputs(proto)[0].name, to=TensorProto.FLOAT), axis=2)
    return tape.op("Add", tape.op("Sub", ids, ids), tape.constant(1, np.float32))


def _pooled(tape: flow.Tape, mode: str, vectors: str, mask: str) -> str:
    one = tape.constant(1, np.float32)
    if mode == "max":
        penalty = tape.op("Mul", tape.op("Sub", one, mask), tape.constant(_MASKED, np.float32))
        return tape.reduce("ReduceMax", tape.op("Add", vectors, penalty), 1)
    weights = mask
    if mode in ("cls", "lasttoken", "weightedmean"):
        # Counted among the real tokens, as padding may lie on either side.
        places = tape.op("CumSum", mask, tape.constant(1), reverse=int(mode == "lasttoken"))
        first = tape.op("Relu", tape.op("Sub", tape.constant(2, np.float32), places))
        weights = tape.op("Mul", mask, places if mode == "weightedmean" else first)
    total = tape.op("Max", tape.reduce("ReduceSum", weights, 1), tape.constant(1e-9, np.float32))
    divisor = tape.op("Sqrt", total) if mode == "mean_sqrt_len_tokens" else total
    return tape.op("Div", tape.reduce("ReduceSum", tape.op("Mul", vectors, weights), 1), divisor)
