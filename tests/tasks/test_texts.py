"""These need only the extra `text`, so CI also runs them on the oldest and the newest `tokenizers`."""

import json

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import onnxdrop
from onnxdrop.data import ReadOptions
from onnxdrop.data.tokenizer import Tokenizer
from onnxdrop.data.windows import tagging_windows
from onnxdrop.errors import InputError, ModelError, OptionError
from onnxdrop.predict.ray import Sampler
from onnxdrop.tasks.common.schemes import tags_of
from tests.data.specs import put
from tests.passes.graphs import parse
from tests.predict.models import read_rows

pytestmark = pytest.mark.real

LABELS = ["O", "B-PER", "I-PER", "B-LOC", "E-LOC", "S-LOC"]
# Each token's label, and its scores as an answer's start and end.
TOKENS = {
    **dict.fromkeys(("[UNK]", "[PAD]", "[SEP]", "met", "in", "who", "."), ("O", 0, 0)),
    "[CLS]": ("O", 3, 3),
    "ada": ("B-PER", 9, 0),
    "love": ("I-PER", 0, 9),
    "##lace": ("O", 0, 0),
    "new": ("B-LOC", 0, 0),
    "york": ("E-LOC", 0, 0),
    "koln": ("S-LOC", 0, 0),
}


def save(folder, kind, batch="n", length="t"):
    """A tagger or a reader that goes by each token alone."""
    outputs, body = {
        "entities": (f"float[{batch}, {length}, 6] logits", "logits = Identity(d)"),
        "answers": (
            f"float[{batch}, {length}] end_logits, float[{batch}, {length}] start_logits",
            "start_logits = Gather<axis = 2>(d, zero) end_logits = Gather<axis = 2>(d, one)",
        ),
    }[kind]
    constants = "<float r = {0.1}, int64 zero = {0}, int64 one = {1}>"
    body = f"e = Gather(table, input_ids) d = Dropout(e, r) {body}"
    model = parse(f"(int64[{batch}, {length}] input_ids) => ({outputs}) {constants} {{ {body} }}", check=False)
    table = [9 * np.eye(6)[LABELS.index(label)] if kind == "entities" else ends for label, *ends in TOKENS.values()]
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(table), "table"))
    onnx.save(model, folder / f"{kind}.onnx")
    put(folder, "vocab.txt", "\n".join(TOKENS))
    put(folder, "config.json", json.dumps({"id2label": dict(enumerate(LABELS))}))
    return folder / f"{kind}.onnx"


def rows(model, columns, max_length=None, **options):
    sampler = onnxdrop.MonteCarlo(model, task=model.stem, **{"rate": 0, "samples": 2} | options)
    reading = ReadOptions(tokenizer=str(model.parent), max_length=max_length)
    return onnxdrop.infer(sampler, columns, read_options=reading).rows


def spans(found):
    return [(each["text"], each["start"], each["end"], *filter(None, [each.get("label")])) for each in found]


@pytest.mark.parametrize(("batch", "length"), [("n", "t"), (1, 32)])
def test_pieces_and_words_are_joined(batch, length, tmp_path):
    texts = ["  Ada  Lovelace met Ada Ada in New York New York.", "☃ 😀x Ko\u0308ln KÖLN", "met"]
    first, second, third = (row["entities"] for row in rows(save(tmp_path, "entities", batch, length), {"text": texts}))
    people = [("Ada  Lovelace", 2, 15, "PER"), ("Ada", 20, 23, "PER"), ("Ada", 24, 27, "PER")]
    assert spans(first) == [*people, ("New York", 31, 39, "LOC"), ("New York", 40, 48, "LOC")]
    assert spans(second) == [("Ko\u0308ln", 5, 10, "LOC"), ("KÖLN", 11, 15, "LOC")]
    assert third == []
    assert first[0]["confidence"] == pytest.approx(np.exp(9) / (np.exp(9) + 5))


