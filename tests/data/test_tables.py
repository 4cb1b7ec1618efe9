import csv
import gzip
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxdrop import limits
from onnxdrop.errors import InputError, OptionError
from tests.data.specs import BODY, ROWS, open_source, put, spec, values

CLEAN = "größe,b,c\n" + BODY
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")

SAME = {
    "no header": BODY,
    "no last newline": BODY.rstrip(),
    "byte-order mark": BODY.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "utf-32": CLEAN.encode("utf-32"),
    "windows-1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "decimal commas": EUROPEAN,
    "decimal commas, no header": EUROPEAN.partition("\n")[2],
    "quoted decimal commas": '"1,5",2,3\n4,"5,25",-6\n"1200,5","0,125",9\n',
    "grouped with points": EUROPEAN.replace("1200", "1.200"),
    "grouped with narrow spaces": EUROPEAN.replace("1200", "1\u202f200"),
    "grouped with commas": CLEAN.replace("1200.5", '"1,200.5"'),
    "typographic minus": CLEAN.replace("-", "\u2212"),
    "full-width digits": CLEAN.replace("1.5", "\uff11\uff0e\uff15"),
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "aligned with spaces": "  1.5    2      3\n    4    5.25  -6\n1200.5   0.125  9\n",
    "single spaces": CLEAN.replace(",", " "),
    "spaces": CLEAN.replace(",", " , "),
    "spaces around quotes": ' "a" , "b" , "c" \n' + BODY,
    "blank lines": "\n\n" + CLEAN.replace("\n", "\n\n"),
    "empty rows": CLEAN + ",,\n,,\n",
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "margin": "".join(f",{line}\n" for line in CLEAN.splitlines()),
    "title": "Measurements of May\n\n" + CLEAN,
    "title with a comma": "Lab 3, second run\nExported 2024\n" + EUROPEAN,
    "padded title": "Measurements,,\nYear,2024,\n,,\n" + CLEAN,
    "title without a header": "Measurements\n" + BODY,
    "sep line": "sep=;\n" + EUROPEAN,
    "numpy header": "# a b c\n" + BODY.replace(",", " "),
    "pandas index": ",a,b,c\n" + "".join(f"{at},{line}\n" for at, line in enumerate(BODY.splitlines())),
    "pandas defaults": ",0,1,2\n" + "".join(f"{at},{line}\n" for at, line in enumerate(BODY.splitlines())),
    "pandas numbered columns": "0,1,2\n" + BODY,
    "r row names": '"a","b","c"\n' + "".join(f'"{at}",{line}\n' for at, line in enumerate(BODY.splitlines(), 1)),
}


@pytest.mark.parametrize("form", SAME)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, form):
    assert values(open_source(put(tmp_path, "a.csv", SAME[form]))) == ROWS


def test_a_compressed_file_reads_the_same(tmp_path):
    assert values(open_source(put(tmp_path, "a.csv.gz", gzip.compress(EUROPEAN.encode("utf-16"))))) == ROWS


@pytest.mark.parametrize(
    ("content", "told"),
    [
        ("Measurements\n" + CLEAN, "skipped line 1 as a title"),
        (BODY.replace("-6\n", "-6\n\n,,\n"), "skipped 2 blank lines between rows, from line 3"),
        ("0,1,2\n" + BODY, "line 1 counts the columns"),
        (SAME["pandas index"], "left out the unnamed column 1"),
        (CLEAN.encode("cp1252"), "Windows-1252"),
    ],
)
def test_what_is_skipped_or_assumed_is_reported(tmp_path, content, told):
    source = open_source(put(tmp_path, "a.csv", content))
    assert values(source) == values(source) == ROWS
    assert [told in notice for notice in source.notices] == [True]


