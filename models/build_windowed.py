"""Train a windowed classifier of digits entirely through onnxruntime, and write windowed.onnx.

    python models/build_windowed.py [FOLDER]

A fixed gate sends each image to the nearest of a few prototypes, and each prototype has its own window of the hidden
layer. One graph does a whole step of training, and updates the weights in place. scikit-learn supplies the data.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from numpy.typing import NDArray
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import onnxdrop
from onnxdrop import ops

Tensors = dict[str, NDArray[Any]]

SEED = 0
PIXELS, CLASSES = 64, 10
# Neighbouring prototypes share half of their hidden units.
PROTOTYPES, WINDOW, STEP = 8, 64, 32
HIDDEN = (PROTOTYPES - 1) * STEP + WINDOW
RATE = 0.25
HELD_OUT, EPOCHS, BATCH = 360, 80, 32

SHAPES = {"w1": (HIDDEN, PIXELS), "b1": (HIDDEN,), "w2": (CLASSES, HIDDEN), "b2": (CLASSES,)}
GATE = """
    pixels = Div(x, brightest)
    nearness = Gemm <transB = 1> (x, prototypes, offsets)
    nearest = ArgMax <axis = 1, keepdims = 0> (nearness)
    start = Mul(nearest, step)
    zero = Sub(start, start)
"""


def begin(signature: str, constants: Tensors) -> onnx.ModelProto:
    """A model that ends with the hidden layer's window, before dropout."""
    header = '<ir_version: 8, opset_import: ["" : 17], producer_name: "onnxdrop">'
    model = onnx.parser.parse_model(f"{header} windowed {signature} {{ {GATE} }}")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
    ops.window_sparse(
        "pixels", "w1", "zero", "linear", output_window=WINDOW, output_start="start", bias="b1", batch="batch"
    ).add_to(model)
    append(model, "hidden = Relu(linear)")
    return model


def append(model: onnx.ModelProto, *nodes: str) -> None:
    model.graph.node.extend(map(onnx.parser.parse_node, nodes))


def add_output_layer(model: onnx.ModelProto) -> None:
    """Its input starts are the first layer's output starts. Without output starts of its own, it gives every class."""
    ops.window_sparse("dropped", "w2", "start", "logits", output_window=CLASSES, bias="b2", batch="batch").add_to(model)


def training_step(gate: Tensors) -> onnx.ModelProto:
    def declare(prefix: str) -> str:
        return ", ".join(f"float{list(shape)} {prefix}{name}" for name, shape in SHAPES.items())

    inputs = f"float[batch, {PIXELS}] x, float[batch, {CLASSES}] target, int64[1, 4] keys, float scale, {declare('')}"
    model = begin(f"({inputs}) => ({declare('new_')})", {**gate, "active": np.array(True)})
    model.opset_import.append(ops.opset_import())
    model.graph.node.append(ops.dropout("hidden", "ratio", "keys", "active", "dropped"))
    add_output_layer(model)

    append(model, "probs = Softmax(logits)", "d_logits = Sub(probs, target)")
    ops.window_sparse_grad("d_logits", "w2", "start", "d_dropped", input_window=WINDOW).add_to(model)
    model.graph.node.append(ops.dropout_grad("d_dropped", "ratio", "keys", "active", "d_hidden"))
    append(model, "slope = Sign(hidden)", "d_linear = Mul(d_hidden, slope)")

    # The gradient reads w2, so its update comes after that. No gradient reads w1.
    ops.window_sparse_accumulate(
        "w2", "dropped", "d_logits", "start", "scale", "new_w2", after="d_dropped", bias="b2", new_bias="new_b2"
    ).add_to(model)
    ops.window_sparse_accumulate(
        "w1",
        "pixels",
        "d_linear",
        "zero",
        "scale",
        "new_w1",
        after=None,
        output_start="start",
        bias="b1",
        new_bias="new_b1",
    ).add_to(model)
    return model


def train(gate: Tensors, x: NDArray[np.float32], labels: NDArray[np.int64]) -> Tensors:
    """Plain SGD, with a step size that falls to zero."""
    rng = np.random.default_rng(SEED)
    parameters = {name: rng.uniform(-0.125, 0.125, shape).astype(np.float32) for name, shape in SHAPES.items()}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # A step is too small to share.
    session = onnxdrop.InferenceSession(training_step(gate).SerializeToString(), options)
    binding = session.io_binding()
    for name, value in parameters.items():
        # One buffer is both the input and the output.
        binding.bind_cpu_input(name, value)
        binding.bind_output(f"new_{name}", "cpu", 0, value.dtype, value.shape, value.ctypes.data)

    targets = np.eye(CLASSES, dtype=np.float32)[labels]
    for epoch in range(EPOCHS):
        for step, rows in enumerate(np.array_split(rng.permutation(len(x)), len(x) // BATCH)):
            keys = np.array([[SEED, step, epoch, 0]], np.int64)
            scale = np.array(-0.5 * (1 - epoch / EPOCHS) / len(rows), np.float32)
            feeds = {"x": x[rows], "target": targets[rows], "keys": keys, "scale": scale}
            for name, value in feeds.items():
                binding.bind_cpu_input(name, value)
            session.run_with_iobinding(binding)
    return parameters


def fit_gate(x: NDArray[np.float32]) -> Tensors:
    prototypes = KMeans(PROTOTYPES, n_init=1, random_state=SEED).fit(x).cluster_centers_.astype(np.float32)
    return {
        "prototypes": prototypes,
        "offsets": -(prototypes**2).sum(axis=1) / 2,
        "step": np.array(STEP, np.int64),
        "brightest": np.array(16, np.float32),
        "ratio": np.array(RATE, np.float32),
    }


def classifier(constants: Tensors) -> onnx.ModelProto:
    model = begin(f"(float[batch, {PIXELS}] x) => (float[batch, {CLASSES}] logits)", constants)
    append(model, "dropped = Dropout(hidden, ratio)")
    add_output_layer(model)
    model.doc_string = "Classifies 8x8 images of digits, given as rows of 64 values from 0 to 16."
    onnx.checker.check_model(model, full_check=True)
    return model


def main(folder: Path) -> None:
    images, labels = load_digits(return_X_y=True)
    # The split of build_digits.py, so digits.csv is held out here too.
    x, held_x, y, held_y = train_test_split(
        images.astype(np.float32), labels, test_size=HELD_OUT, stratify=labels, random_state=SEED
    )
    gate = fit_gate(x)
    model = classifier({**gate, **train(gate, x, y)})
    onnx.save(model, folder / "windowed.onnx")
    (logits,) = onnxdrop.InferenceSession(model.SerializeToString()).run(None, {"x": held_x})
    print(f"{np.count_nonzero(logits.argmax(axis=1) == held_y)} of the {HELD_OUT} held-out digits are right.")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
