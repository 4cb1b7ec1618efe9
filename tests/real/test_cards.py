"""Published models with no flags, against their own packages."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import sklearn.datasets
from huggingface_hub import hf_hub_download
from PIL import Image

import onnxdrop
from onnxdrop.data import ReadOptions, Source
from onnxdrop.errors import InputError
from onnxdrop.signature import InputSpec
from tests import published, real_models
from tests.card.folders import CLASSIFIER, IDS, WORDS, image_model, text_model, with_vocabulary, write
from tests.card.test_card import with_metadata
from tests.published import publish

PHOTOS = sorted((Path(sklearn.datasets.__file__).parent / "images").glob("*.jpg"))
TEXTS = [*real_models.SENTENCES, " ".join(real_models.SENTENCES * 12)]
PAIRS = [
    ("How many people live in Berlin?", "Berlin has about 3.5 million inhabitants."),
    ("How many people live in Berlin?", "Paris is known for its museums."),
]


@pytest.fixture
def run(cli):
    def run(*arguments):
        outcome = cli("mc-infer", *arguments, "--json")
        assert (outcome.status, outcome.err) == (0, "")
        return json.loads(outcome.out)["rows"]

    return run


def column(rows, name):
    return [row[name] for row in rows]


def table(path, *rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def test_a_text_classifier(run, tmp_path):
    folder = publish(tmp_path / "sst2", real_models.DISTILBERT, real_models.distilbert())
    rows = run(folder, table(tmp_path / "in.csv", ["text"], ["A warm, clever film."], ["A dull, stupid film."]))
    assert column(rows, "logits.label") == ["POSITIVE", "NEGATIVE"]


def test_a_reranker_gives_its_packages_scores(run, tmp_path):
    from sentence_transformers import CrossEncoder

    folder = publish(tmp_path / "reranker", published.RERANKER, published.reranker())
    pairs = table(tmp_path / "in.csv", ["passage", "query"], *(pair[::-1] for pair in PAIRS))
    encoder = CrossEncoder(published.RERANKER)
    scores = encoder.predict(PAIRS)
    means = np.ravel(column(run(folder, pairs), "logits.mean"))
    assert means[0] > 0 > means[1]
    np.testing.assert_allclose(
        np.ravel(column(onnxdrop.infer(folder, pairs, rate=0).rows, "logits.mean")), scores, atol=1e-4
    )
    for names in (["doc_text", "query_text"], ["product_title", "search_term"], ["context", "user_question"]):
        found = onnxdrop.infer(folder, table(tmp_path / "b.csv", names, *(pair[::-1] for pair in PAIRS)), rate=0)
        np.testing.assert_allclose(np.ravel(column(found.rows, "logits.mean")), scores, atol=1e-4)
        assert not found.notices

    import torch

    encoder = CrossEncoder(published.RERANKER, activation_fn=torch.nn.Sigmoid())
    encoder.save(str(tmp_path / "saved"))
    (tmp_path / "saved/model.onnx").symlink_to(published.reranker())
    rows = onnxdrop.infer(tmp_path / "saved", pairs, rate=0).rows
    np.testing.assert_allclose(np.ravel(column(rows, "logits.probs")), encoder.predict(PAIRS), atol=1e-5)


def embeddings(folder):
    return column(onnxdrop.infer(folder, {"text": TEXTS}, rate=0, samples=2).rows, "sentence_embedding.mean")


def test_an_embedder_gives_its_packages_vectors(run, tmp_path):
    from sentence_transformers import SentenceTransformer

    folder = publish(tmp_path / "embedder", published.EMBEDDER, real_models.minilm())
    rows = run(folder, table(tmp_path / "in.csv", ["text"], *zip(real_models.SENTENCES)))
    assert all(0.05 < spread < 0.6 for spread in column(rows, "sentence_embedding.angular_spread"))
    encoder = SentenceTransformer(published.EMBEDDER)
    assert len(encoder.tokenizer(TEXTS[-1])["input_ids"]) > encoder.max_seq_length
    np.testing.assert_allclose(embeddings(folder), encoder.encode(TEXTS), atol=1e-5)


def test_every_pooling_and_a_prompt_as_the_package_saves_them_today(tmp_path):
    from sentence_transformers import SentenceTransformer

    loaded = SentenceTransformer(published.EMBEDDER)
    pooling = type(loaded[1])(384, ("lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"))
    encoder = SentenceTransformer(
        modules=[loaded[0], pooling], prompts={"query": "Find: "}, default_prompt_name="query"
    )
    encoder.max_seq_length = 40
    encoder.save(str(tmp_path), create_model_card=False)
    (tmp_path / "model.onnx").symlink_to(real_models.minilm())
    wanted = encoder.encode(TEXTS)
    np.testing.assert_allclose(embeddings(tmp_path), wanted, atol=1e-4)
    for side in ("right", "left"):
        given = ["Find: " + text for text in TEXTS[:4]]
        padded = encoder.tokenizer(given, padding=True, padding_side=side, return_tensors="pt")
        found = onnxdrop.MonteCarlo(tmp_path).run_plain({name: ids.numpy() for name, ids in padded.items()})
        np.testing.assert_allclose(
            found["sentence_embedding"], encoder(dict(padded))["sentence_embedding"].detach(), atol=1e-4
        )


def test_a_vit(run, tmp_path):
    folder = publish(tmp_path / "vit", real_models.VIT, real_models.vit(), "model.onnx")
    rows = run(folder, Path(__file__).parents[2] / "docs/images/coffee.jpg", "--samples", 4)
    assert column(rows, "logits.label") == ["espresso"]


_TIMM = f"""
import json, sys, numpy, timm, torch
from PIL import Image
folder, *photos = sys.argv[1:]
net = timm.create_model("hf_hub:{published.TIMM}", pretrained=True).eval()
found = {{}}
for name, changes in json.load(open(folder + "/changes.json")).items():
    config = timm.data.resolve_data_config(pretrained_cfg=net.pretrained_cfg | changes)
    found[name] = torch.stack([timm.data.create_transform(**config)(Image.open(photo)) for photo in photos])