@pytest.fixture(scope="module")
def tagging(tmp_path_factory):
    model = save(tmp_path_factory.mktemp("tagger"), "entities")
    return onnxdrop.MonteCarlo(model, 2, task="entities", rate=0), str(model.parent)


@given(
    st.lists(st.sampled_from(["Ada Lovelace", "met", "New York", "?", "日本"]), min_size=1, max_size=30),
    st.integers(4, 20),
)
def test_windows_lose_and_repeat_nothing(tagging, words, length):
    sampler, folder = tagging
    cut, whole = (
        onnxdrop.infer(
            sampler, {"text": [" ".join(words)]}, read_options=ReadOptions(tokenizer=folder, max_length=each)
        )
        for each in (length, None)
    )
    assert spans(cut.rows[0]["entities"]) == spans(whole.rows[0]["entities"])
    assert [each["text"] for each in cut.rows[0]["entities"]] == [word for word in words if " " in word]
    assert not any("truncated" in text for text in cut.notices)


@pytest.mark.parametrize("before", [0, 5, 9, 300])
def test_an_answer_is_found_in_any_window(before, tmp_path):
    context = "met " * before + "Ada Lovelace" + " in" * 40
    (row,) = rows(save(tmp_path, "answers"), {"question": ["who met Ada"], "context": [context]}, 16)
    assert spans(row["answers"][:1]) == [("Ada Lovelace", 4 * before, 4 * before + 12)]
    assert (row["answer"], row["probability"]) == ("Ada Lovelace", row["answers"][0]["probability"])
    assert row["no_answer"] < 1e-4 < 0.99 < row["probability"] <= 1


def test_no_answer(tmp_path):
    (row,) = rows(save(tmp_path, "answers"), {"context": ["met in New York"], "question": ["who met Ada Lovelace"]})
    assert (row["answer"], spans(row["answers"][:1])) == ("", [("", 0, 0)])
    assert row["no_answer"] == row["probability"] == pytest.approx((np.exp(3) / (np.exp(3) + 4)) ** 2)


def test_an_answers_probability_is_the_mean_over_the_samples(tmp_path):
    model, ids = (
        save(tmp_path, "answers"),
        [[list(TOKENS).index(t) for t in ["[CLS]", "who", "[SEP]", "ada", "love", "in", "[SEP]"]]],
    )
    drawn = onnxdrop.MonteCarlo(model, 50, rate=0.3).run({"input_ids": ids}, [0], keep_samples=True)
    start, end = (
        np.exp(drawn[f"{name}_logits"].samples[:, 0, [0, 3, 4, 5]].astype(float)) for name in ("start", "end")
    )
    chances = start[:, 1] / start.sum(1) * end[:, 2] / end.sum(1)
    (row,) = rows(model, {"question": ["who"], "context": ["Ada Love in"]}, rate=0.3, samples=50)
    assert (row["answer"], row["probability"]) == ("Ada Love", pytest.approx(chances.mean()))
    assert 0.2 < row["answers"][0]["mutual_information"] <= row["mutual_information"] <= row["entropy"]


