"""These need only the extra `text`, so CI also runs them on the oldest and the newest `tokenizers`."""

import json

import pytest

from onnxdrop.errors import InputError
from tests.data.specs import open_source, put, spec, values

pytestmark = pytest.mark.real

WORDS = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "a", "b", "##s"]
UNK, PAD, CLS, SEP, A, B, S = range(len(WORDS))
NAMES = ("input_ids", "token_type_ids", "attention_mask", "position_ids")


@pytest.fixture
def encode(tmp_path):
    """The inputs for one row, in the order of NAMES, and then the notices."""

    def run(*texts, length="length", tokenizer=None, **options):
        tokenizer = tokenizer or put(tmp_path, "vocab.txt", "\r\n".join(WORDS) + "\r\n")
        row = dict(zip("xy", texts, strict=False))
        specs = [spec("batch", length, name=name, dtype="int64") for name in NAMES]
        path = put(tmp_path, "a.jsonl", json.dumps(row))
        source = open_source(path, specs, tokenizer=str(tokenizer), columns=",".join(row), **options)
        return *(values(source, name)[0] for name in NAMES), source.notices

    return run


def test_a_text_that_just_fits_is_not_reported(encode):
    assert encode("As b c", max_length=6) == ([CLS, A, S, B, UNK, SEP], [0] * 6, [1] * 6, list(range(6)), [])
    ids, *_, (notice,) = encode("As b c", max_length=5)
    assert ids == [CLS, A, S, B, SEP]
    assert "truncated 1 text to 5 tokens" in notice


@pytest.mark.parametrize(
    ("sizes", "kept"),
    [((1, 9), (1, 4)), ((9, 2), (3, 2)), ((4, 4), (2, 3)), ((5, 4), (3, 2)), ((100_000, 100_001), (2, 3))],
)
def test_the_longer_text_of_a_pair_is_cut_first(encode, sizes, kept):
    ids, types, *_ = encode("a " * sizes[0], "b " * sizes[1], max_length=8)
    assert ids == [CLS, *[A] * kept[0], SEP, *[B] * kept[1], SEP]
    assert types == [0] * (kept[0] + 2) + [1] * (kept[1] + 1)


def test_special_tokens_within_a_text_are_cut_like_any_other(encode):
    ids, types, *_ = encode("[CLS]" * 4, "[SEP]" * 4, max_length=6)
    assert (ids, types) == ([CLS, CLS, SEP, SEP, SEP, SEP], [0, 0, 0, 1, 1, 1])


def test_a_fixed_length_is_padded_on_the_right(encode):
    ids, types, mask, positions, _ = encode("a", "b", length=7)
    assert ids == [CLS, A, SEP, B, SEP, PAD, PAD]
    assert (types, mask, positions) == ([0, 0, 0, 1, 1, 0, 0], [1, 1, 1, 1, 1, 0, 0], list(range(7)))


def test_a_tokenizer_file_gives_its_limit_and_padding_token_but_pads_nothing(encode, tmp_path):
    padding = {"strategy": {"Fixed": 9}, "direction": "Left", "pad_id": 3, "pad_type_id": 0, "pad_token": "-"}
    document = {
        "version": "1.0",
        "truncation": {"max_length": 3, "stride": 0, "strategy": "LongestFirst", "direction": "Left"},
        "padding": padding,
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        # Merges are pairs in today's files, and were strings in older ones.
        "model": {"type": "BPE", "vocab": {"a": 0, "b": 1, "ab": 2, "-": 3}, "merges": [["a", "b"]]},
    }
    path = put(tmp_path, "tokenizer.json", json.dumps(document))
    assert encode("ab", tokenizer=path)[0] == [2]
    assert encode("ab b a a", tokenizer=path)[0] == [1, 0, 0]
    assert encode("ab", tokenizer=path, length=2)[0] == [3, 2]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("vocab.txt", "a\nb\n", "is not BERT's"),
        ("tokenizer.json", "[]", "as a tokenizer"),
        ("tokenizer.json", '{"model": {"type": "Unheard"}}', "as a tokenizer"),
    ],
)
def test_a_file_that_is_no_tokenizer_is_refused(encode, tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        encode("a", tokenizer=put(tmp_path, name, content))


@pytest.mark.parametrize(("name", "content"), [("a.json", '[["a", "b b"], ["b", "a"]]'), ("a.jsonl", '["a", "b b"]\n')])
def test_a_list_of_two_texts_is_a_pair(tmp_path, name, content):
    vocabulary = str(put(tmp_path, "vocab.txt", "\n".join(WORDS)))
    specs = [spec("batch", "length", name="input_ids", dtype="int64")]
    source = open_source(put(tmp_path, name, content), specs, tokenizer=vocabulary)
    assert values(source, "input_ids")[0] == [CLS, A, SEP, B, B, SEP]
    with pytest.raises(InputError, match=r"holds \['a', 'b', 'a'\], where a text is expected"):
        list(open_source(put(tmp_path, "b.json", '[["a", "b", "a"]]'), specs, tokenizer=vocabulary))
