"""scikit-learn's pipelines, as skl2onnx exports them by default, answer on any table as they do themselves."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn import compose, ensemble, impute, linear_model, multiclass, neural_network, pipeline, preprocessing, svm
from sklearn.feature_extraction.text import TfidfVectorizer

import onnxdrop
from onnxdrop.errors import InputError

ROWS = 240
STILL = {"rate": 1e-9, "seed": 0, "samples": 2}
CATEGORIES = [
    [" Private", " Self-emp", " ?"],
    ["S", "C", "Q"],
    ["1", "2", "3"],
    ["1.0", "2.5", "10.0"],
    ["True", "False"],
    ["São Paulo", "a, b", 'the "end"', "NA"],
]
CLASSES = [[3, 4, 5], [0, 1], [-1, 1], [10, 2, 7, 1], [" <=50K", " >50K"], ["low", "mid", "high"]]
NAMES = ["age", "capital-gain", "fare ($)", "home.dest", "Größe", "hours per week", "2nd", "job"]


def random_column(generator):
    """Its cells, the steps that encode it, and the cells as a file may hold them."""
    kind, has_gaps = generator.choice(["number", "text", "text", "level"]), generator.random() < 0.5
    gaps = (generator.random(ROWS) < 0.2) & has_gaps
    encoder = [
        preprocessing.OneHotEncoder(sparse_output=False),
        preprocessing.OneHotEncoder(sparse_output=False, handle_unknown="ignore"),
        preprocessing.OneHotEncoder(sparse_output=False, drop="first"),
        preprocessing.OrdinalEncoder(),
    ][generator.integers(4)]
    if kind == "text":
        known = CATEGORIES[generator.integers(len(CATEGORIES))]
        cells = pd.Series(np.where(gaps, "", generator.choice(known, ROWS)), dtype=object)
        filler = impute.SimpleImputer(missing_values="", strategy=str(generator.choice(["most_frequent", "constant"])))
        as_read = {"1": int, "1.0": float, "True": "True".__eq__}.get(known[0], str)
        return cells, [filler] * has_gaps + [encoder], pd.Series([as_read(each) if each else None for each in cells])
    if kind == "level":
        cells = pd.Series(generator.integers(1, 4, ROWS))
        cells = cells.astype(np.float32).mask(gaps) if has_gaps else cells
        return cells, [impute.SimpleImputer(strategy="most_frequent")] * has_gaps + [encoder], cells
    cells = pd.Series(generator.normal(30, 9, ROWS).astype(np.float32)).mask(gaps)
    steps = [impute.SimpleImputer()] * has_gaps + [preprocessing.StandardScaler()]
    return cells, steps[:: generator.choice([1, -1])], cells


def random_pipeline(seed):
    """A fitted one, its export, its rows as it takes them and as a file holds them, and their labels."""
    generator = np.random.default_rng(seed)
    names = generator.choice(NAMES, generator.integers(2, 7), replace=False).tolist()
    cells, steps, stored = zip(*(random_column(generator) for _ in names), strict=True)
    frame = pd.DataFrame(dict(zip(names, cells, strict=True)))
    encoding = compose.make_column_transformer(
        *((pipeline.make_pipeline(*own), [name]) for name, own in zip(names, steps, strict=True))
    )
    features, classes = encoding.fit_transform(frame), np.array(CLASSES[seed % len(CLASSES)])
    scores = (features - features.mean(axis=0)) @ generator.normal(size=(features.shape[1], len(classes)))
    labels = classes[(3 * scores + generator.gumbel(size=scores.shape)).argmax(axis=1)]
    labels[: len(classes)] = classes
    net = neural_network.MLPClassifier(16, learning_rate_init=0.03, max_iter=60, random_state=seed)
    with warnings.catch_warnings(action="ignore"):
        fitted = pipeline.make_pipeline(
            encoding, net if generator.random() < 0.7 else linear_model.LogisticRegression()
        )
        model = to_onnx(fitted.fit(frame, labels), frame[:1])
    return fitted, model, frame, pd.DataFrame(dict(zip(names, stored, strict=True))), labels


def saved(frame, path, **options):
    {".csv": frame.to_csv, ".parquet": frame.to_parquet, ".xlsx": frame.to_excel}[path.suffix](
        path, index=False, **options
    )
    return path


def check(model, rows, fitted, frame):
    found, wanted = onnxdrop.infer(model, rows, **STILL).to_pandas(), fitted.predict_proba(frame)
    np.testing.assert_allclose(np.stack(found["output_probability.probs"]), wanted, atol=2e-4)
    is_clear = np.diff(np.sort(wanted)[:, -2:])[:, 0] > 1e-3
    assert (found["output_probability.label"] == fitted.predict(frame).astype(str))[is_clear].all()


@pytest.mark.parametrize("seed", range(18))
def test_a_random_pipeline_answers_as_scikit_learn_does(seed, tmp_path):
    fitted, model, frame, stored, _ = random_pipeline(seed)
    # A last row of nothing but gaps cannot be told from a spreadsheet's empty one.
    end = stored.last_valid_index() + 1
    frame, stored = frame[:end], stored[:end][stored.columns[::-1]]
    assert [each.code for each in onnxdrop.infer(model, stored, seed=0, rate=0.1).notices] == ["sites"]
    for rows in (
        frame,
        stored,
        pl.from_pandas(stored),
        saved(stored, tmp_path / "plain.csv"),
        saved(stored, tmp_path / "german.csv", sep=";", decimal=",", na_rep="null", quoting=1),
        saved(stored, tmp_path / "a.parquet"),
        saved(stored, tmp_path / "a.xlsx"),
    ):
        check(model, rows, fitted, frame)


@pytest.mark.parametrize("seed", range(6))
def test_labels_are_read_as_the_models_own_classes(seed, tmp_path):
    fitted, model, frame, stored, labels = random_pipeline(seed)
    path = saved(stored.assign(truth=labels), tmp_path / "a.csv")
    for rows, truth in ((path, "truth"), (stored, pd.Series(labels))):
        accuracy = onnxdrop.evaluate(model, rows, truth, seed=0).to_dict()["metrics"]["accuracy"]["one_pass"]["value"]
        assert accuracy == pytest.approx(fitted.score(frame, labels), abs=0.03)
    calibration = onnxdrop.calibrate(model, path, "truth", seed=0)
    assert calibration.class_names == tuple(map(str, fitted.classes_))
    assert not onnxdrop.drift(model, stored.sample(frac=0.5, random_state=0), calibration).columns


def small(step, cells):
    frame = pd.DataFrame({"a": pd.Series(cells * 6, dtype=object if isinstance(cells[0], str) else None)})
    frame["b"] = np.arange(len(frame), dtype=np.float32) % 5
    encoding = compose.make_column_transformer((step, ["a"]), remainder="passthrough")
    fitted = pipeline.make_pipeline(encoding, linear_model.LogisticRegression())
    return fitted.fit(frame, np.arange(len(frame)) % len(cells) > 0), to_onnx(fitted, frame[:1])


@pytest.mark.parametrize("encoder", [preprocessing.OneHotEncoder(), preprocessing.OrdinalEncoder()], ids=str)
@pytest.mark.parametrize(("known", "other"), [(["S", "C"], "Q"), (["S", "C"], None), ([1, 2], 3)])
def test_a_category_that_the_model_does_not_know_is_a_bad_row(encoder, known, other):
    model, rows = small(encoder, known)[1], pd.DataFrame({"a": [known[0], other, known[1]], "b": 1.0})
    with pytest.raises(InputError, match=r"row 2, column 1 \('a'\) .* none of the categories .* --on-error skip"):
        onnxdrop.infer(model, rows, **STILL)
    assert [bool(row["error"]) for row in onnxdrop.infer(model, rows, on_error="skip").rows] == [False, True, False]


@pytest.mark.parametrize(
    "encoder",
    [
        preprocessing.OneHotEncoder(handle_unknown="ignore"),
        preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1),
    ],
    ids=["one-hot", "ordinal"],
)
def test_a_model_that_says_how_to_treat_other_categories_gets_them(encoder):
    fitted, model = small(encoder, ["S", "C"])
    rows = pd.DataFrame({"a": pd.Series(["S", "Q", np.nan], dtype=object), "b": 1.0})
    np.testing.assert_allclose(probabilities(model, rows), fitted.predict_proba(rows), atol=1e-5)


def probabilities(model, rows):
    return [row["output_probability.probs"] for row in onnxdrop.infer(model, rows, **STILL).rows]


@pytest.mark.parametrize("known", [["S", "C", np.nan], ["a", " a", "b"], ["1", "01", "x"]], ids=str)
def test_gaps_and_near_twins_that_were_learned_as_categories(known, tmp_path):
    fitted, model = small(preprocessing.OneHotEncoder(), known)
    rows = pd.DataFrame({"a": pd.Series(known, dtype=object), "b": 1.0})
    for given in (rows, saved(rows, tmp_path / "a.csv")):
        np.testing.assert_allclose(probabilities(model, given), fitted.predict_proba(rows), atol=1e-5)


def test_only_the_columns_that_are_filled_in_take_gaps(tmp_path):
    x = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
    encoding = compose.make_column_transformer((impute.SimpleImputer(), [2, 0]), (preprocessing.StandardScaler(), [1]))
    fitted = pipeline.make_pipeline(encoding, linear_model.LogisticRegression()).fit(x, x[:, 0] > 0)
    model, path = to_onnx(fitted, x[:1]), tmp_path / "a.csv"
    path.write_text("a,b,c\n,1,?\nNA,2.5,null\n 3 ,1, n/a\n")
    wanted = fitted.predict_proba([[np.nan, 1, np.nan], [np.nan, 2.5, np.nan], [3, 1, np.nan]])
    np.testing.assert_allclose(probabilities(model, path), wanted, atol=1e-5)
    for line, message in (("1,,2", r"column 2 \('b'\) is empty"), ("inf,1,2", "'inf'"), ("#DIV/0!,1,2", "DIV")):
        path.write_text(f"a,b,c\n1,2,3\n{line}\n")
        with pytest.raises(InputError, match=message):
            probabilities(model, path)


@pytest.mark.parametrize("zipmap", [True, False])
@pytest.mark.parametrize(
    "steps",
    [
        [impute.KNNImputer(), linear_model.LogisticRegression()],
        [impute.SimpleImputer(), multiclass.OneVsRestClassifier(linear_model.LogisticRegression())],
        [preprocessing.MinMaxScaler(), impute.SimpleImputer(), ensemble.RandomForestClassifier(5, random_state=0)],
    ],
    ids=["neighbours", "one against the rest", "forest"],
)
def test_other_imputers_and_classifiers(steps, zipmap):
    x = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
    labels, x[::7, 1] = 3 + (x[:, 0] > 0) + (x[:, 0] > 1), np.nan
    fitted = pipeline.make_pipeline(*steps).fit(x, labels)
    model = to_onnx(fitted, x[:1], options={"zipmap": zipmap})
    found = onnxdrop.infer(model, pd.DataFrame(x), sites="X", **STILL).to_pandas()
    assert found.filter(like=".label").squeeze().tolist() == fitted.predict(x).astype(str).tolist()


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("kind", [svm.LinearSVC, linear_model.RidgeClassifier])
def test_a_classifier_that_gives_margins_gets_its_labels(kind, classes):
    x = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
    fitted = kind().fit(x, np.array(["u", "v", "w"])[x[:, :classes].argmax(1)])
    found = onnxdrop.infer(to_onnx(fitted, x[:1]), {"X": x}, sites="X", **STILL).to_pandas()
    assert found.filter(like=".label").squeeze().tolist() == fitted.predict(x).tolist()


def test_an_export_with_an_output_for_each_class():
    x = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
    fitted = linear_model.LogisticRegression().fit(x, np.array(["a", "b", "c"])[x.argmax(1)])
    found = onnxdrop.infer(to_onnx(fitted, x[:1], options={"zipmap": "columns"}), {"X": x}, sites="X", **STILL)
    np.testing.assert_allclose(found.to_pandas().filter(like=".mean"), fitted.predict_proba(x), atol=1e-5)


@pytest.mark.parametrize("shape", [[None], [None, 1]], ids=str)
def test_a_pipeline_that_counts_words(shape, tmp_path):
    generator, words = np.random.default_rng(0), ["good", "bad", "Fine", "awful", "plot"]
    texts = [" ".join(generator.choice(words, generator.integers(3, 8))) for _ in range(40)]
    fitted = pipeline.make_pipeline(TfidfVectorizer(), linear_model.LogisticRegression())
    fitted.fit(texts, ["good" in text for text in texts])
    # The default locale, en_US, is not on every machine.
    options = {TfidfVectorizer: {"locale": "C"}}
    model = to_onnx(fitted, initial_types=[("X", StringTensorType(shape))], options=options)
    for rows in (pd.Series(texts), {"text": texts}, saved(pd.DataFrame({"text": texts}), tmp_path / "a.csv")):
        np.testing.assert_allclose(probabilities(model, rows), fitted.predict_proba(texts), atol=1e-5)


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("first", [["size", "S"], ["red", "XXL"], ["pink", "M"]], ids=str)
def test_a_columns_name_may_be_a_category_of_another(first, header, tmp_path):
    cells = np.array([[sort, size] for sort in ("red", "size", "weight") for size in "SML"])
    encoder = preprocessing.OneHotEncoder(handle_unknown="ignore")
    fitted = pipeline.make_pipeline(encoder, linear_model.LogisticRegression()).fit(cells, np.arange(9) % 2)
    model, rows = to_onnx(fitted, initial_types=[("X", StringTensorType([None, 2]))]), np.array([first, *cells])
    path = saved(pd.DataFrame(rows, columns=["sort", "size"]), tmp_path / "a.csv", header=header)
    np.testing.assert_allclose(probabilities(model, path), fitted.predict_proba(rows), atol=1e-5)


def test_a_regressor_with_a_name_for_its_output_needs_no_guess():
    x = np.random.default_rng(0).normal(size=(60, 3)).astype(np.float32)
    fitted = linear_model.Ridge().fit(x, x[:, 0])
    model = to_onnx(fitted, x[:1], final_types=[("price", FloatTensorType([None, 1]))])
    assert [each.code for each in onnxdrop.infer(model, {"X": x}, seed=0).notices] == ["sites"]
    found = onnxdrop.infer(model, {"X": x}, **STILL)
    np.testing.assert_allclose(np.ravel([row["price.mean"] for row in found.rows]), fitted.predict(x), atol=1e-5)
