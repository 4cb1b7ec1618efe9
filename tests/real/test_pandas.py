"""Tables as pandas writes them come back equal, or are refused or remarked on. None differs in silence."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onnxdrop.data import read_labels
from onnxdrop.errors import InputError
from tests.data.specs import open_source, spec, values

WRITERS = {
    "a.csv": lambda frame, path: frame.to_csv(path),
    "plain.csv": lambda frame, path: frame.to_csv(path, index=False),
    "excel.csv": lambda frame, path: frame.to_csv(path, index=False, encoding="utf-8-sig", lineterminator="\r\n"),
    "german.csv": lambda frame, path: frame.to_csv(path, sep=";", decimal=","),
    "r.csv": lambda frame, path: frame.set_axis([str(at + 1) for at in frame.index]).to_csv(path, quoting=2),
    "a.tsv": lambda frame, path: frame.to_csv(path, sep="\t"),
    "a.txt": lambda frame, path: frame.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "a.csv.zip": lambda frame, path: frame.to_csv(path),
    "a.csv.gz": lambda frame, path: frame.to_csv(path, index=False),
    "a.xlsx": lambda frame, path: frame.to_excel(path),
    "plain.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "a.feather": lambda frame, path: frame.to_feather(path),
    "a.parquet": lambda frame, path: frame.to_parquet(path, index=True),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "lines.json": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    **{
        f"{orient}.json": lambda frame, path, orient=orient: frame.to_json(path, orient=orient)
        for orient in ("columns", "index", "records", "split", "table")
    },
}
NUMBERS = st.integers(-9999, 9999).map(float) | st.integers(-(10**6), 10**6).map(lambda each: each / 1000)
TEXTS = st.text("abé東 ,;\"'.1#", min_size=1, max_size=12).map(lambda text: f"a{text}".strip())
LABELS = st.sampled_from([st.integers(0, 3), NUMBERS, st.sampled_from(["cat", "dog", "sea lion"])])
STRINGS = [spec("batch", 1, dtype=object)]


def saved(factory, name, columns):
    WRITERS[name](pd.DataFrame(columns), path := factory.mktemp("table") / name)
    return path


@pytest.mark.parametrize("name", WRITERS)
def test_an_ordinary_table_needs_no_flag(tmp_path_factory, name):
    numbers, texts, labels = (
        {"age": [20.5, 31, 47], "dose": [1.25, 0, -3]},
        ["So so.", "Good, I think", "Bad"],
        [1, 0, 1],
    )
    found = values(open_source(saved(tmp_path_factory, name, numbers), [spec("batch", 2)]))
    assert found == [[20.5, 1.25], [31, 0], [47, -3]]
    source = open_source(saved(tmp_path_factory, name, {"text": texts, "label": labels}), STRINGS, label_column="label")
    assert (values(source), source.labels().tolist()) == ([[text] for text in texts], labels)
    assert read_labels(saved(tmp_path_factory, name, {"label": labels})).tolist() == labels


@settings(max_examples=600)
@given(st.sampled_from(list(WRITERS)), st.integers(1, 7), st.integers(1, 4), st.data())
def test_no_table_differs_in_silence(tmp_path_factory, name, rows, width, data):
    def column(cells):
        return data.draw(st.lists(cells, min_size=rows, max_size=rows))

    kind, labels = data.draw(st.sampled_from(["numbers", "texts", "labels"])), column(data.draw(LABELS))
    names = data.draw(st.sampled_from([["age", "dose", "größe", "b 2"], range(4)]))
    if kind == "numbers":
        features = {key: column(NUMBERS) for key in names[:width]}
    else:
        features = {"text": column(TEXTS)} if kind == "texts" else {}
    labelled = kind == "labels" or data.draw(st.booleans())
    path = saved(tmp_path_factory, name, features | ({"label": labels} if labelled else {}))
    try:
        if kind == "labels":
            same = read_labels(path, notices := [], rows=rows).tolist() == labels
        else:
            specs = [spec("batch", width, dtype=np.float64)] if kind == "numbers" else STRINGS
            source = open_source(path, specs, label_column="label" if labelled else None)
            same = values(source) == [list(row) for row in zip(*features.values(), strict=True)]
            same, notices = same and (not labelled or source.labels().tolist() == labels), source.notices
    except InputError as error:
        same, notices = path.name in str(error), []
    assert same or any("header" in text or "read as data" in text for text in notices), notices


def test_sheets(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        for name, value in (("first", 1.5), ("second", 2.5)):
            pd.DataFrame({"a": [value], "b": [0], "c": [7], "d": [9]}).to_excel(book, sheet_name=name, index=False)
    assert values(open_source(path, sheet="second", exclude="b")) == [[2.5, 7, 9]]
    assert "--sheet" in open_source(path, exclude="b").notices[0]
    with pytest.raises(InputError, match="only 'first', 'second'"):
        open_source(path, sheet="third")
