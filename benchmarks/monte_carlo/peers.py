"""Sampling without onnxdrop, each way set up at its best. Every function returns a call that draws all the samples."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import ModelProto, helper, numpy_helper
from onnx.utils import Extractor

SAMPLES = 30
Feeds = Mapping[str, np.ndarray]
Call = Callable[[], object]


def session(model: Path | ModelProto, live: bool = False) -> onnxruntime.InferenceSession:
    """With all optimisations, apart from the one that deletes Dropout when it is to be `live`."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    source = model if isinstance(model, Path) else model.SerializeToString()
    return onnxruntime.InferenceSession(
        source, options, ["CPUExecutionProvider"], disabled_optimizers=["EliminateDropout"] * live
    )


def plain(model: Path | ModelProto, feeds: Feeds) -> Call:
    """One pass with no dropout."""
    running = session(model)
    return lambda: running.run(None, feeds)


def tiled(running: onnxruntime.InferenceSession, feeds: Feeds, copies: int) -> Call:
    """`copies` samples at a time. With 1, this is the usual loop."""

    def draw() -> np.ndarray:
        batch = {name: np.concatenate([value] * copies) for name, value in feeds.items()} if copies > 1 else feeds
        runs = [running.run(None, batch)[0] for _ in range(SAMPLES // copies)]
        samples = np.concatenate(runs).reshape(SAMPLES, -1, runs[0].shape[-1])
        if np.array_equal(samples[0], samples[-1]):
            raise RuntimeError("the peer's dropout is not running")
        return samples

    return draw


def split(model: ModelProto, feeds: Feeds) -> Call:
    """Cut by hand at the first Dropout: the part before it runs once, and the rest on all samples at a time."""
    cut = next(node.input[0] for node in model.graph.node if node.op_type == "Dropout")
    extractor = Extractor(onnx.shape_inference.infer_shapes(model))
    rest = extractor.extract_model([cut], [model.graph.output[0].name])
    del rest.graph.value_info[:]
    for value in (*rest.graph.input, *rest.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "samples"
    first, second = session(extractor.extract_model(list(feeds), [cut])), session(rest, live=True)
    return lambda: tiled(second, {cut: first.run(None, feeds)[0]}, SAMPLES)()


def with_statistics(draw: Callable[[], Any]) -> Call:
    """Adds what onnxdrop returns for a classifier, in the samples' own float32."""

    def run() -> object:
        logits = draw()
        shifted = logits - logits.max(-1, keepdims=True)
        probs = np.exp(shifted)
        total = probs.sum(-1, keepdims=True)
        probs /= total
        expected = (np.log(total[..., 0]) - np.einsum("srk,srk->sr", probs, shifted)).mean(0)
        mean = probs.mean(0)
        entropy = -(mean * np.log(np.maximum(mean, 1e-30))).sum(-1)
        return logits.mean(0), logits.var(0, ddof=1), mean, entropy, entropy - expected

    return run


def in_torch(forward: Callable[..., Any], feeds: Feeds, copies: int, once: Callable[..., Any] | None = None) -> Call:
    """`once` is a first part whose result is kept for all samples, as Baal's cache keeps it."""
    import torch

    def draw() -> object:
        with torch.inference_mode():
            values = [torch.from_numpy(value) for value in feeds.values()]
            batch = [torch.cat([value] * copies) for value in ([once(*values)] if once else values)]
            return [forward(*batch) for _ in range(SAMPLES // copies)]

    return draw


def switched_on(model: ModelProto) -> ModelProto:
    """Puts every standard Dropout in training mode, in place."""
    model.graph.initializer.append(numpy_helper.from_array(np.array(True), "peer.training"))
    for node in model.graph.node:
        if node.op_type == "Dropout":
            node.input[2:] = ["peer.training"]
    return model


def with_head_dropout(model: ModelProto, rate: float) -> ModelProto:
    """Puts a live standard Dropout before the last Gemm, in place."""
    nodes = model.graph.node
    at = max(index for index, node in enumerate(nodes) if node.op_type == "Gemm")
    model.graph.initializer.append(numpy_helper.from_array(np.array(rate, np.float32), "peer.rate"))
    nodes.insert(at, helper.make_node("Dropout", [nodes[at].input[0], "peer.rate"], ["peer.dropped"]))
    nodes[at + 1].input[0] = "peer.dropped"
    return switched_on(model)