found["logits"] = net(found["own"]).detach()
numpy.savez(folder + "/timm.npz", names=timm.data.ImageNetInfo().label_descriptions(), **found)
"""


def test_a_timm_net_gets_timms_own_pixels_and_names(run, tmp_path):
    folder = publish(tmp_path / "timm", published.TIMM, published.timm_resnet(), "resnet18.onnx")
    photos = [tmp_path / f"{at}.png" for at in range(8)]
    for at, size in enumerate(np.random.default_rng(0).integers(150, 700, (8, 2)).tolist()):
        Image.open(PHOTOS[at % 2]).resize(size).save(photos[at])
    changes = {
        "own": {},
        "squashed": {"crop_mode": "squash", "input_size": [3, 96, 128], "crop_pct": 0.9, "mean": [0.5] * 3},
        "bilinear": {"interpolation": "bilinear", "crop_pct": 0.875},
    }
    published.with_timm(_TIMM, write(tmp_path, changes=changes), *photos)
    wanted, config = np.load(tmp_path / "timm.npz"), json.loads((folder / "config.json").read_text())
    specs = [InputSpec("input", np.dtype("float32"), ("n", 3, "h", "w"), 0)]
    for name, changed in changes.items():
        place = write(tmp_path / name, config=config | {"pretrained_cfg": config["pretrained_cfg"] | changed})
        pixels = [batch.inputs["input"] for batch in Source(photos, specs, ReadOptions(preprocessor=place))]
        np.testing.assert_allclose(np.concatenate(pixels), wanted[name], atol=1e-6)
    rows = onnxdrop.infer(folder, photos, rate=0).rows
    np.testing.assert_allclose(column(rows, "output.mean"), wanted["logits"], atol=1e-3)
    assert onnxdrop.MonteCarlo(folder).predictor.card.class_names == wanted["names"].tolist()
    assert column(run(folder, Path(__file__).parents[2] / "docs/images/coffee.jpg"), "output.label") == ["espresso"]


def test_a_speech_encoder_leaves_its_attention_maps_alone():
    path = hf_hub_download(real_models.WHISPER, "onnx/encoder_model.onnx")
    assert len(onnx.load(path).graph.output) > 1
    assert onnxdrop.MonteCarlo(path, rate=0.02).outputs == ("last_hidden_state",)


@pytest.fixture
def small(tmp_path):
    return text_model(with_vocabulary(write(tmp_path / "small", config=CLASSIFIER))).parent


def test_tables_of_ids_stay_ids_beside_a_tokenizer(small, tmp_path):
    ids = IDS["input_ids"].tolist()
    wanted = column(onnxdrop.infer(small, IDS).rows, "out.mean")
    (tmp_path / "a.txt").write_text("".join(" ".join(map(str, row)) + "\n" for row in ids))
    (tmp_path / "a.json").write_text(json.dumps(ids))
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"input_ids": row, "text": "a film"}) + "\n" for row in ids))
    for given, options in (
        *((tmp_path / name, {}) for name in ("a.txt", "a.json", "a.jsonl")),
        (table(tmp_path / "bare.csv", *ids), {}),
        (table(tmp_path / "named.csv", "abcde", *ids), {}),
        (
            table(tmp_path / "keyed.csv", ["key", *"abcde"], *([f"r{row[0]}", *row] for row in ids)),
            {"id_column": "key"},
        ),
    ):
        assert column(onnxdrop.infer(small, given, **options).rows, "out.mean") == wanted, given


def test_another_models_tokenizer_is_refused_unless_it_is_named(small):
    with_vocabulary(small, WORDS[:900])
    with pytest.raises(InputError, match=r"900 tokens.*--tokenizer"):
        onnxdrop.infer(small, {"text": ["good film"]})
    assert onnxdrop.infer(small, {"text": ["good film"]}, tokenizer=small).rows
    assert onnxdrop.infer(small, IDS).rows


def test_a_calibration_finds_the_tokenizer_wherever_the_model_goes(small, tmp_path):
    texts = {"text": [" ".join(words) for words in np.random.default_rng(0).choice(WORDS[4:], (200, 3))]}
    labels = column(onnxdrop.infer(small, texts).rows, "out.label")
    onnxdrop.calibrate(small, texts, labels).save(calibration := tmp_path / "c.json")
    before = onnxdrop.infer(small, texts, calibration=calibration).rows
    moved = shutil.move(small, tmp_path / "moved")
    assert onnxdrop.infer(moved, texts, calibration=calibration).rows == before
    with_vocabulary(moved, WORDS[::-1])
    with pytest.raises(InputError, match="read otherwise than"):
        onnxdrop.infer(moved, texts, calibration=calibration)


@pytest.mark.parametrize(
    ("metadata", "flags"),
    [
        (
            {"author": "Ultralytics", "task": "classify", "imgsz": "[32, 32]", "names": "{0: 'a', 1: 'b', 2: 'c'}"},
            ["--image-resize", 32, "--image-scale", "1/255"],
        ),
        (
            {
                "Image.BitmapPixelFormat": "Bgr8",
                "Image.NominalPixelRange": "NominalRange_0_255",
                "labels": "['a','b','c']",
            },
            ["--bgr", "--image-scale", 1],
        ),
    ],
)
def test_metadata_stands_for_flags(metadata, flags, run, tmp_path):
    model = image_model(tmp_path, size="32, 32")
    wanted = run(model, *PHOTOS, "--seed", 0, "--task", "classification", "--class-names", "a,b,c", *flags)
    assert run(with_metadata(model, metadata), *PHOTOS, "--seed", 0) == wanted
