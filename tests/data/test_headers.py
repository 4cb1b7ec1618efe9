"""Whether the first lines of a table are a title, a header or rows."""

import numpy as np
import pytest

from onnxdrop.errors import InputError
from tests.data.specs import BODY, ROWS, open_source, put, spec, values

TEXTS = [spec("n", dtype=object)]


def test_the_header_option_overrides_the_guess(tmp_path):
    assert values(open_source(put(tmp_path, "a.csv", "2021,2022,2023\n" + BODY), header=True)) == ROWS
    assert values(open_source(put(tmp_path, "b.csv", "0,1,2\n" + BODY), header=False)) == [[0, 1, 2], *ROWS]


def test_rows_that_count_up_are_data(tmp_path):
    rows = np.arange(30).reshape(3, 10)
    np.savetxt(tmp_path / "a.csv", rows, "%d", ",")
    assert values(open_source(tmp_path / "a.csv", [spec("n", 10)])) == rows.tolist()


@pytest.mark.parametrize("header", [range(1, 11), range(2015, 2025), np.arange(400, 405, 0.5)])
def test_a_first_row_in_even_steps_is_not_taken_for_data_unasked(tmp_path, header):
    rows = np.random.default_rng(0).integers(0, 99, (3, 10))
    np.savetxt(tmp_path / "a.csv", [header, *rows], "%g", ",")
    with pytest.raises(InputError, match="--header or --no-header"):
        open_source(tmp_path / "a.csv", [spec("n", 10)])
    assert values(open_source(tmp_path / "a.csv", [spec("n", 10)], header=True)) == rows.tolist()


@pytest.mark.parametrize(
    ("content", "options", "texts"),
    [
        ("text\nwarm\nbad\ndull\n10\n", {}, ["warm", "bad", "dull", "10"]),
        ("body\nwarm\nbad\ndull\n10\n", {"columns": "body"}, ["warm", "bad", "dull", "10"]),
        ("warm\nbad\ndull\n10\n", {"header": False}, ["warm", "bad", "dull", "10"]),
        ("text\nwarm; good\nbad; 2\n", {}, ["warm; good", "bad; 2"]),
        ('"text"\n"warm, good"\n"bad, 2"\n', {}, ["warm, good", "bad, 2"]),
        ("text\nwarm, good\nbad, 2\n", {"delimiter": "tab"}, ["warm, good", "bad, 2"]),
        ("warm,,\nbad,neg,ann\ndull,neg,bo\n", {"header": False, "columns": "1"}, ["warm", "bad", "dull"]),
        ("May's reviews\n\ntext\nwarm\nbad\n", {}, ["warm", "bad"]),
        ("Reviews\nsku;body\n1;warm\n2;bad\n", {"columns": "2"}, ["warm", "bad"]),
        ("Reviews\nid,text\n1,warm\n2,bad\n", {"columns": "2"}, ["warm", "bad"]),
    ],
)
def test_no_text_passes_for_a_title(tmp_path, content, options, texts):
    assert values(open_source(put(tmp_path, "a.csv", content), TEXTS, **options)) == texts


def test_texts_under_one_name_are_not_cut_at_their_commas(tmp_path):
    with pytest.raises(InputError, match=r"row 1 \(line 2\) has 2 cells.* double quotes"):
        values(open_source(put(tmp_path, "a.csv", "text\nwarm, good\nbad, 2\ndull, 3\n"), TEXTS))


@pytest.mark.parametrize("content", ["warm,y\nbad,n\n", "why so,question\nno,answer\nhow so,question\n"])
def test_a_value_that_looks_like_a_name_makes_no_header(tmp_path, content):
    with pytest.raises(InputError, match="may be a header or a row"):
        open_source(put(tmp_path, "a.csv", content), TEXTS, columns="1")


@pytest.mark.parametrize("corner", ["", "Name"])
def test_years_above_named_rows_are_not_run_as_a_row(tmp_path, corner):
    path = put(tmp_path, "a.csv", f"{corner},2019,2020,2021\nAnn,1,2,3\nBo,4,5,6\n")
    with pytest.raises(InputError, match="may be a header or a row"):
        open_source(path, id_column="1")
    assert values(open_source(path, id_column="1", header=True)) == [[1, 2, 3], [4, 5, 6]]


@pytest.mark.parametrize("content", ["0\n0.5\n1.5\n", "0,1\n0.5,2\n1.5,2\n", "0,1,2\n5,6,7\n8,9,1\n"])
def test_a_first_row_that_may_number_the_columns_is_reported(tmp_path, content):
    source = open_source(put(tmp_path, "a.csv", content), [spec("n", "width")])
    assert len(values(source)) == 3
    assert ["give --header" in notice for notice in source.notices] == [True]
