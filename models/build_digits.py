"""Train the example classifier, and write digits.onnx, digits.csv and digits-labels.csv.

    python models/build_digits.py [FOLDER]

scikit-learn supplies the data. Its MLP has no dropout, so the training loop is here.
"""

import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

Array = NDArray[np.float64]

SEED = 0
WIDTHS = (64, 128, 128, 10)
RATE = 0.25
BRIGHTEST = 16
HELD_OUT = 360
EPOCHS = 60
BATCH = 64

GRAPH = """
<ir_version: 8, opset_import: ["" : 17], producer_name: "onnxdrop">
digits (float[batch, 64] x) => (float[batch, 10] logits) {
    pixels = Div(x, brightest)
    linear1 = Gemm(pixels, weight1, bias1)
    hidden1 = Relu(linear1)
    dropped1 = Dropout(hidden1, ratio)
    linear2 = Gemm(dropped1, weight2, bias2)
    hidden2 = Relu(linear2)
    dropped2 = Dropout(hidden2, ratio)
    logits = Gemm(dropped2, weight3, bias3)
}
"""


def gradients(parameters: list[Array], x: Array, labels: NDArray[np.int64], rng: np.random.Generator) -> list[Array]:
    """The gradients of the mean cross-entropy under one dropout mask. `parameters` is weight, bias, weight, ..."""
    weights, biases = parameters[::2], parameters[1::2]
    layers = [x]
    for weight, bias in zip(weights[:-1], biases[:-1], strict=True):
        hidden = np.maximum(layers[-1] @ weight + bias, 0)
        layers.append(hidden * (rng.random(hidden.shape) >= RATE) / (1 - RATE))
    logits = layers[-1] @ weights[-1] + biases[-1]
    probs = np.exp(logits - logits.max(axis=1, keepdims=True))
    delta = (probs / probs.sum(axis=1, keepdims=True) - np.eye(WIDTHS[-1])[labels]) / len(x)
    result: list[Array] = []
    for layer, weight in zip(layers[::-1], weights[::-1], strict=True):
        result = [layer.T @ delta, delta.sum(axis=0), *result]
        # A unit is positive only where both the ReLU and the mask let it through.
        delta = delta @ weight.T * (layer > 0) / (1 - RATE)
    return result


def train(x: Array, labels: NDArray[np.int64]) -> list[Array]:
    """SGD with momentum, weight decay and a step size that falls to zero."""
    rng = np.random.default_rng(SEED)
    parameters: list[Array] = []
    for inputs, outputs in pairwise(WIDTHS):
        parameters += [rng.normal(0, np.sqrt(2 / inputs), (inputs, outputs)), np.zeros(outputs)]
    velocities = [np.zeros_like(parameter) for parameter in parameters]
    for epoch in range(EPOCHS):
        step = 0.08 * (1 - epoch / EPOCHS)
        for rows in np.array_split(rng.permutation(len(x)), len(x) // BATCH):
            slopes = gradients(parameters, x[rows], labels[rows], rng)
            for parameter, velocity, slope in zip(parameters, velocities, slopes, strict=True):
                velocity[...] = 0.9 * velocity - step * (slope + 1e-4 * parameter)
                parameter += velocity
    return parameters


def to_onnx(parameters: list[Array]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(GRAPH)
    model.doc_string = "Classifies 8x8 images of digits, given as rows of 64 values from 0 to 16."
    names = [f"{part}{layer}" for layer in range(1, len(WIDTHS)) for part in ("weight", "bias")]
    values = {"brightest": BRIGHTEST, "ratio": RATE, **dict(zip(names, parameters, strict=True))}
    for name, value in values.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value, np.float32), name))
    for node in model.graph.node:
        node.name = node.output[0]
    onnx.checker.check_model(model, full_check=True)
    return model


def main(folder: Path) -> None:
    images, labels = load_digits(return_X_y=True)
    x, held_x, y, held_y = train_test_split(images, labels, test_size=HELD_OUT, stratify=labels, random_state=SEED)
    onnx.save(to_onnx(train(x / BRIGHTEST, y)), folder / "digits.onnx")
    np.savetxt(folder / "digits.csv", held_x, fmt="%d", delimiter=",")
    np.savetxt(folder / "digits-labels.csv", held_y, fmt="%d")


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
