"""What the portable functions cost, against the native kernel and onnxruntime's own Dropout, on one thread."""

import functools
import time

import numpy as np
import onnx
import onnxruntime as ort

import onnxdrop
from benchmarks.timing import print_table, race
from tests import real_models

ONE_NODE = """<ir_version: 8, opset_import: ["": 18]>
g (float[n, 1024] x) => (float[n, 1024] y) <float ratio = {0.1}, bool on = {1}> { y = Dropout (x, ratio, on) }"""


def load(session_class, model):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    data = model.SerializeToString()
    start = time.perf_counter()
    session = session_class(data, options, ["CPUExecutionProvider"], disabled_optimizers=["EliminateDropout"])
    return session, time.perf_counter() - start


def compare(label, source, training, feeds):
    """`training` is the same model with standard Dropout nodes."""
    portable = onnxdrop.enable(source, portable=True).model
    loaded = {
        "native kernel": load(onnxdrop.InferenceSession, portable),
        "portable functions": load(ort.InferenceSession, portable),
        "standard Dropout": load(ort.InferenceSession, training),
    }
    seconds = race({name: functools.partial(session.run, None, feeds) for name, (session, _) in loaded.items()})
    for name, (_, loading) in loaded.items():
        ratio = seconds[name] / seconds["standard Dropout"]
        yield label, name, f"{loading:.2f}", f"{seconds[name] * 1e3:.1f}", f"{ratio:.2f}"


def rows():
    one = onnx.parser.parse_model(ONE_NODE)
    yield from compare("one node, 2^20 floats", one, one, {"x": np.ones((1024, 1024), np.float32)})
    path = real_models.distilbert("train", "dynamo")
    ids = np.random.default_rng(0).integers(1000, 2000, (8, 32))
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    yield from compare("DistilBERT, 14 sites, 8 x 32 tokens", path, onnx.load(path), feeds)


if __name__ == "__main__":
    print_table(("Model", "Dropout runs as", "Load (s)", "Run (ms)", "Ratio to standard"), rows())
