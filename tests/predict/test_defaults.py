"""What is likely to be wrong is put right, or refused with the way out."""

import contextlib
import json

import numpy as np
import onnx
import pytest

import onnxdrop
from onnxdrop.errors import InputError, ModelError
from tests.data.specs import put
from tests.mc.graphs import model, normal
from tests.mc.test_watching import deep
from tests.predict.models import classes_of, linear, segmenter
from tests.tasks import test_texts

X = normal(80, 3).round(3)


def rate_of(results):
    return results.metadata["settings"].get("rate")


@pytest.mark.parametrize("order", [1, -1])
def test_the_rate_is_judged_on_rows_from_all_over_the_input(order, tmp_path):
    """Empty images have no answers to lose."""
    x = np.r_[np.zeros((900, 1, 8, 8), "f"), np.float32(normal(300, 1, 8, 8) > 0.5)][::order]
    np.save(tmp_path / "x.npy", x)
    assert rate_of(onnxdrop.infer(deep(30), {"x": 0 * x}, samples=8)) is None
    assert rate_of(onnxdrop.infer(deep(30), tmp_path / "x.npy", samples=8)) < 0.1


def test_a_calibration_remembers_the_rate():
    x = np.float32(normal(40, 1, 8, 8) > 0.5)
    calibration = onnxdrop.calibrate(deep(30), {"x": x}, x[:, 0].astype(int), samples=4)
    assert rate_of(onnxdrop.infer(deep(30), {"x": 0 * x}, calibration=calibration)) == calibration.settings()["rate"]


def test_a_models_own_noise_does_not_lower_the_rate():
    body = "a = MatMul(x, w) h = Relu(a) z = MatMul(h, v) n = RandomNormalLike<scale=30.0>(z) logits = Add(z, n)"
    noisy = model(f"g (float[N,3] x) => (float[N,4] logits) {{ {body} }}", w=(3, 64), v=(64, 4))
    assert rate_of(onnxdrop.infer(noisy, {"x": X})) is None


def test_answers_that_no_rate_saves_are_an_error(monkeypatch):
    monkeypatch.setattr("onnxdrop.predict.survey.RATES", (0.09, 0.08))
    with pytest.raises(ModelError, match=r"wrecks the model's answers.*--sites"):
        onnxdrop.infer(deep(30), {"x": np.float32(normal(4, 1, 8, 8) > 0.5)}, samples=8)


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("id", range(80)),
        ("", range(80)),
        ("Unnamed: 0", range(80)),
        ("label", np.arange(80) % 2),
        ("user_id", range(7, 87)),
    ],
)
def test_an_id_or_a_label_is_not_fed_as_a_feature(name, cells, tmp_path):
    lines = [f"{name},a,b", *(f"{cell},{a},{b}" for cell, (a, b, _) in zip(cells, X, strict=True))]
    given = (linear(tmp_path, 2), put(tmp_path, "x.csv", "\n".join(lines)))
    with pytest.raises(InputError, match="--columns"):
        onnxdrop.infer(*given)
    assert len(onnxdrop.infer(*given, columns=["1:3"]).rows) == 80


def test_a_label_is_not_dropped_to_make_the_count_fit(tmp_path):
    path = linear(tmp_path, 2)
    labels = put(tmp_path, "y.csv", "\n".join(map(str, [0, *classes_of(path, X)])))
    with pytest.raises(InputError, match="which could be a label too"):
        onnxdrop.calibrate(path, {"x": X}, labels)


@pytest.mark.parametrize("harm", [lambda y: np.roll(y, 1), lambda y: 1 - y], ids=["shifted", "swapped"])
@pytest.mark.parametrize("function", [onnxdrop.calibrate, onnxdrop.evaluate])
def test_labels_that_the_model_knows_nothing_of_are_refused(function, harm, tmp_path):
    path = linear(tmp_path, 2)
    with pytest.raises(InputError, match="no better than chance"):
        function(path, {"x": X}, harm(classes_of(path, X)))


def test_a_rare_class_that_is_never_predicted_is_no_fault_of_the_labels():
    graph = "g (float[N,1] x) => (float[N,1] y) { d = Dropout(x, r) z = Sub(d, b) y = Sigmoid(z) }"
    shy, x = model(graph, r=np.float32(0.1), b=np.float32(9)), normal(400, 1)
    assert onnxdrop.calibrate(shy, {"x": x}, x[:, 0] + normal(400, seed=2) / 2 > 1.8).output == "y"


