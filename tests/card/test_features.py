"""What a graph does with a table's columns decides how their cells reach it. tests/real has scikit-learn's exports."""

import json
import math

import numpy as np
import onnx
import pytest
from onnx import parser

import onnxdrop
from onnxdrop.card.classes import class_labels
from onnxdrop.data import Source
from onnxdrop.errors import InputError
from onnxdrop.graph.features import features_of
from onnxdrop.predict.ray import Sampler
from tests.data.specs import put, values


def graph(text):
    return parser.parse_model(f'<ir_version: 8, opset_import: ["": 15, "ai.onnx.ml": 2]> g {text}')


FILL = "ai.onnx.ml.Imputer<imputed_value_floats = [9.0], replaced_value_float = nan>"
MODEL = graph(f"""(string[n,1] home_town, float[n,1] age, int64[n,1] deck) => (float[n,6] y) {{
    town = ai.onnx.ml.OneHotEncoder<cats_strings = [" Oslo", "1.0", "nan"], zeros = 0>(home_town)
    level = ai.onnx.ml.OneHotEncoder<cats_int64s = [1, 2], zeros = 0>(deck)
    years = {FILL}(age)  a = Flatten(town)  b = Flatten(level)  all = Concat<axis = 1>(a, years, b)  y = Dropout(all)
}}""")
INPUTS = onnxdrop.MonteCarlo(MODEL, task="regression").inputs


@pytest.mark.parametrize(
    ("body", "missing"),
    [
        (f"y = {FILL}(x)", ["nan", "nan"]),
        (f"c = Constant<value = float {{2}}>() s = Mul(x, c) y = {FILL}(s)", ["nan", "nan"]),
        ("y = ai.onnx.ml.Imputer<imputed_value_floats = [9.0], replaced_value_float = -1.0>(x)", ["-1.0", "-1.0"]),
        ("c = Constant<value = float {2}>() gap = IsNaN(x) y = Where(gap, c, x)", ["nan", "nan"]),
        (
            "i = Constant<value = int64[1] {1}>() j = Constant<value = int64[1] {0}>() "
            f"a = ai.onnx.ml.ArrayFeatureExtractor(x, i) b = Gather<axis = 1>(x, j) f = {FILL}(a) y = Add(f, b)",
            ["None", "nan"],
        ),
        # A gap would be computed with before it is filled, or beside that.
        (f"r = Relu(x) y = {FILL}(r)", []),
        (f"f = {FILL}(x) y = Add(f, x)", []),
    ],
)
def test_which_columns_take_gaps(body, missing):
    found = features_of(graph(f"(float[n,2] x) => (float[n,2] y) {{ {body} }}").graph)
    assert [str(each.missing) for each in found.get("x", ())] == missing


@pytest.mark.parametrize(
    ("body", "labels"),
    [
        ("c = Constant<value = int64[2] {7, 3}>() y = ai.onnx.ml.ArrayFeatureExtractor(c, at)", ["7", "3"]),
        ('y = ai.onnx.ml.LabelEncoder<keys_int64s = [1, 0], values_strings = ["b", "a"]>(at)', ["a", "b"]),
        ("y = Identity(at)", None),
    ],
)
def test_the_labels_that_an_argmax_looks_up(body, labels):
    assert class_labels(graph(f"(float[n,2] x) => (int64[n] y) {{ at = ArgMax<axis = 1>(x) {body} }}").graph) == labels


