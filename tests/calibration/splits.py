"""What the guarantees give over seeded splits of imbalanced data, for a test and for the benchmark.

Each split calibrates one pass on rows of its own, and is measured on one large set of other rows.
"""

import numpy as np
from scipy import special

import onnxdrop
from tests.calibration.examples import build

SHARES = np.array([0.8, 0.13, 0.05, 0.02])
_MEANS = np.random.default_rng(0).normal(size=(4, 6)) * 0.9
# The hidden layer holds each column's positive and negative part, so the logits are linear, and twice too large.
_SPLIT = np.c_[np.eye(6), -np.eye(6)]
_NET = """g (float[n, 6] x) => (float[n, 4] {name}) {{
    a = MatMul(x, w) h = Relu(a) d = Dropout(h, p) z = Gemm(d, v, b) {name} = {ending}(z) }}"""
_BIAS = np.log(SHARES) - (_MEANS**2).sum(axis=1) / 2
CLASSIFIER = build(
    _NET.format(name="logits", ending="Identity"), w=_SPLIT, v=2 * _SPLIT.T @ _MEANS.T, b=2 * _BIAS, p=0.1
)
MULTILABEL = build(_NET.format(name="y", ending="Sigmoid"), w=_SPLIT, v=2 * _SPLIT.T @ _MEANS.T, b=-np.arange(4), p=0.1)
SEGMENTER = build(
    "g (float[n, 3, h, w] x) => (float[n, 3, h, w] logits) { d = Dropout(x, p) logits = Add(d, b) }",
    b=np.reshape([1.5, 0, 0], (3, 1, 1)),
    p=0.1,
)
DEPTH = build("g (float[n, 1, h, w] x) => (float[n, 1, h, w] depth) { depth = Dropout(x, p) }", p=0.1)


def classes(count, seed):
    random = np.random.default_rng(seed)
    labels = random.choice(4, count, p=SHARES)
    return np.float32(_MEANS[labels] + random.normal(size=(count, 6))), labels


def label_sets(count, seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(count, 6)).astype(np.float32)
    return x, np.int64(random.random((count, 4)) < special.expit(x @ _MEANS.T - 1.3 * np.arange(4)))


def small_objects(count, seed):
    """A square of class 1 in most images, and a smaller one of class 2 in half. An image's pixels fail together."""
    random, masks = np.random.default_rng(seed), np.zeros((count, 10, 10), np.int64)
    masks[random.random(count) < 0.8, :3, :3] = 1
    masks[random.random(count) < 0.5, 8:, 8:] = 2
    noise = random.normal(0, 0.6, (count, 3, 1, 1)) + random.normal(0, 0.6, (count, 3, 10, 10))
    return np.float32(2 * np.moveaxis(np.eye(3)[masks], 3, 1) + noise), masks


def depths(count, seed):
    random = np.random.default_rng(seed)
    x = random.uniform(1, 9, (count, 1, 6, 8)).astype(np.float32)
    return x, x[:, 0] * (1 + random.normal(0, 0.05, (count, 1, 1)) + random.normal(0, 0.05, (count, 6, 8)))


def applied(calibration, model, x):
    return calibration.apply(calibration.monte_carlo(model).run({"x": x})[calibration.output])


def _split(model, draw, rows, new_rows, seed, **options):
    x, labels = draw(rows, seed)
    calibration = onnxdrop.calibrate(model, {"x": x}, labels, method="one-pass", seed=seed, **options)
    new, truth = draw(new_rows, 10**6 + seed)
    return calibration, applied(calibration, model, new), truth


def of_classes(seed):
    calibration, result, truth = _split(CLASSIFIER, classes, 2000, 10_000, seed, risk=0.05)
    found = {f"coverage of class {at}": result.prediction_set[truth == at, at].mean() for at in range(4)}
    drifted = onnxdrop.drift(CLASSIFIER, {"x": classes(500, 10**7 + seed)[0]}, calibration).drifted
    return found | {
        "risk exceeded": (result.prediction != truth)[~result.abstain].mean() > 0.05,
        "answered": 1 - result.abstain.mean(),
        "novel": result.novel.mean(),
        "drifted": drifted,
    }


def of_labels(seed):
    _, result, truth = _split(MULTILABEL, label_sets, 600, 3000, seed, recall=0.8)
    found = {f"recall of label {at}": result.prediction[truth[:, at] == 1, at].mean() for at in range(4)}
    found |= {f"coverage of label {at}": result.prediction_set[truth[:, at] == 1, at].mean() for at in range(4)}
    return found | {"recall of a row's labels": _mean_share(result.prediction, truth == 1)}


def of_masks(seed):
    _, result, truth = _split(SEGMENTER, small_objects, 100, 300, seed, recall=0.8)
    found = {f"coverage of pixels {at}": _mean_share(result.prediction_set[..., at], truth == at) for at in range(3)}
    return found | {f"recall of pixels {at}": _mean_share(result.prediction > 0, truth == at) for at in (1, 2)}


def of_depths(seed):
    _, result, truth = _split(DEPTH, depths, 80, 300, seed, task="regression")
    return {"coverage of depths": np.mean((result.lower[:, 0] <= truth) & (truth <= result.upper[:, 0]))}


def _mean_share(found, there):
    """Over the rows that hold anything."""
    hits, sizes = ((each.reshape(len(there), -1).sum(axis=1)) for each in (found & there, there))
    return np.mean(hits[sizes > 0] / sizes[sizes > 0])


def over_splits(measure, splits):
    """By figure, its mean and the standard error of that."""
    found = [measure(seed) for seed in range(splits)]
    values = {name: np.array([each[name] for each in found], float) for name in found[0]}
    return {name: (each.mean(), each.std(ddof=1) / np.sqrt(splits)) for name, each in values.items()}