@pytest.mark.real
def test_a_second_text_is_not_left_out_and_a_cut_text_says_so(tmp_path):
    path = test_texts.save(tmp_path, "entities")
    pairs = {"query": ["who met Ada in New York", "who met"], "passage": ["Ada Love met Koln.", "in New York met Ada"]}
    with pytest.raises(InputError, match="--columns"):
        onnxdrop.infer(path, pairs, tokenizer=str(tmp_path))
    rows = onnxdrop.infer(path, {"text": pairs["query"]}, tokenizer=str(tmp_path), max_length=5).rows
    assert [row["truncated"] for row in rows] == [True, False]


@pytest.mark.real
def test_one_white_level_holds_for_all_images_and_a_calibration_keeps_it(tmp_path):
    from PIL import Image

    onnx.save(model("g (float[N,1,4,4] x) => (float[N,1,4,4] y) { y = Dropout(x) }"), path := tmp_path / "m.onnx")
    for at, level in enumerate((200, 1000, 4000)):
        Image.fromarray(np.full((4, 4), level, np.uint16)).save(tmp_path / f"{at}.png")
    results = onnxdrop.infer(path, sorted(tmp_path.glob("*.png")), image_scale=1, rate=0, task="regression")
    assert results.metadata["settings"]["image_white"] == 4095
    np.testing.assert_allclose([np.mean(row["y.mean"]) for row in results.rows], np.r_[200, 1000, 4000] / 16.06, atol=1)


@pytest.mark.real
def test_nothing_is_assumed_of_how_pixels_are_scaled(tmp_path, cli):
    from PIL import Image

    Image.new("RGB", (4, 4), "grey").save(tmp_path / "a.png")
    np.save(tmp_path / "a.npy", np.full((1, 3, 4, 4), 128, np.uint8))
    for name in ("a.png", "a.npy"):
        run = ("mc-infer", segmenter(tmp_path), tmp_path / name, "--json", "--rate", 0)
        refused = cli(*run)
        assert (refused.status, "--image-scale" in refused.err) == (1, True)
        small, large = (json.loads(cli(*run, "--image-scale", each).out)["rows"][0] for each in ("1/255", 1))
        np.testing.assert_allclose(255 * np.array(small["logits.mean"]), large["logits.mean"], 1e-4)


def test_a_map_that_may_not_cover_its_image_needs_the_users_word():
    graph = "g (float[N,3,12,12] x) => (float[N,3,10,10] logits) { d = Dropout(x, r) logits = Conv(d, k) }"
    kernel = np.zeros((3, 3, 3, 3), "f")
    kernel[:, :, 1, 1] = 5 * np.eye(3)
    unpadded, masks = model(graph, k=kernel, r=np.float32(0.1)), np.random.default_rng(0).integers(0, 3, (30, 12, 12))
    given = (unpadded, {"x": np.moveaxis(np.eye(3, dtype="f")[masks], 3, 1)}, masks)
    with pytest.raises((InputError, ModelError), match="--output-covers"):
        onnxdrop.evaluate(*given)
    assert onnxdrop.evaluate(*given, output_covers="centre").metrics["accuracy"].one_pass.value == 1


def test_unpadded_convolutions_need_it_even_where_the_sizes_divide():
    graph = "g (float[N,3,16,16] x) => (float[N,3,8,8] logits) { d = Dropout(x, r) logits = Conv(d, k) }"
    masks, kernel = np.random.default_rng(0).integers(0, 3, (30, 16, 16)), np.zeros((3, 3, 9, 9), "f")
    kernel[:, :, 4, 4] = 5 * np.eye(3)
    given = (model(graph, k=kernel, r=np.float32(0.1)), {"x": np.moveaxis(np.eye(3, dtype="f")[masks], 3, 1)}, masks)
    with pytest.raises(ModelError, match="--output-covers"):
        onnxdrop.evaluate(*given)
    assert onnxdrop.evaluate(*given, output_covers="centre").metrics["accuracy"].one_pass.value == 1


@pytest.mark.parametrize("dtype", [np.uint8, np.int64])
def test_pixels_as_integers_are_scaled_or_refused_by_every_way_in(dtype, tmp_path):
    path, x = segmenter(tmp_path), np.random.default_rng(0).integers(0, 256, (2, 3, 4, 4)).astype(dtype)
    with pytest.raises(InputError, match="--image-scale"):
        onnxdrop.infer(path, {"image": x})
    with pytest.raises(InputError, match="give floats"):
        onnxdrop.MonteCarlo(path).run({"image": x})
    wanted = onnxdrop.infer(path, {"image": np.float32(x / 255)}).rows
    assert onnxdrop.infer(path, {"image": x}, image_scale="1/255").rows == wanted