@pytest.mark.parametrize(
    "content",
    [
        "deck,home.town,age\n1,Oslo,30\n2.0,1,?\nTRUE,,\n2,true,NA\n",
        "Deck;Home town;Age\n1;Oslo ;30\n2,0;1,00;null\n1;NA;-\n2;1;NaN\n",
        "Oslo, 30, 1\n1.0, ?, 2\n?, ?, 1\n1, , 2\n",
    ],
)
def test_cells_reach_the_model_as_it_spells_them(tmp_path, content):
    source = Source(put(tmp_path, "a.csv", content), INPUTS)
    assert values(source, "home_town") == [[" Oslo"], ["1.0"], ["nan"], ["1.0"]]
    assert values(source, "deck") == [[1], [2], [1], [2]]
    np.testing.assert_array_equal(values(source, "age"), [[30], [math.nan], [math.nan], [math.nan]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("deck,home_town,age\n1,Rome,3\n", "holds 'Rome', which is none of the categories .* ' Oslo'"),
        ("deck,home_town,age\n1.5,Oslo,3\n", "holds 1.5, which is none of the categories"),
        ("deck,home_town,age\n,Oslo,3\n", r"column 1 \('deck'\) is empty"),
        ("deck,town,age\n1,Oslo,3\n", "lacks 'home_town'.* --columns home_town=COLUMN"),
    ],
)
def test_what_the_model_has_no_answer_for(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        list(Source(put(tmp_path, "a.csv", content), INPUTS))


def test_a_row_of_nothing_but_gaps_counts_if_the_model_fills_them_all(tmp_path):
    model = graph(f"(float[n,2] x) => (float[n,2] y) {{ f = {FILL}(x) y = Dropout(f) }}")
    rows = onnxdrop.infer(model, put(tmp_path, "a.csv", "a,b\n1,2\n,\n\n3,\n,\n"), rate=1e-9).rows
    assert [row["y.mean"] for row in rows] == [[1, 2], [9, 9], [3, 9]]


def test_files_columns_arrays_and_rays_batches_agree(tmp_path):
    path = put(tmp_path, "a.csv", "home_town,age,deck\nOslo,30,1\n,,2\n")
    columns = {"home_town": np.array(["Oslo", None]), "age": np.array([30, np.nan]), "deck": np.array([1.0, 2])}
    options = {"seed": 0, "task": "regression"}
    wanted = onnxdrop.infer(MODEL, path, **options)
    for rows in (columns, {name: cells[:, None] for name, cells in columns.items()}):
        found = onnxdrop.infer(MODEL, rows, **options)
        assert (found.rows, found.notices) == (wanted.rows, wanted.notices)
    found = Sampler(MODEL, **options)({"row": np.arange(2)} | columns)
    np.testing.assert_allclose(found["y.mean"], [row["y.mean"] for row in wanted.rows])


def one_hot(*categories, zeros=1):
    listed = json.dumps(categories, ensure_ascii=False)
    return graph(f"""(string[n,1] kind, float[n,1] age) => (float[n,{len(categories) + 1}] y) {{
        hot = ai.onnx.ml.OneHotEncoder<cats_strings = {listed}, zeros = {zeros}>(kind)
        flat = Flatten(hot)  all = Concat<axis = 1>(flat, age)  y = Dropout(all)
    }}""")


def encoded(model, path, **options):
    found = onnxdrop.infer(model, path, rate=0, task="regression", **options)
    return [row["y.mean"][:-1] for row in found.rows], [each.code for each in found.notices]


@pytest.mark.parametrize(
    ("categories", "gap"), [(("Mild", "None", "Severe"), [0, 0, 0]), (("Mild", "Severe", "None"), [0, 0, 1])]
)
def test_none_stands_for_a_gap_only_where_scikit_learn_puts_that(tmp_path, categories, gap):
    assert encoded(one_hot(*categories), put(tmp_path, "a.csv", "kind,age\n,1\n"))[0] == [gap]


def test_a_category_that_the_model_passes_over_is_told_once(tmp_path):
    path = put(tmp_path, "a.csv", "kind,age\nmale,1\nFemale,2\nother,3\n")
    assert encoded(one_hot("Female", "Male"), path) == ([[0, 0], [1, 0], [0, 0]], ["other-category"])


@pytest.mark.parametrize("zeros", [0, 1])
@pytest.mark.parametrize(
    ("page", "words"), [("cp1251", ("\u0416", "\u041c")), ("cp1255", ("כן", "לא")), ("mac_roman", ("Köln", "Zürich"))]
)
def test_a_code_page_that_garbles_the_models_categories_is_refused(tmp_path, page, words, zeros):
    (path := tmp_path / "a.csv").write_bytes(f"kind,age\n{words[1]},1\n{words[0]},2\n".encode(page))
    model = one_hot(*words, zeros=zeros)
    with pytest.raises(InputError, match=f"Give --encoding {page}"):
        encoded(model, path)
    assert encoded(model, path, encoding=page) == ([[0, 1], [1, 0]], [])


def test_a_new_word_with_an_accent_is_no_sign_of_another_code_page(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("kind,age\nKöln,1\nMálaga,2\n".encode("cp1252"))
    assert encoded(one_hot("Köln", "Zürich"), path)[0] == [[1, 0], [0, 0]]


@pytest.mark.parametrize(("mode", "takes_gaps"), [("BRANCH_LT", True), ("BRANCH_LEQ", False)])
def test_xgboosts_trees_take_gaps_even_if_all_go_one_way(mode, takes_gaps):
    trees = f'TreeEnsembleRegressor<nodes_modes = ["{mode}", "LEAF"], nodes_missing_value_tracks_true = [0, 0]>'
    assert (
        bool(features_of(graph(f"(float[n,2] x) => (float[n,1] y) {{ y = ai.onnx.ml.{trees}(x) }}").graph))
        == takes_gaps
    )


def test_made_up_rows_hold_categories_that_the_model_knows(cli, tmp_path):
    onnx.save(MODEL, path := tmp_path / "model.onnx")
    for command in (
        ("mc-infer", path, "--random-input", "--task", "regression"),
        ("mc-export", path, "--task", "regression", "-o", tmp_path / "mc.onnx"),
        ("strip", path, "--verify"),
    ):
        outcome = cli(*command)
        assert (outcome.status, "onnxruntimeerror" in outcome.err.lower()) == (0, False), outcome.err
