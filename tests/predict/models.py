"""Small models with every kind of output, and ways to read result files."""

import csv
import json
from pathlib import Path

import numpy as np
import onnx

import onnxdrop
from tests.passes.graphs import parse

MODELS = Path(__file__).parents[2] / "models"
DIGITS, DIGIT_ROWS, DIGIT_LABELS = (MODELS / name for name in ("digits.onnx", "digits.csv", "digits-labels.csv"))


def save_model(folder, signature, body, **weights):
    """`weights` gives the shape of each random initializer. `r` is a dropout rate."""
    model = parse(f"{signature} <float r = {{0.3}}> {{ {body} }}", check=False)
    generator = np.random.default_rng(0)
    for name, shape in weights.items():
        values = generator.standard_normal(shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, folder / "model.onnx")
    return folder / "model.onnx"


def linear(folder, width, output="logits", batch="n"):
    """x [batch, 3] to `width` values."""
    signature = f"(float[{batch}, 3] x) => (float[{batch}, {width}] {output})"
    return save_model(folder, signature, f"d = Dropout(x, r) {output} = MatMul(d, w)", w=(3, width))


def classes_of(model, x, output="logits"):
    """Labels that the model mostly gets right."""
    labels = onnxdrop.MonteCarlo(model).run_plain({"x": x})[output].argmax(1)
    labels[::10] = labels[0]
    return labels


def tagger(folder, output="logits"):
    """Token ids below 64 to 3 values for each token."""
    signature = f"(int64[batch, length] input_ids) => (float[batch, length, 3] {output})"
    body = f"e = Gather(table, input_ids) d = Dropout(e, r) {output} = MatMul(d, w)"
    return save_model(folder, signature, body, table=(64, 8), w=(8, 3))


def segmenter(folder):
    """An image to 4 classes for each pixel."""
    signature = "(float[batch, 3, h, w] image) => (float[batch, 4, h, w] logits)"
    return save_model(folder, signature, "d = Dropout(image, r) logits = Conv(d, k)", k=(4, 3, 1, 1))


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_rows(path):
    """A result file of any format, as a dictionary for each row."""
    if path.suffix == ".parquet":
        from pyarrow import parquet

        return parquet.read_table(path).to_pylist()
    if path.suffix == ".npz":
        with np.load(path, allow_pickle=False) as stored:
            columns = {name: stored[name].tolist() for name in stored if name != "metadata"}
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if path.suffix == ".json":
        return json.loads(path.read_text())["rows"]
    return read_lines(path) if path.suffix == ".jsonl" else read_csv(path)