@pytest.mark.parametrize("suffix", [".csv", ".json", ".jsonl", ".npz"])
@pytest.mark.parametrize("task", ["entities", "answers"])
def test_every_way_in_and_every_format_agree(task, suffix, cli, tmp_path):
    model, texts = save(tmp_path, task), ["=Ada met " * 9, "in New York", "Ada Lovelace"]
    columns = {"question": ["who"] * 3, "context": texts} if task == "answers" else {"text": texts}
    lines = [",".join([*columns, task]), *(",".join([*row, "gold"]) for row in zip(*columns.values(), strict=True))]
    options = ("--task", task, "--tokenizer", tmp_path, "--max-length", 12, "--seed", 0, "--keep-columns", task)
    outcome = cli("mc-infer", model, put(tmp_path, "a.csv", "\n".join(lines)), *options, "-o", tmp_path / f"r{suffix}")
    assert outcome.status == 0, outcome.err
    wanted = [row[task] for row in rows(model, columns, 12, rate=None, samples=30)]
    worker = Sampler(
        onnxdrop.MonteCarlo(model, task=task), read_options=ReadOptions(tokenizer=str(tmp_path), max_length=12)
    )
    batch = {name: np.array(cells[::-1], object) for name, cells in columns.items()} | {"row": np.arange(3)[::-1]}
    assert list(worker(batch)[task][::-1]) == wanted
    if suffix == ".npz":
        with np.load(tmp_path / "r.npz") as stored:
            assert stored[f"{task}.text"].tolist() == [each["text"] for found in wanted for each in found]
    else:
        stored = read_rows(tmp_path / f"r{suffix}")
        assert [json.loads(row[task]) if suffix == ".csv" else row[task] for row in stored] == wanted
        assert {row[f"input.{task}"] for row in stored} == {"gold"}


def test_a_calibration_brings_its_tokenizer_and_labels_to_python_and_ray(cli, tmp_path):
    model, texts = save(tmp_path, "entities"), ["Ada met Koln", "in New York"]
    path = put(tmp_path, "a.csv", "\n".join(["place,sentence", *(f"Koln,{text}" for text in texts * 12)]))
    tags = [["-100", *each.split(), "-100"] for each in ("B-PER O S-LOC", "O B-LOC E-LOC")] * 12
    reading = ReadOptions(tokenizer=str(tmp_path), columns="sentence")
    fitted = onnxdrop.calibrate(model, path, tags, task="entities", read_options=reading)
    fitted.save(tmp_path / "c.json")
    stored = json.loads(cli("mc-infer", model, path, "--calibration", tmp_path / "c.json", "--seed", 0, "--json").out)
    mc, wanted = fitted.monte_carlo(model, row_keys="content"), [row["entities"] for row in stored["rows"][:2]]
    assert [each["text"] for each in wanted[0]] == ["Ada", "Koln"]
    for columns in ({"text": texts}, {"text": ["Koln"] * 2, "Sentence": texts}):
        assert [row["entities"] for row in onnxdrop.infer(mc, columns, calibration=fitted).rows] == wanted
        batch = {name: np.array(cells, object) for name, cells in columns.items()} | {"row": np.arange(2)}
        assert list(Sampler(mc, calibration=fitted)(batch)["entities"]) == wanted

    # The model's own inputs are no texts, whatever the calibration read.
    fitted, ids = onnxdrop.calibrate(model, path, tags, read_options=reading, class_names=LABELS), np.array([[8, 3]])
    batch = Sampler(fitted.monte_carlo(model), calibration=fitted)({"row": np.arange(1), "input_ids": ids})
    (row,) = onnxdrop.infer(fitted.monte_carlo(model), {"input_ids": ids}, calibration=fitted).rows
    assert batch["logits.prediction"][0].tolist() == row["logits.prediction"] == [1, 0]


def test_a_calibration_on_pairs_of_texts_needs_both(tmp_path):
    model, path = save(tmp_path, "entities"), put(tmp_path, "a.csv", "premise,hypothesis\n" + "Ada,met\n" * 24)
    reading = ReadOptions(tokenizer=str(tmp_path), columns="premise,hypothesis")
    fitted = onnxdrop.calibrate(model, path, [[-100, 1, -100, 0, -100]] * 24, read_options=reading)
    with pytest.raises(InputError, match="made on the column 'premise', 'hypothesis'"):
        onnxdrop.infer(fitted.monte_carlo(model), {"text": ["Ada"]}, calibration=fitted)


