"""The models and the node test cases that the onnx package ships."""

import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxdrop
from tests.passes.graphs import checked, op_types, run

DATA = Path(onnx.__file__).parent / "backend" / "test" / "data"


def test_every_model_without_dropout_comes_back_byte_for_byte(tmp_path):
    paths = [path for path in DATA.rglob("*.onnx") if "Dropout" not in op_types(onnx.load(path))]
    assert len(paths) > 25
    for path in paths:
        onnxdrop.strip(path).save(tmp_path / "out.onnx")
        assert (tmp_path / "out.onnx").read_bytes() == path.read_bytes(), path


@pytest.mark.real
def test_every_node_case_comes_back_byte_for_byte_or_gives_its_outputs():
    from onnx.backend.test.case.node import collect_testcases

    from onnxdrop.graph.view import View

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    assert len(cases) > 1500
    stripped = []
    for case in cases:
        original = case.model.SerializeToString()
        result = onnxdrop.strip(case.model)
        if result.report.removed:
            stripped.append(case.name)
            ((inputs, expected),) = case.data_sets
            feeds = {info.name: value for info, value in zip(case.model.graph.input, inputs, strict=True)}
            for got, wanted in zip(run(checked(result.model), **feeds), expected, strict=True):
                np.testing.assert_array_equal(got, wanted)
        else:
            assert result.model.SerializeToString() == original, case.name
        # strip builds no view of a model without dropout, so the view is tried on each as well.
        View(case.model).write_back()
        assert case.model.SerializeToString() == original, case.name
    assert sorted(stripped) == sorted(case.name for case in cases if case.name.startswith("test_dropout"))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=pytest.mark.real) for name in ("bvlc_alexnet", "vgg19")] + ["squeezenet", "inception_v1"],
)
def test_the_classic_networks_lose_their_dropout(name):
    model = onnx.load(DATA / "light" / f"light_{name}.onnx")
    # Their weights are all one number, so the softmax is uniform whatever comes before: its input is compared too.
    logits = next(node.input[0] for node in model.graph.node if node.op_type == "Softmax")
    model.graph.output.append(onnx.helper.make_empty_tensor_value_info(logits))
    stripped = onnxdrop.strip(model).model
    assert "Dropout" in op_types(model)
    assert op_types(stripped) == [each for each in op_types(model) if each != "Dropout"]
    (data,) = {each.name for each in model.graph.input} - {each.name for each in model.graph.initializer}
    feeds = {data: np.random.default_rng(0).random((1, 3, 224, 224), np.float32)}
    for got, wanted in zip(run(stripped, **feeds), run(model, **feeds), strict=True):
        assert np.isfinite(wanted).all()
        np.testing.assert_array_equal(got, wanted)