def test_a_clean_file_draws_no_notice(tmp_path):
    source = open_source(put(tmp_path, "a.csv", CLEAN + "\n\n"))
    assert (values(source), source.notices) == (ROWS, [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("5.25", ""), r"row 2 \(line 3\), column 2 \('b'\) is empty"),
        (CLEAN.replace("5.25", "n/a"), r"row 2 \(line 3\), column 2 \('b'\) holds 'n/a'"),
        (CLEAN.replace("5.25", "nan"), "row 2 .* not a finite number"),
        (CLEAN.replace("5.25", "1e999"), "row 2 .* not a finite number"),
        (CLEAN.replace("5.25", "1_0"), "row 2 .* holds '1_0'"),
        (CLEAN.replace("5.25", "1e39"), "row 2 .* cannot hold as float32"),
        # A damaged first row must not pass for a header or a title.
        (BODY.replace("1.5", "x"), r"row 1 \(line 1\), column 1 holds 'x'"),
        (BODY.replace("1.5,2,3", "x,2,"), r"row 1 \(line 1\), column 1 holds 'x'"),
        (BODY.replace("1.5,2,3", "NA,NA,NA"), "row 1 .* holds 'NA'"),
        (BODY.replace("1.5,2,3", "1.5,,"), "row 1 .* column 2 is empty"),
        (BODY.replace("1.5,2,3", "1.5,2"), r"row 1 \(line 1\) has 2 cells"),
        (CLEAN.replace("4,", ""), r"row 2 \(line 3\) has 2 cells, but the table has 3"),
        (CLEAN.replace("5.25", "5,25"), r"row 2 \(line 3\) has 4 cells"),
        (CLEAN + CLEAN, "row 4 .* holds 'größe'"),
        (CLEAN.replace("5.25", '"5.25'), "line 3: a quoted cell does not end"),
        (EUROPEAN.replace("5,25", "5.25"), "decimal mark is taken to be ','"),
        ("1,234;2;3\n4;5;6\n", "--decimal"),
        ("1.234;2;3\n4;5;6\n", "--decimal"),
        ("1,2\n3,4\n", r"expects float32 \[batch, 3\], but .* gives 2 columns"),
        ("a,b,c\n", "a header and no rows"),
        ("", "holds no rows"),
        (b"PK\x03\x04rest", "Save the sheet as CSV"),
        (b"1,2,3\n" * 9 + b"4,\0,6\n", "NUL bytes"),
    ],
)
def test_a_bad_file_is_an_error_that_names_the_place(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        values(open_source(put(tmp_path, "a.csv", content)))


def test_a_file_that_mixes_encodings_is_not_read_in_silence(tmp_path):
    source = open_source(put(tmp_path, "a.csv", "é,è,".encode() + b"\xfc\n1,2,3\n"))
    assert any("is not UTF-8" in text for text in source.notices)


SENTENCES = {
    "cp874": "วันนี้รถไฟมาสายสองชั่วโมง",
    "cp932": "今日は電車が二時間遅れました",
    "cp936": "今天的火车晚点了两个小时",
    "cp949": "오늘 기차가 두 시간 늦었다",
    "cp950": "今天的火車晚點了兩個小時",
    "cp1250": "Pociąg spóźnił się dziś o dwie godziny",
    "cp1251": "Поезд сегодня опоздал на два часа",
    "cp1252": "Le train était déjà très en retard",
    "cp1253": "Το τρένο άργησε δύο ώρες σήμερα",  # noqa: RUF001
    "cp1254": "Tren bugün iki saat geç kaldı, çok kızgınım ağabey",  # noqa: RUF001
    "cp1255": "הרכבת איחרה היום בשעתיים",
    "cp1256": "تأخر القطار ساعتين اليوم",
    "cp1257": "Šiandien traukinys vėlavo dvi valandas, ačiū už kantrybę",
}


@pytest.mark.parametrize("plain_rows", [0, 20_000])
@pytest.mark.parametrize("page", SENTENCES)
def test_text_in_any_windows_code_page_is_read_among_numbers(tmp_path, page, plain_rows):
    text = "id;a;b;c\r\n" + "x;1,5;2,25;3\r\n" * plain_rows + f"{SENTENCES[page]};1;2;3\r\n" + "y;4;5;6\r\n" * 500
    source = open_source(put(tmp_path, "a.csv", text.encode(page)), id_column="id")
    assert [each for batch in source for each in batch.ids][plain_rows] == SENTENCES[page]


@pytest.mark.parametrize("word", ["größe", "naïve", "Müller", "°C", "£5", "Søren"])
def test_one_western_word_is_no_other_code_page(tmp_path, word):
    source = open_source(put(tmp_path, "a.csv", f"id,a,b,c\n{word},1,2,3\n".encode("cp1252")), id_column="id")
    assert next(iter(source)).ids == [word]


@pytest.mark.parametrize("last", ["5 6.5 ?", "5 6.5 NA", "5 6.5 north"])
def test_spaces_split_lines_that_hold_gaps_or_words_too(tmp_path, last):
    source = open_source(put(tmp_path, "a.data", f"1 2.5 ?\n3 4.5 8\n{last}\n"), [spec("n", 2)], columns="1:2")
    assert values(source) == [[1, 2.5], [3, 4.5], [5, 6.5]]


def test_a_number_in_json_has_no_decimal_mark(tmp_path):
    path = put(tmp_path, "a.json", json.dumps([{"a": 1.234, "b": "2,5", "c": "1.234"}]))
    assert values(open_source(path, [spec("n", 3, dtype="float64")], decimal=",")) == [[1.234, 2.5, 1234]]


def test_a_fault_far_down_the_file_names_its_own_row(tmp_path):
    source = open_source(put(tmp_path, "a.csv", "a,b,c\n" + "1,2,3\n" * 24_999 + "1,2,é\n"))
    with pytest.raises(InputError, match=r"row 25000 \(line 25001\), column 3"):
        list(source)


def test_decimal_commas_that_start_late_are_read(tmp_path):
    assert values(open_source(put(tmp_path, "a.csv", "1;2;3\n" * 12_000 + "1,5;2;3\n")))[-1] == [1.5, 2, 3]


@pytest.mark.parametrize(("decimal", "first"), [(",", 1.25), (".", 1250)])
def test_the_decimal_option_settles_a_doubt(tmp_path, decimal, first):
    assert values(open_source(put(tmp_path, "a.csv", "1,250;2;3\n"), decimal=decimal)) == [[first, 2, 3]]


@pytest.mark.parametrize("content", ["Title\nx\n1\n2.5\n", "x\n1\n2.5\n", "x\n1\n2,5\n", "1\n2.5\n"])
def test_a_table_of_one_column(tmp_path, content):
    assert values(open_source(put(tmp_path, "a.csv", content), [spec("n", 1)])) == [[1], [2.5]]


def test_prose_for_a_model_of_token_ids_asks_for_a_tokenizer(tmp_path):
    path = put(tmp_path, "a.txt", "Good, very good.\nBad, or worse.\nStrange.\n")
    with pytest.raises(InputError, match="give --tokenizer"):
        open_source(path, [spec("n", "length", dtype="int64")])


def test_a_total_row_is_left_out(tmp_path):
    source = open_source(put(tmp_path, "a.csv", "id,a,b,c\nx,1,2,3\nTotal,1,2,3\n"), id_column="id")
    assert len(values(source)) == 1
    assert "'Total'" in source.notices[0]


def test_a_fraction_is_no_integer(tmp_path):
    with pytest.raises(InputError, match=r"row 1 .* holds '1.5', which input 'x' cannot hold as int64"):
        values(open_source(put(tmp_path, "a.csv", CLEAN), [spec("n", 3, dtype="int64")]))


def test_cells_fill_a_row_of_any_rank(tmp_path):
    assert values(open_source(put(tmp_path, "a.csv", "1,2,3,4\n"), [spec("n", 1, 2, 2)])) == [[[[1, 2], [3, 4]]]]


RECORDS = [dict(zip("abc", row, strict=True)) for row in ROWS]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(RECORDS)),
        ("a.jsonl", "\n".join(map(json.dumps, RECORDS))),
        ("a.jsonl", "\r\n\r\n".join(map(json.dumps, [RECORDS[0], *(dict(reversed(r.items())) for r in RECORDS[1:])]))),
        ("a.jsonl", "\n".join(map(json.dumps, ROWS)).encode("utf-16")),
        ("a.jsonl", "\n".join(json.dumps({"note": "n", "x": row}) for row in ROWS)),
    ],
)
def test_json_records(tmp_path, name, content):
    assert values(open_source(put(tmp_path, name, content))) == ROWS


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('{"a": 1, "c": 3}', r"row 2 \(line 2\), column 2 \('b'\) is empty"),
        ('{"a": 1, "b": NaN, "c": 3}', "row 2 .* not a finite number"),
        ('{"a": 1, "b": [2], "c": 3}', "row 2 .* not a finite number"),
        ('{"a": 1, "b": 2, "b": 3}', "line 2 .* 'b' appears twice"),
        ('{"a": 1, "b"', "line 2 .* not valid JSON"),
        ("[1, 2, 3]", "line 2 .* not an object"),
        ("[" * 100_000, "nests deeper than the limit of 64"),
    ],
    ids=range(7),
)
def test_bad_json_lines(tmp_path, second, message):
    with pytest.raises(InputError, match=message):
        values(open_source(put(tmp_path, "a.jsonl", f"{json.dumps(RECORDS[0])}\n{second}\n")))


