"""Which columns of a table go to which input."""

import pytest

from onnxdrop.errors import InputError
from tests.data.specs import open_source, put, spec, values

WIDE = "Name,Body Mass,b,c,kind\n007,1,2,3,cat\n=1+1,4,5,6,dog\n"


@pytest.mark.parametrize("columns", ["body_mass,B,c", "BODY MASS:c", "2-4", "2:4", ["2", "b:c"], "x=2:4"])
def test_columns_by_name_position_and_range(tmp_path, columns):
    assert values(open_source(put(tmp_path, "a.csv", WIDE), columns=columns)) == [[1, 2, 3], [4, 5, 6]]


def test_a_row_of_group_names_above_the_header(tmp_path):
    source = open_source(put(tmp_path, "a.csv", "Who,Size,Size,Size,What\n" + WIDE), columns="body mass:c")
    assert values(source) == [[1, 2, 3], [4, 5, 6]]


def test_ids_and_labels_are_never_features(tmp_path):
    source = open_source(put(tmp_path, "a.csv", WIDE), id_column="name", label_column="KIND")
    (batch,) = source.batches(5)
    assert (batch.inputs["x"].tolist(), batch.ids) == ([[1, 2, 3], [4, 5, 6]], ["007", "=1+1"])
    assert batch.labels.tolist() == source.labels().tolist() == ["cat", "dog"]
    with pytest.raises(InputError, match="holds the labels"):
        open_source(tmp_path / "a.csv", columns="2:4", label_column="c")
    with pytest.raises(InputError, match=r"column 1 .* holds the ids"):
        open_source(tmp_path / "a.csv", columns="1:3", id_column="name")


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [(WIDE, "b,c,d", "no column 'd'. Its 5 columns are 'Name'"), ("a,a,b\n1,2,3\n", "a,b", "2 columns named 'a'")],
)
def test_a_column_that_cannot_be_found(tmp_path, content, columns, message):
    with pytest.raises(InputError, match=message):
        open_source(put(tmp_path, "a.csv", content), columns=columns)


def test_a_second_file_is_read_in_the_first_ones_column_order(tmp_path):
    first = put(tmp_path, "a.csv", "a,b,c\n1,2,3\n")
    assert values(open_source([first, put(tmp_path, "b.csv", "C,a,b\n6,4,5\n")])) == [[1, 2, 3], [4, 5, 6]]
    with pytest.raises(InputError, match="other columns"):
        open_source([first, put(tmp_path, "c.csv", "a,b,d\n4,5,6\n")])


def test_several_inputs_from_one_table(tmp_path):
    path = put(tmp_path, "a.csv", "city,Age,p,q\nOslo,9007199254740993,0.5,1\nRome,4,2,TRUE\n")
    specs = [spec("n", 1, name="age", dtype="int64"), spec("n", name="city", dtype=object), spec("n", 2)]
    source = open_source(path, specs, columns="x=p:q")
    assert values(source, "age") == [[9007199254740993], [4]]
    assert values(source, "city") == ["Oslo", "Rome"]
    assert values(source) == [[0.5, 1], [2, 1]]


@pytest.mark.parametrize(("columns", "row", "told"), [("1:3", [6, 7, 8], True), ("2:4", [6, 7, 8], False)])
def test_numbers_in_columns_under_a_header_of_numbers(tmp_path, columns, row, told):
    source = open_source(put(tmp_path, "a.csv", "0,1,2,3\n5,6,7,8\n"), columns=columns, header=True)
    assert values(source) == [row]
    assert any("not as a position" in notice for notice in source.notices) == told


@pytest.mark.parametrize("columns", ["a:d", "x=a:d", "1:4"])
def test_a_range_matches_a_later_file_by_name(tmp_path, columns):
    paths = [put(tmp_path, "a.csv", "a,b,c,d\n1,2,3,4\n"), put(tmp_path, "b.csv", "a,C,b,d\n1,3,2,4\n")]
    assert values(open_source(paths, [spec("n", 4)], columns=columns)) == [[1, 2, 3, 4]] * 2


def test_the_files_of_several_inputs_must_agree_on_their_ids(tmp_path):
    specs = [spec("n", 1), spec("n", 1, name="z")]
    first = put(tmp_path, "a.csv", "id,a\nt,0\nu,1\nv,2\n")
    assert values(open_source([f"x={first}", f"z={first}"], specs, id_column="id")) == [[0], [1], [2]]
    second = put(tmp_path, "b.csv", "id,b\nt,0\nv,20\nu,10\n")
    with pytest.raises(InputError, match=r"row 2 has the id 'u' in .*a.csv, but 'v' in .*b.csv"):
        values(open_source([f"x={first}", f"z={second}"], specs, id_column="id"))
