"""A model and rows for each task, and the same dropout in standard operators for the hand-written code."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

import onnxdrop
from benchmarks.monte_carlo.speed import DIGITS
from onnxdrop import schema
from onnxdrop.graph import flow
from onnxdrop.graph.facts import attribute
from tests import gallery, real_models

SENTENCES = (
    "Mary Shelley began Frankenstein in Geneva in 1816.",
    "Lord Byron had proposed that each guest write a ghost story.",
    "The novel came out in London two years later, without her name.",
    "John Polidori wrote The Vampyre in the same house.",
)


@dataclass
class Job:
    """`columns` holds many rows. `options` are onnxdrop's."""

    about: str
    model: Path
    columns: dict[str, Any]
    options: dict[str, Any] = field(default_factory=dict)

    def first(self, count: int | None) -> dict[str, Any]:
        return {name: values[:count] for name, values in self.columns.items()}

    @cached_property
    def tokenizer(self) -> str | None:
        from huggingface_hub import hf_hub_download

        name = self.options.get("tokenizer")
        return name and hf_hub_download(_VOCABULARIES.get(name, name), "tokenizer.json")

    @cached_property
    def offline(self) -> dict[str, Any]:
        """Options that name the same files on this machine, for a cluster that reaches no other."""
        from huggingface_hub import hf_hub_download

        if not self.tokenizer:
            return {}
        names = {"class_names": hf_hub_download(real_models.NER, "config.json")} if "text" in self.columns else {}
        return {"tokenizer": self.tokenizer, **names}


# The checkpoint has no tokenizer.json, but uses the vocabulary of the model that it was tuned from.
_VOCABULARIES = {real_models.NER: "google-bert/bert-base-cased"}


def with_standard_dropout(job: Job, path: Path) -> Path:
    """The model with a live standard Dropout wherever onnxdrop has its own."""
    chosen = {name: value for name, value in job.options.items() if name in ("sites", "rate")}
    model = onnxdrop.enable(job.model, **chosen).model
    tape = flow.Tape(model, model.graph.node, "peer")
    for node in model.graph.node:
        if not flow.is_keyed(node):
            tape.nodes.append(node)
            continue
        x, on = node.input[0], tape.constant(True, np.bool_)
        if shared := attribute(node, schema.SHARED_AXES):
            kept = tape.op("Gather", tape.op("Shape", x), tape.constant(range(min(shared))))
            shape = tape.op("Concat", kept, tape.constant([1] * len(shared)), axis=0)
            ones = tape.op("ConstantOfShape", shape, value=numpy_helper.from_array(np.ones(1, np.float32)))
            tape.op("Mul", x, tape.op("Dropout", ones, node.input[1], on), output=node.output[0])
        else:
            tape.op("Dropout", x, node.input[1], on, output=node.output[0])
    ends = [value for value in model.graph.output if value.type.tensor_type.elem_type == TensorProto.FLOAT]
    stored = {tensor.name for tensor in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in stored]
    onnx.save(flow.assemble(model, flow.needed(tape.nodes, [value.name for value in ends]), inputs, ends), path)
    return path


def _digits() -> np.ndarray:
    return np.resize(np.loadtxt(DIGITS.with_suffix(".csv"), np.float32, delimiter=","), (20_000, 64))


def _pipeline(folder: Path) -> Job:
    from skl2onnx import to_onnx
    from sklearn import datasets, impute, neural_network, pipeline, preprocessing

    x, y = datasets.load_wine(return_X_y=True)
    net = neural_network.MLPClassifier((64, 32), random_state=0)
    with warnings.catch_warnings(action="ignore"):
        fitted = pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler(), net).fit(x, y)
    onnx.save(to_onnx(fitted, np.float32(x[:1]), options={"zipmap": False}), path := folder / "pipeline.onnx")
    return Job("scikit-learn's imputer, scaler and MLP", path, {"X": np.resize(np.float32(x), (20_000, 13))})


def _dense(folder: Path, width: int) -> Job:
    generator = np.random.default_rng(0)
    model = onnx.parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 18]> g (float[n, 100] x) => (float[n, {width}] y) <float rate = {{0.2}}>
        {{ a = MatMul(x, w0) b = Relu(a) c = Dropout(b, rate) d = MatMul(c, w1) e = Relu(d) f = Dropout(e, rate)
        y = MatMul(f, w2) }}"""
    )
    for at, shape in enumerate([(100, 256), (256, 256), (256, width)]):
        model.graph.initializer.append(numpy_helper.from_array(generator.standard_normal(shape, "f") / 12, f"w{at}"))
    onnx.save(model, path := folder / f"dense-{width}.onnx")
    return Job(f"a dense net, 100-256-256-{width}", path, {"x": generator.standard_normal((4000, 100), "f")})


def _segmentation(_: Path) -> Job:
    images = np.random.default_rng(0).random((64, 1, 32, 32), np.float32)
    return Job("a small U-Net, 32 by 32", real_models.unet(), {"image": images}, {"sites": "conv", "rate": 0.1})


def _entities(_: Path) -> Job:
    options = {"tokenizer": real_models.NER, "sites": "ffn"}
    return Job("BERT, short texts", real_models.ner(), {"text": list(SENTENCES)}, options)


def _answers(_: Path) -> Job:
    columns = {"question": ["Who wrote it?"] * len(SENTENCES), "context": list(SENTENCES)}
    return Job(
        "DistilBERT, short texts", real_models.squad(), columns, {"tokenizer": real_models.SQUAD, "sites": "ffn"}
    )


def _boxes(_: Path) -> Job:
    photo = gallery.photo(320)
    return Job(
        "YOLOv8n, 320 by 320", gallery.fetch("320n.onnx"), {"images": np.concatenate([photo, photo[..., ::-1]] * 2)}
    )


JOBS: dict[str, Callable[[Path], Job]] = {
    "classification": lambda _: Job("the digits", DIGITS, {"x": _digits()}),
    "probabilities": _pipeline,
    "multilabel": lambda folder: _dense(folder, 20),
    "regression": lambda folder: _dense(folder, 1),
    "embedding": lambda folder: _dense(folder, 128),
    "segmentation": _segmentation,
    "entities": _entities,
    "answers": _answers,
    "boxes": _boxes,
}
