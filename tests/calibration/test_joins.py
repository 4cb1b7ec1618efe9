"""Labels go to the rows whose ids they have."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import parser

import onnxdrop
from onnxdrop.calibration.examples import Examples
from onnxdrop.data.labels import read_row_labels
from onnxdrop.errors import InputError
from onnxdrop.notices import Notices
from onnxdrop.predict.predictor import Predictor
from tests.data.specs import put

HEAD = '<ir_version: 8, opset_import: ["": 15]> g '
DROPOUT = "p = Constant<value = float {0.01}>() logits = Dropout(%s, p)"
MODEL = parser.parse_model(HEAD + "(float[n,2] x) => (float[n,2] logits) {" + DROPOUT % "x" + "}")
BY_COLOUR = parser.parse_model(
    HEAD
    + "(float[n,3,2,2] x) => (float[n,3] logits) { m = ReduceMean<axes=[2,3], keepdims=0>(x) "
    + DROPOUT % "m"
    + "}"
)
PREDICTOR = Predictor(MODEL, {"seed": 0})
ROWS = "id,a,b\n7,1,2\n3,3,4\n5,5,6\n"


def paired(folder, rows, labels, name="l.csv", key="", notices=None, **options):
    examples = Examples(PREDICTOR, put(folder, "rows.csv", rows), **options)
    path = f"{put(folder, name, labels)}{key}"
    return read_row_labels(path, examples.wanted(), Notices() if notices is None else notices).tolist()


@pytest.mark.parametrize("options", [{"id_column": "id"}, {"exclude": "id"}, {"columns": "a,b"}], ids=str)
@pytest.mark.parametrize(
    ("name", "labels", "key"),
    [
        ("l.csv", "id,label\n3,y\n5,z\n7,x\n", ""),
        ("l.csv", "id,label\n3,y\n5,z\n7,x\n", ":label"),
        ("l.csv", "kind;ID\ny;3\nz;5\nx;7\n", ""),
        ("l.csv", "patient,kind\n3,y\n5,z\n7,x\n", ""),
        ("l.csv", ",kind\n3,y\n5,z\n7,x\n", ""),
        ("l.csv", "3,y\n5,z\n7,x\n", ""),
        ("l.csv", "id,label\n003,y\n5.0,z\n 7 ,x\n", ""),
        ("l.csv", "id,label\n3,y\n5,z\n7,x\n3,y\n", ""),
        ("l.csv", "id,label\n1,\n3,y\n5,z\n7,x\n1,w\n", ""),
        ("l.csv", ",id,label\n0,3,y\n1,5,z\n2,7,x\n", ""),
        ("l.jsonl", '{"id": 3, "label": "y"}\n{"id": 5, "label": "z"}\n{"id": 7, "label": "x"}', ""),
        ("l.json", json.dumps({"3": "y", "5": "z", "7": "x"}), ""),
        # No ids, or only a count of the labels.
        ("l.csv", "label\nx\ny\nz\n", ""),
        ("l.csv", ",label\n0,x\n1,y\n2,z\n", ""),
    ],
)
def test_labels_as_people_list_them(tmp_path, name, labels, key, options):
    assert paired(tmp_path, ROWS, labels, name, key, **options) == ["x", "y", "z"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("id,label\n3,y\n5,z\n8,x\n", "1 of the 3 rows has no label in .*l.csv: '7'"),
        ("id,label\n1,y\n2,z\n4,x\n", "3 of the 3 rows have no label"),
        ("patient,label\n3,y\n5,z\n8,x\n", "no label .* its column 'patient'"),
        ("id,label\n3,y\n5,z\n7,x\n3,w\n", "two labels for the id '3', in its rows 1 and 4"),
        ("id\n3\n5\n7\n", "holds only the rows' ids"),
        ("id,label\n3,y\n5,\n7,x\n", r"row 2 \(line 3\), column 2 \('label'\) is empty"),
    ],
)
def test_ids_that_do_not_pair_up_are_refused(tmp_path, labels, message):
    with pytest.raises(InputError, match=message):
        paired(tmp_path, ROWS, labels, id_column="id")


def test_spare_labels_are_told(tmp_path):
    paired(tmp_path, ROWS, "id,label\n3,y\n5,z\n7,x\n", notices=(notices := Notices()), id_column="id")
    assert not notices
    paired(tmp_path, ROWS, "id,label\n3,y\n5,z\n7,x\n9,x\n", notices=notices, id_column="id")
    assert [each.code for each in notices] == ["spare-labels"]


def test_an_id_may_repeat(tmp_path):
    rows = "id,a,b\n7,1,2\n3,3,4\n7,5,6\n"
    assert paired(tmp_path, rows, "id,label\n7,x\n3,y\n7,z\n", id_column="id") == ["x", "y", "z"]
    assert paired(tmp_path, rows, "id,label\n3,y\n7,x\n", id_column="id") == ["x", "y", "x"]


def test_an_id_may_have_two_columns(tmp_path):
    rows, labels = "who,visit,a,b\nk,1,1,2\nk,2,3,4\nm,1,5,6\n", "visit,who,y\n1,m,2\n1,k,0\n2,k,1\n"
    assert paired(tmp_path, rows, labels, id_column="who,visit") == [0, 1, 2]


def test_an_index_that_was_made_afresh_names_nothing(tmp_path):
    counted, split = ",a,b\n0,1,2\n1,3,4\n2,5,6\n", ",a,b\n7,1,2\n3,3,4\n5,5,6\n"
    assert paired(tmp_path, counted, ",label\n9,x\n1,y\n4,z\n") == ["x", "y", "z"]
    assert paired(tmp_path, split, ",label\n0,x\n1,y\n2,z\n") == ["x", "y", "z"]
    assert paired(tmp_path, split, ",label\n3,y\n7,x\n5,z\n") == ["x", "y", "z"]
    assert paired(tmp_path, counted, ",label\n2,z\n0,x\n1,y\n") == ["x", "y", "z"]


@pytest.mark.parametrize("name", ["order_no", "sku", "E-mail"])
@pytest.mark.parametrize("key", ["", ":label"])
def test_any_column_that_tells_the_rows_apart_on_both_sides_is_an_id(tmp_path, name, key):
    rows, labels = f"a,{name},b\n1,K7,2\n3,K3,4\n5,K5,6\n", f"label,{name}\ny,K3\nz,K5\nx,K7\n"
    assert paired(tmp_path, rows, labels, key=key, columns="a,b") == ["x", "y", "z"]


@pytest.mark.parametrize("cells", [("Oslo", "Oslo", "Rome"), ("Bern", "Kiev", "Oslo")])
def test_a_shared_column_whose_cells_repeat_or_differ_is_no_id(tmp_path, cells):
    rows = "town,a,b\n" + "".join(f"{cell},1,2\n" for cell in cells)
    labels = "town,label\nRome,x\nOslo,y\nOslo,z\n"
    assert paired(tmp_path, rows, labels, key=":label", columns="a,b") == ["x", "y", "z"]


def test_an_order_that_comes_from_a_counting_index_is_told(tmp_path):
    counted, notices = ",a,b\n0,1,2\n1,3,4\n2,5,6\n", Notices()
    paired(tmp_path, counted, ",label\n0,x\n1,y\n2,z\n", notices=notices)
    assert not notices
    paired(tmp_path, counted, ",label\n2,z\n0,x\n1,y\n", notices=notices)
    assert [each.code for each in notices] == ["joined-by-index"]


def test_a_column_of_labels_is_no_id(tmp_path):
    rows = "id,a,b\n1,1,2\n0,3,4\n"
    assert paired(tmp_path, rows, "0\n1\n", id_column="id") == [0, 1]
    assert paired(tmp_path, rows, "class_id,note\n0,a\n1,b\n", key=":class_id", id_column="id") == [0, 1]


@given(st.lists(st.integers(0, 999), min_size=2, max_size=12, unique=True), st.sampled_from(["{}", "k{}"]), st.data())
def test_each_row_gets_its_own_label_in_any_order(tmp_path_factory, ids, spelling, data):
    used = data.draw(st.permutations(ids))[: data.draw(st.integers(1, len(ids)))]
    rows = "id,a,b\n" + "".join(f"{spelling.format(each)},1.5,2\n" for each in used)
    labels = "id,label\n" + "".join(f"{spelling.format(each)},{each + 0.5}\n" for each in ids)
    assert paired(tmp_path_factory.getbasetemp(), rows, labels, id_column="id") == [each + 0.5 for each in used]


def accuracy(*given, **options):
    return onnxdrop.evaluate(*given, seed=0, **options).to_dict()["metrics"]["accuracy"]["one_pass"]["value"]


def test_arrays_and_mappings_with_ids(tmp_path):
    ids, truth = np.arange(100, 190), np.arange(90) % 2
    np.savez(tmp_path / "x.npz", x=9 * np.eye(2, dtype="f")[truth] + ids[:, None] / 99, id=ids)
    np.savez(tmp_path / "y.npz", y=truth[::-1], id=ids[::-1])
    for labels in (f"{tmp_path / 'y.npz'}:y", dict(zip(ids[::-1], truth[::-1], strict=True))):
        assert accuracy(MODEL, tmp_path / "x.npz", labels, id_column="id") == 1


@pytest.mark.real
def test_frames_are_joined_by_their_indexes_or_their_ids():
    import pandas as pd
    import polars as pl

    truth, ids = np.arange(90) % 2, [f"k{at}" for at in range(90)]
    frame = pd.DataFrame(9 * np.eye(2)[truth] + np.arange(90)[:, None] / 99, ids, ["a", "b"])
    series = pd.Series(truth, ids).sample(frac=1, random_state=0)
    assert accuracy(MODEL, frame, series) == accuracy(MODEL, frame[:80], series.to_frame("label")) == 1
    assert accuracy(MODEL, frame.reset_index(drop=True), pd.Series(truth).sample(frac=1, random_state=0)) == 1
    assert accuracy(MODEL, frame, pd.Series(truth)) == 1
    labels = pl.DataFrame({"id": list(series.index), "label": series.to_numpy()})
    assert accuracy(MODEL, pl.from_pandas(frame.reset_index(names="id")), labels, id_column="id") == 1
    groups = onnxdrop.evaluate(MODEL, frame[:81], series, by=series.map({0: "even", 1: "odd"})).groups
    assert (groups["even"].rows, groups["odd"].rows) == (41, 40)
    with pytest.raises(InputError, match="1 of the 90 rows has no label in the labels"):
        accuracy(MODEL, frame, series[1:])


@pytest.fixture
def photos(tmp_path):
    """Each has the colour of its folder, and its name is in the other folders too if its number is under 5."""
    from PIL import Image

    found = {}
    for label, name in enumerate(["ant", "bee", "cow"]):
        (tmp_path / "photos" / name).mkdir(parents=True)
        for at in range(30):
            path = tmp_path / "photos" / name / f"{at + 100 * label * (at >= 5)}.png"
            Image.new("RGB", (2, 2), tuple(200 * (each == label) + at for each in range(3))).save(path)
            found[path] = label
    return found


@pytest.mark.real
def test_a_folder_for_each_class_needs_no_names(photos, tmp_path):
    assert accuracy(BY_COLOUR, tmp_path / "photos", "folder", image_scale=1) == 1
    calibration = onnxdrop.calibrate(BY_COLOUR, tmp_path / "photos", "folder", image_scale=1 / 50)
    rows = onnxdrop.infer(BY_COLOUR, list(photos), calibration=calibration).rows
    assert [row["logits.label"] for row in rows] == [path.parent.name for path in photos]
    with pytest.raises(InputError, match="3 classes, but the images lie in 2 folders"):
        accuracy(BY_COLOUR, list(photos)[:60], "folder", image_scale=1)


@pytest.mark.real
@pytest.mark.parametrize(
    ("header", "line"),
    [
        ("image,breed\n", "{0.name},{1}\n"),
        ("id,label\n", "{0.stem},{1}\n"),
        ("label,file\n", "{1},D:\\old\\{0.parent.name}\\{0.name}\n"),
        ("", "{0.name} {1}\n"),
        ("", "./{0.parent.name}/{0.name},{1}\n"),
    ],
)
def test_labels_go_to_the_images_that_they_name(photos, tmp_path, header, line):
    given = {path: label for path, label in photos.items() if "parent" in line or int(path.stem) >= 5}
    labels = put(tmp_path, "labels.txt", header + "".join(line.format(*each) for each in reversed(given.items())))
    assert accuracy(BY_COLOUR, list(given), labels, image_scale=1) == 1


@pytest.mark.real
def test_a_name_that_two_images_have_is_refused(photos, tmp_path):
    labels = put(tmp_path, "l.csv", "file,label\n" + "".join(f"{name},0\n" for name in {path.name for path in photos}))
    with pytest.raises(InputError, match=r"'0.png' in .* could be both .*ant.* and .*bee"):
        accuracy(BY_COLOUR, tmp_path / "photos", labels, image_scale=1)


@pytest.mark.real
def test_a_frame_of_paths_may_hold_their_labels(photos):
    import pandas as pd

    frame = pd.DataFrame({"path": list(map(str, photos)), "label": list(photos.values())})
    assert accuracy(BY_COLOUR, frame, "label", image_scale=1) == 1
    assert accuracy(BY_COLOUR, frame["path"], frame["label"][::-1], image_scale=1) == 1
    assert accuracy(BY_COLOUR, frame, "folder", image_scale=1) == 1
