"""What a model states, and what is not believed of it. tests/real/test_cards.py has published models."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxdrop
from onnxdrop import model_io
from onnxdrop.card import config_of, stated_card
from onnxdrop.errors import ModelError
from tests.card.folders import CLASSIFIER, IDS, WORDS, image_model, text_model, write
from tests.predict.models import save_model

NAMES = list(CLASSIFIER["id2label"].values())
PIXELS = np.random.default_rng(0).integers(0, 256, (4, 3, 8, 8), np.uint8)
PROCESSOR = {"image_processor_type": "ViTImageProcessor", "size": 8, "image_mean": 0.4, "image_std": 0.3}


def card(model):
    return stated_card(model_io.load(model))


def with_metadata(path, entries):
    model = onnx.load(path)
    onnx.helper.set_model_props(model, entries)
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("inner", ["", "onnx"])
def test_a_file_and_its_folder_get_the_labels_with_no_notice(tmp_path, inner):
    file = text_model(write(tmp_path, config=CLASSIFIER) / inner)
    for model in (tmp_path, file, pickle.loads(pickle.dumps(onnxdrop.MonteCarlo(file)))):
        results = onnxdrop.infer(model, IDS)
        assert results.notices == ()
        assert [row["out.label"] for row in results.rows] == [NAMES[row["out.prediction"]] for row in results.rows]


def test_flags_override_the_card(tmp_path):
    text_model(write(tmp_path, config=CLASSIFIER))
    assert {row["out.label"] for row in onnxdrop.infer(tmp_path, IDS, class_names="a,b,c").rows} <= set("abc")
    for options in ({"task": "regression"}, {"outputs": "p"}, {"outputs": "p", "task": "classification"}):
        assert not any("label" in name for name in onnxdrop.infer(tmp_path, IDS, **options).rows[0])
        assert not any("label" in name for name in onnxdrop.mc_export(tmp_path, **options).report.outputs)


@pytest.mark.parametrize(
    ("changes", "width", "task"),
    [
        ({"problem_type": "multi_label_classification"}, 3, "multilabel"),
        ({"problem_type": "regression"}, 3, "regression"),
        ({"id2label": None}, 2, "classification"),
        ({"id2label": {"0": "LABEL_0"}}, 1, "classification"),
        ({"id2label": {"0": "LABEL_0"}, "sbert_ce_default_activation_function": "torch.nn.Identity"}, 1, "regression"),
        (
            {
                "id2label": {"0": "a"},
                "problem_type": "regression",
                "sentence_transformers": {"activation_fn": "Sigmoid"},
            },
            1,
            "classification",
        ),
    ],
)
def test_the_config_says_what_an_output_holds_live_and_exported(tmp_path, changes, width, task):
    text_model(write(tmp_path, config=CLASSIFIER | changes), width)
    results = onnxdrop.infer(tmp_path, IDS)
    assert (results.metadata["tasks"], results.notices) == ({"out": task}, ())
    assert ("out.probs" in onnxdrop.mc_export(tmp_path).report.outputs) == (task != "regression")


def test_a_tagger_that_is_given_ids_gives_each_tokens_label(tmp_path):
    config = {"architectures": ["OwnForTokenClassification"], "id2label": {"0": "O", "1": "B-X", "2": "I-X"}}
    text_model(write(tmp_path, config=config), pooled=False)
    assert card(tmp_path).task == "entities"
    assert set(onnxdrop.infer(tmp_path, IDS).rows[0]["out.label"]) <= {"O", "B-X", "I-X"}
    assert len(onnxdrop.select(tmp_path, IDS, 2).rows) == 2


@pytest.mark.parametrize(
    "config",
    [
        CLASSIFIER | {"hidden_size": 768},
        CLASSIFIER | {"vocab_size": 30522},
        {"model_type": "vit", "num_channels": 3, "hidden_size": 8, "id2label": CLASSIFIER["id2label"]},
        {"port": 80, "id2label": CLASSIFIER["id2label"]},
        [1, 2],
    ],
)
def test_another_models_config_changes_nothing(tmp_path, config):
    alone = onnxdrop.infer(text_model(tmp_path), IDS)
    write(tmp_path, config=config)
    assert config_of(model_io.load(tmp_path)) == {}
    assert onnxdrop.infer(tmp_path, IDS) == alone


def test_the_names_of_another_head_are_left_out(tmp_path):
    text_model(write(tmp_path, config=CLASSIFIER), width=4, output="logits")
    assert "logits.label" not in onnxdrop.infer(tmp_path, IDS).rows[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_config_is_read_however_it_was_saved(tmp_path, encoding):
    text = json.dumps(CLASSIFIER | {"id2label": {"0": "né", "1": "b ", "2": "c"}}, ensure_ascii=False, indent=1)
    (text_model(tmp_path).parent / "config.json").write_text(text + " \n\n", encoding, newline="\r\n")
    assert card(tmp_path).class_names == ["né", "b", "c"]


def test_a_broken_config_is_an_error_unless_it_is_some_other_programs(tmp_path):
    file = text_model(tmp_path).parent / "config.json"
    file.write_text("{port: 80} // of a server")
    assert card(tmp_path).class_names is None
    file.write_text(json.dumps(CLASSIFIER)[:-9])
    with pytest.raises(ModelError, match=r"config\.json .* not valid JSON"):
        card(tmp_path)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "mean", "a.Pooling", "1_Pooling"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["0", "type", "path"]), inner),
    max_leaves=4,
)
KEYS = [*CLASSIFIER, "problem_type", "pretrained_cfg", "label_names", "label_descriptions", "hidden_sizes"]


@given(st.dictionaries(st.sampled_from(KEYS), JSON), JSON)
def test_no_value_in_a_config_breaks_the_card(tmp_path_factory, changes, modules):
    folder = write(tmp_path_factory.getbasetemp() / "any", config=CLASSIFIER | changes, modules=modules)
    names = card(text_model(folder)).class_names
    assert names is None or len(names) == 3


def test_a_calibration_of_a_release_gives_what_it_gave_among_new_neighbours(tmp_path):
    released = Path(__file__).parents[1] / "released" / "51d25f8"
    shutil.copy(released / "classifier.onnx", tmp_path)
    compared = 0
    for calibration in sorted((released / "calibrations").glob("*.json")):
        stored = json.loads(calibration.read_text())
        if stored["model_hash"] == model_io.load(tmp_path).sha256():
            names = dict(enumerate(f"class{at}" for at in range(stored["columns"])))
            write(tmp_path, config={"model_type": "own", "id2label": names})
            assert card(tmp_path).class_names
            models = (tmp_path, released / "classifier.onnx")
            among, alone = (onnxdrop.infer(each, released / "rows.npy", calibration=calibration) for each in models)
            assert among.rows == alone.rows
            compared += "class_names" not in stored
    assert compared


def means(model, pixels, **options):
    return np.array(
        [row["out.mean"] for row in onnxdrop.infer(model, {"image": pixels}, task="regression", **options).rows]
    )


@pytest.mark.parametrize(
    ("stated", "scaled"),
    [
        ("NominalRange_0_255", PIXELS * 1.0),
        ("Normalized_0_1", PIXELS / 255),
        ("NORMALIZED_1_1", PIXELS / 127.5 - 1),
        ("NominalRange_16_235", PIXELS * (219 / 255) + 16),
    ],
)
def test_pixels_get_the_range_that_the_metadata_states(tmp_path, stated, scaled):
    model = with_metadata(image_model(tmp_path), {"Image.NominalPixelRange": stated})
    np.testing.assert_allclose(means(model, PIXELS), means(model, np.float32(scaled)), rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(
        means(model, PIXELS, image_mean=0.25), means(model, np.float32(PIXELS / 255 - 0.25)), rtol=1e-3, atol=1e-4
    )


@pytest.mark.parametrize(
    ("before", "scale"),
    [
        ("s = Constant <value = float {255}> () i = Identity(image) x = Div(i, s)", 1),
        ("s = Constant <value = float[1] {0.003921569}> () x = Mul(s, image)", 1),
        ("s = Constant <value = float {255}> () x = Mul(image, s)", None),
        ("s = Constant <value = float {255}> () x = Div(s, image)", None),
        ("s = Constant <value = float {255}> () m = Mul(image, r) x = Div(m, s)", None),
    ],
)
def test_a_graph_that_divides_by_255_takes_pixels_as_they_are(tmp_path, before, scale):
    assert card(image_model(tmp_path, before=before)).reading.get("image_scale") == scale


@pytest.mark.parametrize(
    ("entry", "names"), [('["a", "b", "c"]', ["a", "b", "c"]), ("{0: 'a', 1: 'b'}", None), ("(", None)]
)
def test_names_in_the_metadata_count_if_they_fit(tmp_path, entry, names):
    assert card(with_metadata(image_model(tmp_path), {"class_names": entry})).class_names == names


def test_a_processor_needs_something_that_ties_it_to_the_model(tmp_path):
    stray = image_model(write(tmp_path, preprocessor_config=PROCESSOR)).rename(tmp_path / "unet.onnx")
    with pytest.raises(onnxdrop.errors.InputError, match="nothing says how to scale"):
        means(stray, PIXELS)
    wanted = means(stray, np.float32((PIXELS / 255 - 0.4) / 0.3))
    np.testing.assert_allclose(means(image_model(tmp_path), PIXELS), wanted, atol=1e-4)
    write(tmp_path, config={"model_type": "own", "hidden_size": 8})
    np.testing.assert_allclose(means(stray, PIXELS), wanted, atol=1e-4)
    write(tmp_path, config={"model_type": "own", "hidden_size": 768})
    assert card(tmp_path).reading == {}


def test_flags_are_the_way_round_a_processor_that_is_not_known(tmp_path):
    model = image_model(write(tmp_path, preprocessor_config=PROCESSOR | {"image_processor_type": "Own"}))
    with pytest.raises(onnxdrop.errors.InputError, match="does not know"):
        means(model, PIXELS)
    np.testing.assert_allclose(means(model, PIXELS, image_scale=1), means(model, np.float32(PIXELS)))


def attending(folder, maps, states):
    """One layer of attention, which also returns its maps and the states before it."""
    outputs = f"float[n, 4, 8] last, float[n, 4, 4] {maps}, float[n, 4, 8] {states}, float[n, 4, 8] head"
    signature = f"(float[n, 4, 8] x) => ({outputs})"
    body = f"""{states} = Dropout(x, r) k = Transpose <perm = [0, 2, 1]> ({states}) s = MatMul({states}, k)
        {maps} = Softmax <axis = -1> (s) last = MatMul({maps}, {states}) head = MatMul({states}, w)"""
    return save_model(folder, signature, body, w=(8, 8))


@pytest.mark.parametrize(
    "names", [("encoder_attentions_0", "hidden_states"), ("attention_1", "present_0_key"), ("softmax_3", "add_12")]
)
def test_maps_caches_and_inner_states_are_sampled_only_on_request(tmp_path, names):
    model = attending(tmp_path, *names)
    assert onnxdrop.MonteCarlo(model).outputs == ("last", "head")
    assert onnxdrop.MonteCarlo(model, outputs=names).outputs == names


def test_an_inner_output_with_a_name_of_its_own_is_sampled(tmp_path):
    assert onnxdrop.MonteCarlo(attending(tmp_path, "weights", "features")).outputs == (
        "last",
        "weights",
        "features",
        "head",
    )


def embedder(folder, pooling, *more):
    kinds = [("", "Transformer"), ("1_Pooling", "Pooling"), *((kind, kind) for kind in more)]
    write(folder, modules=[{"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in kinds])
    write(folder / "1_Pooling", config={"word_embedding_dimension": 4, **pooling})
    return text_model(folder, 4, "last_hidden_state", pooled=False)


def test_the_pooled_vector_is_sampled_and_the_tokens_are_there_on_request(tmp_path):
    model = embedder(tmp_path, {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}, "Normalize")
    tokens = onnxdrop.MonteCarlo(model, outputs="last_hidden_state").run(IDS, keep_samples=True)["last_hidden_state"]
    ((name, pooled),) = onnxdrop.MonteCarlo(model).run(IDS, keep_samples=True).items()
    joined = np.concatenate([tokens.samples[..., 0, :], tokens.samples.mean(-2)], -1)
    assert (name, pooled.task) == ("sentence_embedding", "embedding")
    np.testing.assert_allclose(pooled.samples, joined / np.linalg.norm(joined, axis=-1, keepdims=True), atol=1e-6)
    assert "sentence_embedding.angular_spread" in onnxdrop.mc_export(model).report.outputs


def test_a_step_that_the_graph_lacks_is_not_passed_over(tmp_path):
    model = embedder(tmp_path, {"pooling_mode": "mean"}, "Dense")
    with pytest.raises(ModelError, match=r"Dense.*--outputs last_hidden_state"):
        onnxdrop.MonteCarlo(model)
    assert onnxdrop.MonteCarlo(model, outputs="last_hidden_state").run({"input_ids": [[len(WORDS) - 1]]})
