"""`--sites trained` on eval exports, against the dropout that PyTorch applies in train mode."""

import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from onnx import helper, parser
from onnxruntime.quantization import quantize_dynamic

import onnxdrop
from onnxdrop.errors import OptionError
from tests import published, real_models, trained_models
from tests.trained_models import FAMILIES

# The pattern of `marked_by_pytorch`.
_MARK = """
    <ir_version: 8, opset_import: ["": 17]> g () => () {
        sizes# = Shape <start = -1> (X) size# = Squeeze (sizes#) width# = Cast <to = 1> (size#)
        zero# = Constant <value_float = 0.0> () one# = Constant <value_float = 1.0> ()
        steps# = Range (zero#, width#, one#) waves# = Cos (steps#)
        rate# = Constant <value_float = RATE> () scaled# = Mul (waves#, rate#) mark# = Add (scaled#, one#)
        Y = Mul (X, mark#)
    }"""


def marked_by_onnxdrop(folder, inputs):
    enabled = onnxdrop.enable(folder, inputs="keys")
    assert enabled.report.notices == ()
    model, sites, rates = enabled.model, {site.name: site for site in enabled.report.sites}, []
    nodes = []
    for node in model.graph.node:
        if node.domain != "ai.onnxdrop":
            nodes.append(node)
            continue
        site = sites[node.output[0]]
        shared = next((each.ints for each in node.attribute if each.name == "shared_axes"), [])
        assert list(shared) in ([[1, 2], [1, 2, 3]] if site.kind.endswith("path") else [[]])
        rates.append(-site.rate if shared else site.rate)
        text = _MARK.replace("#", f"_{site.site}").replace("RATE", repr(rates[-1]))
        for each in parser.parse_model(text).graph.node:
            each.input[:] = [node.input[0] if name == "X" else name for name in each.input]
            each.output[:] = [node.output[0] if name == "Y" else name for name in each.output]
            nodes.append(each)
    kept = [value for value in model.graph.input if value.name in inputs]
    model.graph.CopyFrom(helper.make_graph(nodes, "g", kept, model.graph.output, model.graph.initializer))
    return run(model.SerializeToString(), inputs), rates


def run(model, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, inputs)[0]


def assert_same_dropout(folder, inputs, theirs, their_rates):
    ours, our_rates = marked_by_onnxdrop(folder, inputs)
    assert Counter(np.round(our_rates, 5).tolist()) == Counter(np.round(their_rates, 5).tolist())
    effect = np.abs(theirs - run(folder / "model.onnx", inputs)).max()
    assert np.abs(ours - theirs).max() < 1e-3 * effect


OTHER_EXPORTS = [
    ("roberta", "dynamo", "sdpa"),
    ("t5", "dynamo", "eager"),
    ("beit", "dynamo", "eager"),
    ("whisper", "dynamo", "eager"),
    ("bart", "torchscript", "sdpa"),
    ("wav2vec2", "torchscript", "sdpa"),
]


@pytest.mark.parametrize(
    ("name", "exporter", "attention"),
    [*((name, "torchscript", "eager") for name in FAMILIES if name != "whisper"), *OTHER_EXPORTS],
)
def test_count_place_and_rate_are_pytorchs(name, exporter, attention):
    folder, inputs = trained_models.folder_of(name, exporter, attention), trained_models.inputs_of(name)
    assert_same_dropout(folder, inputs, *trained_models.marked_by_pytorch(trained_models.module_of(name), inputs))


def test_timm(tmp_path):
    code = "import sys; sys.path.insert(0, sys.argv[1]); from tests.trained_models import write_timm_folders as write"
    published.with_timm(f"{code}; write(sys.argv[2])", Path(__file__).parents[2], tmp_path)
    for name in trained_models.TIMM:
        with np.load(tmp_path / name / "marked.npz") as marked:
            assert_same_dropout(tmp_path / name, trained_models.inputs_of("vit"), *marked.values())


@pytest.mark.parametrize("name", ["roberta", "t5", "t5-encoder", "wav2vec2"])
def test_quantising_keeps_the_sites(name, tmp_path):
    folder = trained_models.folder_of(name)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    quantize_dynamic(tmp_path / "model.onnx", tmp_path / "model_quantized.onnx", op_types_to_quantize=["MatMul"])
    plain, quantised = (onnxdrop.enable(path).report for path in (folder, tmp_path / "model_quantized.onnx"))
    assert sorted((s.kind, s.rate) for s in quantised.sites) == sorted((s.kind, s.rate) for s in plain.sites)
    assert quantised.notices == ()


@pytest.mark.parametrize("name", ["t5-first-word", "t5-encoder", "detr", "beit"])
def test_fixed_queries_a_returned_site_and_stochastic_depth_are_sampled_by_row(name):
    inputs = trained_models.inputs_of(name)
    sampler = onnxdrop.MonteCarlo(trained_models.folder_of(name), 8, task="regression")
    together = sampler.run(inputs, keep_samples=True)["y"].samples
    alone = sampler.run({key: values[1:] for key, values in inputs.items()}, keep_samples=True)["y"].samples
    np.testing.assert_allclose(alone[:, 0], together[:, 1], atol=1e-4)
    assert together.std(0).min() > 0
    assert not sampler.notices


def test_whispers_own_file_needs_a_rate():
    decoder = real_models.whisper_decoder()
    hf_hub_download(real_models.WHISPER, "config.json")
    with pytest.raises(OptionError, match="trained without dropout"):
        onnxdrop.enable(decoder)
    assert onnxdrop.enable(decoder, rate=0.02).report.notices == ()
