import numpy as np
import pytest

from onnxdrop.calibration.labels import encode
from onnxdrop.data import read_labels
from onnxdrop.errors import InputError
from onnxdrop.notices import Notices

PETS = ["Cat", "dog", "guinea pig"]


@pytest.mark.parametrize(
    ("labels", "names", "notice"),
    [
        ([2, 0, 1], None, None),
        ([[2.0], [0.0], [1.0]], PETS, None),
        (["2", " 0", "1.0"], None, None),
        (["guinea pig", "cat ", "DOG"], PETS, None),
        (np.array([b"guinea pig", b"Cat", b"dog"]), PETS, None),
        (np.array(["guinea pig", "Cat", "dog"], object), PETS, None),
        ([[0, 0, 1], [1, 0, 0], [0, 1, 0]], None, None),
        ([3.0, 1.0, 2.0], ["1", "2", "3"], None),
        (["many", "1", "2"], ["1", "2", "many"], None),
        (["A", "a", "b"], ["a", "b", "A"], None),
        ([0, 2, 1], ["2", "1", "0"], "read as names"),
        ([2, 0, 1], ["1", "2", "3"], "read as class indices"),
    ],
)
def test_classes_come_as_numbers_or_names(labels, names, notice):
    notices = Notices()
    assert encode(np.asarray(labels), 3, True, 3, names, notices).tolist() == [2, 0, 1]
    assert [notice in each for each in notices] == ([True] if notice else [])


@pytest.mark.parametrize("labels", [[True, False], ["TRUE", "false"], [1, 0]])
@pytest.mark.parametrize("names", [None, ["no", "yes"]])
def test_two_classes_may_be_truth_values(labels, names):
    assert encode(np.array(labels), 2, True, 2, names, []).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("labels", "names", "message"),
    [
        ([0, 1], None, "3 input rows, but 2 labels, from 0 to 1"),
        (1, None, "3 input rows, but 1 labels"),
        (["cat", "dgo", "dog"], PETS, r"row 1 .* 'dgo', which is an unknown class. The classes are 'Cat', 'dog'"),
        (["cat", "dog", "dog"], None, "row 0 .* 'cat', .* --class-names"),
        ([1, 2, 3], None, "row 2 .* is 3, .* 0 to 2. If the labels count from 1"),
        ([0, -1, 2], PETS, "row 1 .* is -1,"),
        ([0, 1.5, 2], None, "row 1 .* is 1.5,"),
        ([0, 1, np.nan], None, "row 2 .* is nan,"),
        (["0", "", "1"], None, "row 1 .* is '',"),
        ([0, 1, 2], ["a", "b"], "3 classes, but 2 class names"),
        (["a", "b", "a"], ["a", "b", "a"], r"names the classes \[0, 2\] alike"),
        ([[1, 1, 0]] * 3, None, "one class a row"),
    ],
)
def test_bad_classes_are_refused(labels, names, message):
    with pytest.raises(InputError, match=message):
        encode(np.array(labels), 3, True, 3, names, [])


def test_targets_come_as_numbers_or_text():
    assert encode(np.array(["1.5", " -2e3"]), 2, False, 1, None, []).tolist() == [[1.5], [-2000]]


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["1", "low"], "row 1 .* 'low'"), ([np.inf, 1], "row 0 .* inf"), ([[1, 2], [3, 4]], "a row has 2 labels")],
)
def test_bad_targets_are_refused(labels, message):
    with pytest.raises(InputError, match=message):
        encode(np.array(labels), 2, False, 1, None, [])


def test_one_hot_columns_follow_their_names(tmp_path):
    (tmp_path / "y.csv").write_text("cat,guinea_pig,dog\n0,1,0\n1,0,0\n0,0,1\n")
    assert read_labels(tmp_path / "y.csv", rows=3, classes=PETS).argmax(axis=1).tolist() == [2, 0, 1]
