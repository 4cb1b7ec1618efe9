"""The sites found in eval exports, against where the same models' training exports have Dropout."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper, numpy_helper
from onnxruntime import quantization
from onnxruntime.transformers import float16, optimizer

import onnxdrop
from onnxdrop import model_io
from onnxdrop.passes.sites import choose_sites, survey_sites
from tests import real_models, torch_export
from tests.real_models import shrunken

BLOCKS = "embedding,attention,attention-out,ffn"
DISTILBERT = "attention=0.1,ffn=0.1,embedding=0.1,head=0.2"


def example(session):
    rng = np.random.default_rng(0)
    ids = rng.integers(1, 64, (1, 6))
    known = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    return {
        each.name: known[each.name] if each.name in known else rng.normal(size=[1, *each.shape[1:]]).astype("f")
        for each in session.get_inputs()
        if each.name != "onnxdrop.keys"
    }


def run(loaded):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 3
    options.add_session_config_entry("session.disable_prepacking", "1")
    data, folder = loaded.for_runtime()
    if folder:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(folder))
    session = ort.InferenceSession(data, options, ["CPUExecutionProvider"])
    return session.run(None, example(session))[0]


def marked(loaded, places):
    """The output when the nth place gets a mark of its own: times one number, plus another.

    Two models then agree only if their places are the same, in the same order, and have the same readers.
    """
    loaded = loaded.copy()
    graph = loaded.proto.graph
    for index, (tensor, consumers) in enumerate(places):
        scale, shift, scaled, result = (f"mark{index}.{name}" for name in ("scale", "shift", "scaled", "result"))
        for node in graph.node:
            if node.output[0] in consumers:
                node.input[:] = [result if name == tensor else name for name in node.input]
        for name, value in ((scale, 0.8 + 0.4 * (index * 0.618 % 1)), (shift, 0.002)):
            graph.initializer.append(numpy_helper.from_array(np.array(value, np.float32), name))
        graph.node.append(helper.make_node("Mul", [tensor, scale], [scaled]))
        graph.node.append(helper.make_node("Add", [scaled, shift], [result]))
    return run(loaded)


def trained_with(path):
    """The training export with its Dropouts off, and where they are."""
    loaded = model_io.load(path).copy()
    nodes = loaded.proto.graph.node
    places = []
    for node in nodes:
        if node.op_type == "Dropout":
            del node.input[1:]
            places.append((node.output[0], {each.output[0] for each in nodes if node.output[0] in each.input}))
    return loaded, places


def assert_same_places(evaluation, training, spec, count):
    loaded = model_io.load(evaluation)
    sites = [(site.tensor, site.consumers) for site in choose_sites(loaded.proto, spec, None, False).sites]
    reference, places = trained_with(training)
    assert len(sites) == len(places) == count
    wanted = marked(reference, places)
    effect = np.linalg.norm(wanted - run(reference))
    assert np.linalg.norm(marked(loaded, sites) - wanted) < 1e-3 * effect


@pytest.mark.parametrize("exporter", torch_export.EXPORTERS)
def test_distilbert_has_the_14_places_of_its_training_export(exporter):
    assert_same_places(real_models.distilbert("eval", exporter), real_models.distilbert("train"), DISTILBERT, 14)


def test_minilm():
    assert_same_places(real_models.minilm(), real_models.minilm_train(), "auto", 19)


def test_quantising_minilm_moves_no_site():
    plain, quantized = (survey_sites(model_io.load(real_models.minilm(q)).proto, False) for q in (False, True))
    assert [(s.kind, s.tensor, s.block) for s in quantized.sites] == [(s.kind, s.tensor, s.block) for s in plain.sites]


def test_distilgpt2():
    assert_same_places(real_models.distilgpt2(), real_models.distilgpt2("train"), "auto", 19)


def test_vit():
    assert_same_places(real_models.vit(), real_models.vit("train"), "auto", 37)


@pytest.mark.parametrize(
    ("family", "exporter", "opset", "spec", "count"),
    [
        ("bert", "torchscript", 11, BLOCKS, 7),
        ("gpt2", "dynamo", None, "auto", 7),
        ("vit", "dynamo", None, "auto", 7),
        ("llama", "torchscript", None, "attention", 2),
        ("neox", "torchscript", None, "auto", 7),
        ("bart", "torchscript", None, f"{BLOCKS},hidden", 22),
        ("segformer", "torchscript", None, "attention,attention-out,hidden,ffn", 16),
    ],
)
def test_other_families_and_exporters(family, exporter, opset, spec, count):
    assert_same_places(shrunken(family, "eval", exporter, opset), shrunken(family, "train"), spec, count)


def kinds(model):
    return Counter(site.kind for site in survey_sites(model_io.load(model).proto, False).sites)


TWO_BLOCKS = {"embedding": 1, "attention": 2, "attention-out": 2, "hidden": 2, "ffn": 2}


@pytest.mark.parametrize(
    ("family", "wanted"),
    [
        ("t5", TWO_BLOCKS),
        ("llama", {**TWO_BLOCKS, "head": 1}),
        ("electra", {**TWO_BLOCKS, "hidden": 3, "head": 1}),
        ("swin", {"embedding": 1, "attention": 3, "attention-out": 3, "hidden": 3, "ffn": 3, "head": 1}),
        ("convnext", {"hidden": 2, "ffn": 2, "head": 1}),
        ("resnet", {"conv": 10, "head": 1}),
    ],
)
def test_counts(family, wanted):
    assert kinds(shrunken(family)) == wanted


def test_resnet50_has_its_stem_and_16_units():
    sites = survey_sites(model_io.load(real_models.resnet50()).proto, False).sites
    assert Counter(site.block for site in sites) == {0: 1, **dict.fromkeys(range(1, 17), 3), None: 1}


def assert_samples(model, spec):
    """Rate 0 changes little: an inserted node can stop a fusion of integer or float16 operators."""
    plain = run(model_io.load(model))
    outputs = []
    for rate in (0, 0.3):
        enabled = onnxdrop.enable(model, sites=spec, rate=rate, inputs="keys").model
        session = onnxdrop.InferenceSession(enabled.SerializeToString())
        feeds = example(session)
        # One sample of a quantised output can be clipped to just the plain values.
        outputs.append([session.run(None, feeds | {"onnxdrop.keys": np.array([[0, 0, n, 0]])})[0] for n in range(6)])
    idle, live = (np.linalg.norm(each - plain) for each in outputs)
    assert idle < 0.1 * live < np.inf


def test_float16():
    model = float16.convert_float_to_float16(onnx.load(shrunken("bert")), keep_io_types=True)
    assert kinds(model) == TWO_BLOCKS
    assert_samples(model, f"{BLOCKS},hidden")


@pytest.mark.parametrize("family", ["vit", "resnet"])
@pytest.mark.parametrize("form", quantization.QuantFormat)
def test_static_quantisation(family, form, tmp_path):
    class Reader(quantization.CalibrationDataReader):
        batches = iter([example(ort.InferenceSession(shrunken(family), providers=["CPUExecutionProvider"]))])

        def get_next(self):
            return next(self.batches, None)

    path = tmp_path / "quantized.onnx"
    # The quantiser writes beside its input.
    onnx.save(onnx.load(shrunken(family)), tmp_path / "float.onnx")
    quantization.quantize_static(
        tmp_path / "float.onnx", path, Reader(), form, activation_type=quantization.QuantType.QUInt8
    )
    wanted = kinds(shrunken(family))
    assert kinds(path) == wanted
    assert_samples(path, ",".join(wanted))


def test_fused_minilm_keeps_all_but_its_attention_sites():
    model = optimizer.optimize_model(str(real_models.minilm()), "bert", 12, 384, opt_level=0).model
    assert kinds(model) == {"embedding": 1, "attention-out": 6, "hidden": 6, "ffn": 6}
    assert any("hides 6 attention sites" in notice for notice in choose_sites(model, None, None, False).notices)
    assert_samples(model, "auto")
