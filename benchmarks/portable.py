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


def compare(training, cases):
    """`training` is a model with live standard Dropout nodes, and `cases` holds its feeds by label."""
    portable = onnxdrop.enable(training, portable=True).model
    loaded = {
        "native kernel": load(onnxdrop.InferenceSession, portable),
        "portable functions": load(ort.InferenceSession, portable),
        "standard Dropout": load(ort.InferenceSession, training),
    }
    for label, feeds in cases.items():
        seconds = race({name: functools.partial(session.run, None, feeds) for name, (session, _) in loaded.items()})
        for name, (_, loading) in loaded.items():
            ratio = seconds[name] / seconds["standard Dropout"]
            yield label, name, f"{loading:.2f}", f"{seconds[name] * 1e3:.3g}", f"{ratio:.2f}"


def tokens(*shape):
    ids = np.random.default_rng(0).integers(1000, 2000, shape)
    return {"input_ids": ids, "attention_mask": np.ones_like(ids)}


def rows():
    floats = {f"one node, 2^{10 + power} floats": {"x": np.ones((2**power, 1024), np.float32)} for power in (0, 10)}
    yield from compare(onnx.parser.parse_model(ONE_NODE), floats)
    batches = {f"DistilBERT, {count} x 32 tokens": tokens(count, 32) for count in (1, 8)}
    yield from compare(onnx.load(real_models.distilbert("train", "dynamo")), batches)


if __name__ == "__main__":
    print_table(("Model", "Dropout runs as", "Load (s)", "Run (ms)", "Ratio to standard"), rows())
