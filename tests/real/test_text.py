import itertools
import json

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer
from transformers.models.roberta.modeling_roberta import RobertaEmbeddings

from onnxdrop.errors import InputError
from tests import real_models
from tests.data.specs import open_source, put, spec, values
from tests.predict.models import read_csv

TEXTS = [*real_models.SENTENCES, 'Café "Zoë", 東京 🙂 = fine', "Two hours that I will never see again."]
TOKENS = [spec("batch", "length", name=name, dtype="int64") for name in ("input_ids", "attention_mask")]


@pytest.fixture
def lines(tmp_path):
    return put(tmp_path, "a.txt", "\r\n".join(TEXTS).encode("utf-16"))


@pytest.mark.parametrize("name", [real_models.DISTILBERT, real_models.MINILM, real_models.GPT2])
def test_tokens_are_those_of_transformers(lines, name):
    source = open_source(lines, TOKENS, tokenizer=name)
    assert values(source, "input_ids") == AutoTokenizer.from_pretrained(name)(TEXTS)["input_ids"]
    assert all(batch.inputs["attention_mask"].all() for batch in source.batches(9))
    assert source.notices == []


def test_pairs_are_padded_to_a_fixed_length_and_truncation_is_reported(tmp_path):
    pairs = [("Is it good?", TEXTS[3]), ("Is it good?", TEXTS[0])]
    path = put(tmp_path, "a.jsonl", "\n".join(json.dumps({"q": q, "a": a}) for q, a in pairs))
    theirs = AutoTokenizer.from_pretrained(real_models.MINILM)
    theirs.save_pretrained(tmp_path)
    wanted = theirs(*map(list, zip(*pairs, strict=True)), padding="max_length", truncation=True, max_length=12)
    specs = [spec(1, 12, name=name, dtype="int32") for name in wanted]
    source = open_source(path, specs, tokenizer=str(tmp_path / "tokenizer.json"), columns="q,a")
    assert {name: values(source, name) for name in wanted} == dict(wanted)
    assert len(wanted) == 3
    assert ["truncated 1 text to 12 tokens, the first in row 2" in notice for notice in source.notices] == [True]


@pytest.mark.parametrize("name", [real_models.DISTILBERT, real_models.GPT2])
@pytest.mark.parametrize("length", [12, 21])
def test_pairs_are_cut_as_transformers_cuts_them(tmp_path, name, length):
    pairs = list(itertools.product(TEXTS, repeat=2))
    path = put(tmp_path, "a.jsonl", "\n".join(json.dumps({"q": q, "a": a}) for q, a in pairs))
    wanted = AutoTokenizer.from_pretrained(name)(pairs, truncation=True, max_length=length)["input_ids"]
    assert values(open_source(path, TOKENS, tokenizer=name, columns="q,a", max_length=length), "input_ids") == wanted


@pytest.mark.parametrize(("words", "ids"), [("paris hilton", [2, 5, 3]), ("paris Paris", [2, 6, 3])])
def test_a_bare_vocabulary_says_whether_case_matters(tmp_path, words, ids):
    vocabulary = put(tmp_path, "vocab.txt", f"[PAD] [UNK] [CLS] [SEP] [MASK] {words}".replace(" ", "\n"))
    source = open_source(put(tmp_path, "a.txt", "Paris"), TOKENS, tokenizer=str(vocabulary))
    assert values(source, "input_ids") == [ids]


def test_long_texts_come_in_small_batches(tmp_path):
    source = open_source(put(tmp_path, "a.txt", ("word " * 600 + "\n") * 40), TOKENS, tokenizer=real_models.DISTILBERT)
    assert max(batch.inputs["input_ids"].shape for batch in source) == (8, 512)
    assert "truncated 40 texts" in source.notices[0]


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.tsv", 'sentence\tlabel\n"an open quote\t1\nand a close"\t0\n', ['"an open quote', 'and a close"']),
        ("a.tsv", 'sentence\tlabel\n"so" good\t1\nbad\t0\n', ['"so" good', "bad"]),
        ("a.tsv", 'sentence\tlabel\n"two\nlines, ""quoted"""\t1\nbad\t0\n', ['two\nlines, "quoted"', "bad"]),
        ("a.csv", 'text\n"good, very"\nbad; awful\n', ["good, very", "bad; awful"]),
        ("a.csv", "Author,Review,Verdict\nAda,good,positive\nBo,bad,negative\n", ["good", "bad"]),
        ("a.csv", "body,stars\ngood,5\nbad,n/a\nfine,3\n", ["good", "bad", "fine"]),
        ("a.csv", "1,good\n0,bad\n", ["good", "bad"]),
        ("a.txt", "1,2\nline\u2028one\n", ["1,2", "line\u2028one"]),
        ("a.json", '["good", "bad"]', ["good", "bad"]),
        ("a.csv", 'Product description\n"soft, and red"\nfits any phone\n', ["soft, and red", "fits any phone"]),
        ("a.csv", "msg_raw\nsee you at noon\nfits any phone\n", ["see you at noon", "fits any phone"]),
    ],
)
def test_the_text_of_each_row(tmp_path, name, content, texts):
    source = open_source(put(tmp_path, name, content), TOKENS, tokenizer=real_models.DISTILBERT)
    assert [text for batch in source.batches(1) for text in batch.texts] == texts


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("text,y\ngood,1\n,0\n", {}, r"row 2 \(line 3\), column 1 \('text'\) holds no text"),
        ("title,body,y\na,b,1\n", {}, "which column"),
        ("sentence1,sentence2,y\na,b,1\n", {}, "two for pairs"),
        ("fine film\ndull film\n", {}, "--header or --no-header"),
        ("Superb\na very fine film\na very dull film\n", {}, "--header or --no-header"),
        pytest.param("text\n" + "word " * 300_000, {}, "row 1 .* over the limit", id="a book in a cell"),
        ("text\ngood\n", {"max_length": 2}, "no room"),
        ("text\ngood\n", {"tokenizer": "no/such/tokenizer.json"}, "does not exist"),
        ("text\ngood\n", {"tokenizer": __file__}, "as a tokenizer"),
        ("text\ngood\n", {"tokenizer": None}, "give --tokenizer"),
    ],
)
def test_text_that_cannot_be_read(tmp_path, content, options, message):
    with pytest.raises(InputError, match=message):
        list(open_source(put(tmp_path, "a.csv", content), TOKENS, **{"tokenizer": real_models.DISTILBERT, **options}))


