"""An export as a server sees it: its labels, and its silence."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxdrop
from onnxdrop.errors import InputError, OptionError
from tests.mc.graphs import INDEPENDENT, classifier, model, normal

NAMES = ["cat", "Füchse", "=1+1", " a, b", "猫"]


def served(result, feeds):
    onnx.checker.check_model(result.model, full_check=True)
    session = onnxruntime.InferenceSession(result.model.SerializeToString())
    return dict(zip([each.name for each in session.get_outputs()], session.run(None, feeds), strict=True))


def ending_in(shape, body):
    return model(
        f"g (float[n,6] x) => (float[{shape}] logits) {{ d = Dropout(x) z = MatMul(d, w) {body} }}",
        w=normal(6, 5),
        last=np.int64([2, 3]),
        first=np.int64([0]),
        second=np.int64([1]),
    )


@pytest.mark.parametrize(
    ("source", "names"),
    [
        (classifier(), NAMES),
        (classifier(classes=1), NAMES[:2]),
        (ending_in("n,5,1,1", "u = Unsqueeze(z, last) logits = Softmax<axis=1>(u)"), NAMES),
        (ending_in("n,2,5", "u = Unsqueeze(z, second) v = Neg(u) logits = Concat<axis=1>(u, v)"), NAMES),
        (ending_in("2,n,5", "u = Unsqueeze(z, first) v = Neg(u) logits = Concat<axis=0>(u, v)"), NAMES),
    ],
)
def test_the_label_is_that_of_a_live_run(source, names, tmp_path):
    feeds = {"x": normal(9, 6)}
    onnxdrop.infer(source, feeds, class_names=names, output=tmp_path / "r.npz")
    result = onnxdrop.mc_export(source, class_names=names, portable=True)
    assert result.report.outputs[-1] == "logits.label"
    assert served(result, feeds)["logits.label"].tolist() == np.load(tmp_path / "r.npz")["logits.label"].tolist()


def test_a_calibration_brings_its_names_and_its_prediction():
    x = normal(400, 6)
    labels = np.minimum(onnxdrop.MonteCarlo(classifier()).run({"x": x})["logits"].prediction, 3)
    labels[:40] = 4
    calibration = onnxdrop.calibrate(classifier(), {"x": x}, labels, class_names=NAMES, samples=4)
    found = served(calibration.mc_export(classifier(), portable=True), {"x": x})
    assert found["logits.label"].tolist() == [NAMES[at] for at in found["logits.prediction"]]
    rows = onnxdrop.infer(classifier(), {"x": x}, calibration=calibration).rows
    assert found["logits.label"].tolist() == [row["logits.label"] for row in rows]


def test_the_metadata_names_the_classes_where_no_label_does():
    result = onnxdrop.mc_export(classifier(), task="multilabel", class_names=NAMES)
    assert "logits.label" not in result.report.outputs
    assert {each.key: json.loads(each.value) for each in result.model.metadata_props} == {"onnxdrop.class_names": NAMES}


def test_what_does_not_fit_is_refused():
    with pytest.raises(InputError, match="2 names"):
        onnxdrop.mc_export(classifier(), class_names=["a", "b"])
    with pytest.raises(InputError, match="images need an input"):
        onnxdrop.mc_export(classifier(), with_preprocessing=True)
    with pytest.raises(OptionError, match="--image-scale has no effect without --with-preprocessing"):
        onnxdrop.mc_export(classifier(), image_scale=1)


def load_log(exported, portable, capfd):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 2
    capfd.readouterr()
    (onnxruntime if portable else onnxdrop).InferenceSession(exported.SerializeToString(), options)
    return capfd.readouterr().err


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("name", INDEPENDENT)
def test_an_export_loads_without_a_warning(name, portable, capfd):
    assert load_log(onnxdrop.mc_export(INDEPENDENT[name][0], portable=portable).model, portable, capfd) == ""


def test_weights_that_an_exporter_listed_as_inputs_draw_no_warning(capfd):
    source = classifier()
    source.graph.input.extend(
        onnx.helper.make_tensor_value_info(each.name, each.data_type, each.dims) for each in source.graph.initializer
    )
    assert "appears in graph inputs" in load_log(source, True, capfd)
    assert load_log(onnxdrop.mc_export(source).model, False, capfd) == ""


def test_equal_weights_that_an_exporter_merged_draw_no_warning(capfd):
    body = "c = Identity(b) d = Dropout(x) e = Add(d, b) f = Relu(e) logits = Add(f, c)"
    source = model(f"g (float[n,6] x) => (float[n,6] logits) {{ {body} }}", b=normal(6))
    assert load_log(onnxdrop.mc_export(source).model, False, capfd) == ""
