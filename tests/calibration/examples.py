"""Small models with labelled rows that they were not trained on, for tests and benchmarks."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import onnx.parser

import onnxdrop
from onnxdrop.fits.fit import Raw
from onnxdrop.fits.tables import centers
from onnxdrop.tasks.classification import Classification

MODELS = Path(__file__).parents[2] / "models"

DIABETES = """diabetes (float[batch, 10] x) => (float[batch, 1] progression) {
    a = Gemm(x, w1, b1)
    b = Relu(a)
    c = Gemm(b, w2, b2)
    d = Relu(c)
    progression = Gemm(d, w3, b3)
}"""


def build(graph, **weights):
    """A model from a graph's text and its weights."""
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["" : 17]>' + graph)
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value, np.float32), name))
    return model


def digits():
    """The example classifier, which has dropout."""
    table, labels = MODELS / "digits.csv", MODELS / "digits-labels.csv"
    x, y = np.loadtxt(table, np.float32, delimiter=","), np.loadtxt(labels, np.int64)
    return SimpleNamespace(model=MODELS / "digits.onnx", table=table, labels=labels, x=x, y=y)


def diabetes():
    """A regressor without dropout, which scikit-learn trains on 142 rows, and the other 300 rows."""
    from sklearn.datasets import load_diabetes
    from sklearn.neural_network import MLPRegressor

    x, y = load_diabetes(return_X_y=True)
    x = (x / x.std(axis=0)).astype(np.float32)
    net = MLPRegressor(hidden_layer_sizes=(32, 16), alpha=3, learning_rate_init=0.01, tol=1e-3, random_state=0)
    net.fit(x[:142], (y[:142] - 150) / 75)
    (w1, w2, w3), (b1, b2, b3) = net.coefs_, net.intercepts_
    model = build(DIABETES, w1=w1, w2=w2, w3=75 * w3, b1=b1, b2=b2, b3=75 * b3 + 150)
    return SimpleNamespace(model=model, x=x[142:], y=y[142:])


def coverages(data, asked, seed, **options):
    """Calibrate on 200 random rows, and measure on the others what each coverage in `asked` gives."""
    first, second = np.split(np.random.default_rng(seed).permutation(len(data.y)), [200])
    calibration = onnxdrop.calibrate(data.model, {"x": data.x[first]}, data.y[first], seed=seed, **options)
    estimate = calibration.monte_carlo(data.model, seed=seed).run({"x": data.x[second]})[calibration.output]
    results, truth = [calibration.apply(estimate, coverage=coverage) for coverage in asked], data.y[second]
    if estimate.task == "classification":
        return [result.prediction_set[np.arange(len(truth)), truth].mean() for result in results]
    return [np.mean((result.lower[:, 0] <= truth) & (truth <= result.upper[:, 0])) for result in results]


def one_pass(logits):
    return Raw(centers(logits, Classification("logits")), np.zeros((len(logits), 1)))


def segmenter(ending="logits = Identity(scores)", shape="batch, 3, height, width", **weights):
    """Its input's three channels are the scores of three classes, so a test decides what it gets wrong."""
    inputs, outputs = "float[batch, 3, rows, columns] x", f"float[{shape}] logits"
    return build(f"net ({inputs}) => ({outputs}) {{ scores = Dropout(x, ratio)\n {ending} }}", ratio=0.1, **weights)


def scenes(count, seed=0, size=(8, 12)):
    """Inputs for `segmenter` and their masks. An image's pixels share most of their noise, and so fail together."""
    random = np.random.default_rng(seed)
    masks = random.integers(0, 3, (count, size[0] // 4, size[1] // 4)).repeat(4, 1).repeat(4, 2)
    noise = random.normal(0, 1.2, (count, 3, 1, 1)) + random.normal(0, 0.4, (count, 3, *size))
    return (2 * np.moveaxis(np.eye(3)[masks], 3, 1) + noise).astype(np.float32), masks