def test_the_order_taken_from_json_keys_is_reported(tmp_path):
    path = put(tmp_path, "a.json", json.dumps(RECORDS))
    assert "the features are 'a', 'b', 'c', in that order" in open_source(path).notices[0]
    assert open_source(path, columns="a:c").notices == []


def test_rows_of_different_lengths_share_a_batch_only_with_their_like(tmp_path):
    rows = [[1, 2], [3], [4, 5], [6, 7, 8], [9]]
    source = open_source(put(tmp_path, "a.jsonl", "\n".join(map(json.dumps, rows))), [spec("n", "length")])
    assert [batch.rows.tolist() for batch in source.batches(5)] == [[0, 2], [1, 4], [3]]
    assert values(source) == rows


@pytest.mark.parametrize(
    ("limit", "name", "content"),
    [
        ("LINE_CHARACTERS", "a.csv", "1" * 200),
        ("COLUMNS", "a.csv", "1," * 200),
        ("COLUMNS", "a.jsonl", json.dumps(dict.fromkeys(range(200), 1))),
        ("JSON_BYTES", "a.json", "[" + "1," * 200 + "1]"),
    ],
)
def test_limits(tmp_path, monkeypatch, limit, name, content):
    monkeypatch.setattr(limits, limit, 100)
    with pytest.raises(InputError, match="limit"):
        open_source(put(tmp_path, name, content))