@pytest.mark.real
def test_image_files_and_arrays_share_a_calibration_but_not_an_unknown_white(tmp_path):
    from PIL import Image

    path, x = segmenter(tmp_path), np.random.default_rng(0).integers(0, 256, (20, 3, 4, 4), np.uint8)
    masks = onnxdrop.MonteCarlo(path).run_plain({"image": x / 255})["logits"].argmax(1)
    fitted = onnxdrop.calibrate(path, {"image": x}, masks, image_scale=1 / 255)
    Image.fromarray(x[0].transpose(1, 2, 0)).save(tmp_path / "a.png")
    found, wanted = (
        onnxdrop.infer(path, each, calibration=fitted).rows[0] for each in (tmp_path / "a.png", {"image": x})
    )
    np.testing.assert_allclose(found["logits.probs"], wanted["logits.probs"], atol=1e-6)
    Image.fromarray(np.full((4, 4), 3000, np.uint16)).save(tmp_path / "deep.png")
    with pytest.raises(InputError, match="--image-white"):
        onnxdrop.infer(path, tmp_path / "deep.png", calibration=fitted)
    assert onnxdrop.infer(path, tmp_path / "deep.png", calibration=fitted, image_white=4095).rows


@pytest.mark.real
def test_a_calibration_of_single_texts_refuses_pairs_and_a_name_is_no_text(tmp_path):
    path, texts = test_texts.save(tmp_path, "entities"), ["Ada Love met", "in New York", "met Koln"] * 10
    columns = {"text": texts, "author": ["Ada Love"] * 30}
    fitted = onnxdrop.calibrate(path, columns, [[1, 2, 0], [0, 3, 4], [0, 5]] * 10, tokenizer=str(tmp_path))
    with pytest.raises(InputError, match="the calibration was made on 'text'"):
        onnxdrop.infer(path, columns, calibration=fitted, columns="text,author")


@pytest.mark.parametrize(
    ("name", "is_id"), [("body_mass_index", False), ("paid", False), ("id_client", True), ("userid", True)]
)
def test_names_of_ids_are_told_from_those_of_measures(name, is_id, tmp_path):
    given = (linear(tmp_path, 2), put(tmp_path, "x.csv", f"a,{name},b\n0.5,27,1\n0.1,22,2\n0.7,27,4\n"))
    with pytest.raises(InputError, match="an id") if is_id else contextlib.nullcontext():
        assert len(onnxdrop.infer(*given).rows) == 3


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize(
    ("names", "kept"),
    [
        (["a", "b", "Total", "Average"], 2),
        (["Good"] * 700 + ["Average"] * 340, 1040),
        (["Good"] * 700 + ["Average", "Poor", "Average"], 703),
        (["Total"], 1),
    ],
)
def test_only_a_word_that_names_no_other_row_makes_a_total(names, kept, suffix, tmp_path):
    lines = ["name,a,b,c", *(f"{name},1,2,3" for name in names)]
    records = [json.dumps({"name": name, "a": 1, "b": 2, "c": 3}) for name in names]
    path = put(tmp_path, f"x{suffix}", "\n".join(lines if suffix == ".csv" else records))
    assert len(onnxdrop.infer(linear(tmp_path, 2), path, id_column="name", samples=2).rows) == kept


@pytest.mark.parametrize("harm", [lambda y: np.array([1, 0, 2, 3])[y], np.zeros_like], ids=["two swapped", "all 0"])
def test_labels_of_which_some_classes_are_wrong_are_refused(harm):
    x = normal(400, 4)
    source = model("g (float[N,4] x) => (float[N,4] logits) { logits = Dropout(x, r) }", r=np.float32(0.1))
    with pytest.raises(InputError, match="than chance"):
        onnxdrop.calibrate(source, {"x": x}, harm(x.argmax(1)))


def test_a_regressor_that_no_rate_saves_is_left_to_one_pass():
    x = np.random.default_rng(0).uniform([1990, 50], [2020, 90], (400, 2)).astype("f")
    graph = "g (float[N,2] x) => (float[N,1] y) { m = MatMul(x, w) y = Add(m, b) }"
    source, y = model(graph, w=np.float32([[3], [1]]), b=np.float32(-5870)), x @ [3, 1] - 5870 + 5 * normal(400)
    for rows in (x, x[:3]):
        with pytest.raises(ModelError, match="--method one-pass"):
            onnxdrop.infer(source, {"x": rows})
    with pytest.raises(ModelError, match="--method one-pass"):
        onnxdrop.calibrate(source, {"x": x}, y)
    assert "--method one-pass" in onnxdrop.evaluate(source, {"x": x}, y).summary
