import json

import numpy as np
import pytest

from onnxdrop.data import read_class_names, read_labels
from onnxdrop.errors import InputError
from tests.data.specs import put


@pytest.mark.parametrize(
    ("name", "content", "labels"),
    [
        ("a.csv", "1\n0\n2\n", [1, 0, 2]),
        ("a.csv", "digit\n1\n0\n", [1, 0]),
        ("a.csv", ",y\n0,7\n1,8\n", [7, 8]),
        ("a.csv", "a;b\n1,5;2\n3;4\n", [[1.5, 2], [3, 4]]),
        ("a.csv", "price\n1,5\n2,25\n3\n", [1.5, 2.25, 3]),
        ("a.csv", "Label\ncat\ndog\n", ["cat", "dog"]),
        ("a.csv", "Pets of May\n\nlabel\ncafe\u0301\nred\u00a0fox\n", ["caf\u00e9", "red fox"]),
        ("a.txt", "cat\ndog\nbird\n", ["cat", "dog", "bird"]),
        ("a.txt", "sea lion\nred fox\n", ["sea lion", "red fox"]),
        ("a.txt", "type 1\ntype 2\n", ["type 1", "type 2"]),
        ("a.json", '["cat", "dog"]', ["cat", "dog"]),
        ("a.jsonl", '{"y": 1}\n{"y": 0}\n', [1, 0]),
    ],
)
def test_labels(tmp_path, name, content, labels):
    assert read_labels(put(tmp_path, name, content)).tolist() == labels


def test_labels_in_arrays_keep_their_shape(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros(2), y=np.ones((2, 3, 3), np.uint8))
    assert read_labels(f"{tmp_path / 'a.npz'}:y").shape == (2, 3, 3)
    with pytest.raises(InputError, match="Pick the labels"):
        read_labels(tmp_path / "a.npz")


def test_class_names_from_every_source(tmp_path):
    names = [f"class {at}" for at in range(12)]
    put(
        tmp_path,
        "config.json",
        json.dumps({"id2label": {str(at): name for at, name in enumerate(names)}}, sort_keys=True),
    )
    listed = put(tmp_path, "a.txt", "\r\n".join([*names, "", ""]).encode("utf-16"))
    for source in (", ".join(names), tmp_path, listed, put(tmp_path, "a.json", json.dumps(names))):
        assert read_class_names(source) == names


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [("a.txt", "a\n\nb\n", "class 1 has no name"), ("a.json", '{"id2label": {"1": "a"}}', "numbers them from 0")],
)
def test_class_names_with_a_gap(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        read_class_names(put(tmp_path, name, content))


@pytest.mark.parametrize(
    ("content", "names"),
    [
        ('"cat"\n"dog, ""big"""\n', ["cat", 'dog, "big"']),
        ('"cat","dog"\n', ["cat", "dog"]),
        ('1,"dog, big"\n0,cat\n', ["cat", "dog, big"]),
        ("0: cat\n1: dog\n", ["cat", "dog"]),
        ("0 stars\n1 star\n", ["0 stars", "1 star"]),
        ("0,5\n1,5\n", ["0,5", "1,5"]),
    ],
)
def test_quoted_and_numbered_class_names(tmp_path, content, names):
    path = tmp_path / "names.csv"
    path.write_text(content)
    assert read_class_names(path) == names