@pytest.mark.parametrize(
    "options", [{"delimiter": ";;"}, {"decimal": "x"}, {"encoding": "rot13"}, {"max_length": 0}, {"image_std": [0]}]
)
def test_options_that_are_never_valid(options):
    with pytest.raises(OptionError):
        open_source("a.csv", **options)


def test_an_option_without_effect_draws_a_notice(tmp_path):
    assert open_source(put(tmp_path, "a.csv", CLEAN), bgr=True).notices == ["--bgr has no effect on this input."]


@given(
    rows=st.lists(
        st.tuples(
            st.text(st.sampled_from('ab ,;|\t"\n\r=é'), max_size=8).map(lambda text: f"n{text}m"),
            st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=3, max_size=3),
        ),
        min_size=1,
        max_size=6,
    ),
    delimiter=st.sampled_from(",;\t|"),
    comma=st.booleans(),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_the_csv_module_writes_comes_back(tmp_path_factory, rows, delimiter, comma, encoding, quoting):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting)
    writer.writerow(["name", "a", "b", "c"])
    writer.writerows([name, *(f"{x:.9e}".replace(".", "," if comma else ".") for x in row)] for name, row in rows)
    path = put(tmp_path_factory.getbasetemp(), "written.csv", text.getvalue().encode(encoding))
    # Letters at random are no language by which to tell a code page.
    (batch,) = open_source(path, id_column="name", encoding=encoding if encoding == "cp1252" else None).batches(9)
    assert list(zip(batch.ids, batch.inputs["x"].tolist(), strict=True)) == rows


@given(
    content=st.text(st.sampled_from('01.,;\t "\n\r-e#a[]{}:'), max_size=40),
    name=st.sampled_from(["a.csv", "a.tsv", "a.txt", "a.json", "a.jsonl"]),
)
def test_any_text_is_read_or_refused(tmp_path_factory, content, name):
    try:
        rows = values(open_source(put(tmp_path_factory.getbasetemp(), name, content), [spec("n", "width")]))
    except InputError:
        return
    assert rows


@given(
    rows=st.lists(
        st.lists(
            st.sampled_from(["1", " 2 ", "-3.5", "4,5", "1.234", "1,234", "1e3", "1_0", "0x1", "", "nan", "#", "1 000"])
            | st.integers(0, 9).map(str),
            min_size=2,
            max_size=4,
        ),
        max_size=4,
    ),
    delimiter=st.sampled_from(",;|"),
    decimal=st.sampled_from([None, ".", ","]),
)
@settings(max_examples=300)
def test_numpys_parser_and_the_csv_modules_agree(tmp_path_factory, rows, delimiter, decimal):
    def read(name):
        lines = [[name, "b"], ["7", "8"], *rows[:1], ["7", "8"], *(row[:2] for row in rows[1:])]
        path = put(tmp_path_factory.getbasetemp(), "both.csv", "\r\n".join(map(delimiter.join, lines)))
        try:
            return values(open_source(path, [spec("n", 2)], delimiter=delimiter, decimal=decimal, columns="b,a"))
        except InputError as error:
            return str(error)

    # One quote anywhere sends the whole file through the csv module.
    assert read("a") == read('"a"')
