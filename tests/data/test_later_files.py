"""Files that are read as a calibration's rows were, and tables whose name does not say that they are one."""

import pytest

from onnxdrop.errors import InputError
from onnxdrop.options.reading import Remembered
from tests.data.specs import open_source, put, spec, values

PAIR = [spec("batch", 2)]
IDS = [spec("batch", "length", name="input_ids", dtype="int64")]


@pytest.mark.parametrize(("delimiter", "first"), [(",", 1.125), (";", 1125), ("\t", 1125)])
def test_an_earlier_decimal_comma_does_not_hold_between_commas(tmp_path, delimiter, first):
    path = put(tmp_path, "a.csv", f"a{delimiter}b\n1.125{delimiter}2\n")
    before = Remembered({"decimal": ","}, {"x": ["a", "b"]}, 2)
    assert values(open_source(path, PAIR, remembered=before)) == [[first, 2]]


def test_names_that_are_numbers_are_found_in_another_order(tmp_path):
    before = Remembered({}, {"x": ["2020", "2021"]}, 2)
    source = open_source(put(tmp_path, "a.csv", "2021,2020\n1,2\n3,4\n"), PAIR, remembered=before)
    assert values(source) == [[2, 1], [4, 3]]
    assert "--no-header" in source.notices[0]


def test_an_option_that_reads_nothing_here_draws_a_notice(tmp_path):
    source = open_source(put(tmp_path, "a.csv", "a,b\n1,2\n"), PAIR, remembered=Remembered({}, {}, 2), bgr=True)
    assert "--bgr has no effect" in source.notices[0]


@pytest.mark.real
def test_single_texts_are_no_pairs(tmp_path):
    before = Remembered({"tokenizer": str(put(tmp_path, "vocab.txt", "[UNK]\n[CLS]\n[SEP]\na\n"))}, {"": ["q", "r"]}, 2)
    with pytest.raises(InputError, match="made on the column 'q', 'r'"):
        open_source(put(tmp_path, "a.txt", "a a\na\n"), IDS, remembered=before)


def test_numbers_from_r_write_table(tmp_path):
    assert values(open_source(put(tmp_path, "a.txt", '"a" "b"\n"1" 1.5 2\n"2" 4 5\n'), PAIR)) == [[1.5, 2], [4, 5]]


@pytest.mark.parametrize(
    "content",
    [
        ",0\n0,one two\n1,three\n",
        ",my notes\n7,one two\n3,three\n",
        '"","x"\n"1","one two"\n"2","three"\n',
        '"text"\n"1" "one two"\n"2" "three"\n',
        '"x"\r\n"1" "one two"\r\n"2" "three"\r\n',
    ],
)
def test_texts_with_an_index_in_a_txt_file(tmp_path, content):
    source = open_source(put(tmp_path, "a.txt", content), [spec("batch", dtype=object)])
    assert values(source) == ["one two", "three"]