def test_the_picks_of_a_tagger_carry_their_texts(cli, tmp_path):
    pool = put(tmp_path, "a.txt", "met in\n" * 3 + "met in " * 9 + "\n" + "met in " * 9 + "Ada\n")
    options = ("--task", "entities", "--tokenizer", tmp_path, "--max-length", 8, "-n", 5, "--json")
    picks = json.loads(cli("select", save(tmp_path, "entities"), pool, *options).out)["rows"]
    assert sorted(len(pick["text"].split()) for pick in picks) == [2, 18, 19]


def test_what_does_not_fit_is_named(tmp_path):
    tagger, reader = save(tmp_path, "entities"), save(tmp_path, "answers")
    with pytest.raises(ModelError, match=r"expects start_logits and end_logits.* has 'logits' \(float32 \[n, t, 6\]\)"):
        onnxdrop.MonteCarlo(tagger, task="answers")
    with pytest.raises(
        ModelError, match=r"\[batch, tokens, labels\], but the model has 'end_logits' \(float32 \[n, t\]"
    ):
        onnxdrop.MonteCarlo(reader, task="entities")
    with pytest.raises(InputError, match=r"needs texts and their --tokenizer"):
        onnxdrop.infer(onnxdrop.MonteCarlo(reader, task="answers"), {"input_ids": [[1, 2]]})
    with pytest.raises(InputError, match="the question in row 1 of the input takes 23 of a window's 16"):
        rows(reader, {"question": ["who " * 20], "context": ["Ada"]}, 16)
    with pytest.raises(InputError, match="hold the question and its context"):
        rows(reader, {"text": ["Ada"]})
    swapped = ReadOptions(tokenizer=str(tmp_path), columns="context,question")
    with pytest.raises(InputError, match="Swap them"):
        onnxdrop.infer(
            onnxdrop.MonteCarlo(reader, task="answers"), {"question": ["a"], "context": ["b"]}, read_options=swapped
        )
    put(tmp_path, "config.json", json.dumps({"id2label": {0: "O", 1: "B"}}))
    with pytest.raises(InputError, match=r"gives 2 names .* 'logits' has 6"):
        rows(tagger, {"text": ["Ada"]})
    (tmp_path / "config.json").unlink()
    with pytest.raises(OptionError, match="needs the labels' names"):
        rows(tagger, {"text": ["Ada"]})


@pytest.mark.parametrize(
    "labels", ["O B I x y z", "O PER-B PER-I LOC-B LOC-E LOC-S", "O b-per i-per b-loc l-loc u-loc"]
)
def test_other_schemes_of_labels(labels, tagging):
    sampler, folder = tagging
    given = {"read_options": ReadOptions(tokenizer=folder), "class_names": labels.split()}
    (row,) = onnxdrop.infer(sampler, {"text": ["Ada Love Ada met"]}, **given).rows
    assert [each["text"] for each in row["entities"]] == ["Ada Love", "Ada"]


@pytest.mark.parametrize(
    ("labels", "wanted"),
    [
        ("O E-MAIL PER U-BOAT", "E-MAIL PER U-BOAT"),
        ("O B-DAY E-MAIL PHONE", "B-DAY E-MAIL PHONE"),
        ("O B-PER I-PER E-MAIL B-E-MAIL", "B:PER I:PER E-MAIL B:E-MAIL"),
        ("O B-VITAMIN-E I-VITAMIN-E B-HEPATITIS-B", "B:VITAMIN-E I:VITAMIN-E B:HEPATITIS-B"),
        ("O B-CELL-B B-CELL-I GENE-B", "B:B-CELL I:B-CELL B:GENE"),
        ("O I-PER I-LOC", "I:PER I:LOC"),
        ("O B-PER M-PER E-PER S-LOC", "B:PER M:PER E:PER S:LOC"),
    ],
)
def test_the_whole_list_of_labels_decides_the_scheme(labels, wanted):
    assert [":".join(filter(None, tag)) for tag in tags_of(tuple(labels.split()))] == ["O", *wanted.split()]