@pytest.mark.parametrize("text", ["a good film", "It was good. I liked it."])
def test_a_text_in_place_of_a_file(text):
    with pytest.raises(InputError, match=r"is no file\. Put texts in a \.txt file"):
        open_source([text], TOKENS, tokenizer=real_models.DISTILBERT)


def test_sentences_through_distilbert(cli, tmp_path, lines):
    name = real_models.DISTILBERT
    run = ("mc-infer", real_models.distilbert("train"), lines, "--tokenizer", name, "--class-names", name, "--seed", 1)
    assert cli(*run, "--samples", 8, "-o", tmp_path / "a.csv").status == 0
    assert cli(*run, "--samples", 8, "-o", tmp_path / "b.npz", "--batch-size", 1).status == 0
    rows, model = read_csv(tmp_path / "a.csv"), real_models.torch_distilbert()
    with torch.no_grad():
        logits = model(**AutoTokenizer.from_pretrained(name)(TEXTS[:3], padding=True, return_tensors="pt")).logits
    assert [row["text"] for row in rows] == TEXTS
    assert [row["logits.label"] for row in rows[:3]] == [model.config.id2label[int(at)] for at in logits.argmax(1)]
    spread = [float(row["logits.std.POSITIVE"]) for row in rows]
    assert min(spread) > 0.01
    np.testing.assert_allclose(spread, np.load(tmp_path / "b.npz")["logits.std"][:, 1], atol=1e-4)


@pytest.mark.parametrize("padding", ["left", "right"])
@pytest.mark.parametrize("truncation", ["left", "right"])
def test_the_sides_are_those_of_transformers(tmp_path, lines, padding, truncation):
    sides = {"padding_side": padding, "truncation_side": truncation}
    AutoTokenizer.from_pretrained(real_models.MINILM, **sides).save_pretrained(tmp_path / "saved")
    theirs = AutoTokenizer.from_pretrained(tmp_path / "saved")
    wanted = theirs(TEXTS, padding="max_length", truncation=True, max_length=12)
    specs = [spec("batch", 12, name=name, dtype="int64") for name in wanted]
    source = open_source(lines, specs, tokenizer=str(tmp_path / "saved"))
    assert {name: values(source, name) for name in wanted} == dict(wanted)


def test_do_lower_case_and_robertas_positions(tmp_path, lines):
    AutoTokenizer.from_pretrained(real_models.MINILM).save_pretrained(folder := tmp_path / "saved")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    put(folder, "tokenizer_config.json", json.dumps(config | {"do_lower_case": False}))
    wanted = AutoTokenizer.from_pretrained(folder)(TEXTS)["input_ids"]
    put(folder, "config.json", json.dumps({"model_type": "roberta", "pad_token_id": 0}))
    source = open_source(
        lines, [*TOKENS, spec("n", "length", name="position_ids", dtype="int64")], tokenizer=str(folder)
    )
    assert (
        values(source, "input_ids") == wanted != AutoTokenizer.from_pretrained(real_models.MINILM)(TEXTS)["input_ids"]
    )
    positions = RobertaEmbeddings.create_position_ids_from_input_ids
    assert values(source, "position_ids") == [positions(torch.tensor([ids]), 0)[0].tolist() for ids in wanted]


def test_offline_and_not_cached_is_not_a_missing_file(lines, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(InputError, match=r"offline, and the tokenizer\.json of .* is not in its cache"):
        open_source(lines, TOKENS, tokenizer=real_models.MINILM)