PIECES = {"_ask": "O", "_O": "B-PER", "_St": "B-PER", "_John": "I-PER", "_U": "B-PER", "_(": "O", "Ada": "B-PER"}
PIECES |= {"Dun": "B-PER", "lavy": "O", "S": "O", "_": "O"} | dict.fromkeys("'.,)", "O")


@pytest.mark.parametrize("space", ["\u2581", "\u0120"], ids=["SentencePiece", "byte-level"])
@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("ask O'Dunlavy ask", ["O'Dunlavy"]),
        ("ask St. John, O'Dunlavy.", ["St. John", "O'Dunlavy"]),
        ("ask'Dun U.S., ask", ["U.S."]),
        ("ask (Ada)", ["Ada"]),
    ],
)
def test_a_word_runs_to_the_next_space_if_the_tokenizer_marks_only_spaces(space, text, wanted, tmp_path):
    pieces = [piece.replace("_", space) for piece in PIECES]
    if space == "\u2581":
        splitting = {"type": "Metaspace", "replacement": space, "prepend_scheme": "always"}
        pieces.append("<unk>")
        model = {"type": "Unigram", "unk_id": len(PIECES), "vocab": [[piece, -1] for piece in pieces]}
    else:
        splitting = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True, "use_regex": True}
        merges = {(piece[:at], piece[at]): None for piece in pieces for at in range(1, len(piece))}
        pieces = list(dict.fromkeys([*pieces, *(each for pair in merges for each in pair)]))
        model = {
            "type": "BPE",
            "vocab": {each: at for at, each in enumerate(pieces)},
            "merges": list(map(" ".join, merges)),
        }
    document = {"version": "1.0", "added_tokens": [], "pre_tokenizer": splitting, "model": model}
    path = save(tmp_path, "entities")
    put(tmp_path, "tokenizer.json", json.dumps(document))
    tagger, labels = onnx.load(path), [LABELS.index(PIECES.get(each.replace(space, "_"), "O")) for each in pieces]
    tagger.graph.initializer[-1].CopyFrom(onnx.numpy_helper.from_array(9 * np.eye(6, dtype="f")[labels], "table"))
    onnx.save(tagger, path)
    assert [each["text"] for each in rows(path, {"text": [text]})[0]["entities"]] == wanted


@given(st.lists(st.tuples(st.integers(1, 4), st.booleans()), min_size=1, max_size=60), st.integers(1, 40))
def test_a_taggers_windows_cover_the_text(words, room):
    text = "".join("w. " if ends else "ww " for _, ends in words)
    firsts, starts = np.cumsum([0, *(pieces for pieces, _ in words)]), 3 * np.arange(len(words))
    windows = list(tagging_windows(text, firsts, np.stack([starts, starts + 2], 1), room))
    assert {at for each in windows for at in each} == set(range(firsts[-1]))
    assert max(map(len, windows)) <= room
    if room >= 16:
        assert {end for each in windows for end in (each.start, each.stop)} <= set(firsts)
        assert sum(map(len, windows)) <= 3 * firsts[-1]


@pytest.mark.parametrize(
    ("model", "wanted"),
    [
        ({"type": "WordLevel", "unk_token": "?", "vocab": {"?": 0, "met": 1}}, ["Angela", "met", "Martin", "!!", "ดี"]),
        (
            {"type": "Unigram", "unk_id": 0, "vocab": [["<unk>", 0], ["met", -1], *([c, -3] for c in "met!ดี")]},
            ["Angela", "met", "Martin", "!", "!", "ดี"],
        ),
    ],
    ids=["WordLevel", "Unigram"],
)
def test_an_unknown_token_stands_for_all_its_characters(model, wanted, tmp_path):
    document = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    tokenizer, text = Tokenizer(str(put(tmp_path, "tokenizer.json", json.dumps(document)))), "Angela met Martin!! ดี"
    ((tokens, _),) = tokenizer.whole([(text,)])
    assert [text[start:end] for start, end in tokenizer.words(text, tokens.ids)[1]] == wanted
