import base64
import json
import re
import shutil
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

import onnxdrop
from tests import real_models

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
HOSTILE = "</td><script>alert(1)</script><img src=x onerror=alert(2)> &amp; $\\frac{ \u202e\x1b[31m"


def write_table(path, x, **columns):
    """A spreadsheet's export, with the further columns first."""
    header = [*columns, *(f"pixel{index}" for index in range(x.shape[1]))]
    rows = [[*cells, *(f"{value:g}" for value in row)] for row, *cells in zip(x, *columns.values(), strict=True)]
    path.write_text("".join(";".join(f'"{cell}"' for cell in row) + "\r\n" for row in (header, *rows)), "utf-8-sig")
    return path


def test_labels_as_a_file_of_numbers_or_a_column_of_names_give_one_calibration(cli, digits, tmp_path):
    table = write_table(tmp_path / "named.csv", digits.x, Digit=[NAMES[label].title() for label in digits.y])
    first = cli("calibrate", digits.model, digits.table, "--labels", digits.labels, "-o", tmp_path / "a.json")
    naming = ("--labels", "digit", "--class-names", ",".join(NAMES))
    second = cli("calibrate", digits.model, table, *naming, "-o", tmp_path / "b.json", "--json")
    onnxdrop.calibrate(digits.model, {"x": digits.x}, digits.y).save(tmp_path / "c.json")
    files = [json.loads((tmp_path / f"{name}.json").read_text()) | {"reading": 0, "class_names": 0} for name in "abc"]
    files = [each | {"histograms": list(each["histograms"].values()), "notices": 0} for each in files]
    assert files[0] == files[1] == files[2]
    assert "180 tuning rows: " in first.out
    assert json.loads(second.out)["monte_carlo"]["temperature"] == files[0]["monte_carlo"]["temperature"]


@pytest.mark.parametrize("arguments", [("both.npz", "--labels", "y"), ("both.npz:x", "--labels", "both.npz:y")])
def test_labels_may_be_an_array_of_an_npz(cli, digits, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    np.savez("both.npz", x=digits.x, y=digits.y)
    result = json.loads(cli("evaluate", digits.model, *arguments, "--samples", 2, "--json").out)
    assert (result["metrics"]["accuracy"]["one_pass"]["value"], result["settings"]["sites"]) == (351 / 360, "existing")


def test_a_regressor_without_dropout_is_searched_then_judged(cli, diabetes, tmp_path):
    onnx.save(diabetes.model, model := tmp_path / "diabetes.onnx")
    first = write_table(tmp_path / "first.csv", diabetes.x[:150], target=diabetes.y[:150])
    second = write_table(tmp_path / "second.csv", diabetes.x[150:], target=diabetes.y[150:])
    fitted = cli("calibrate", model, first, "--labels", "target", "-o", tmp_path / "c.json", "--coverage", 0.8)
    assert re.search(r"^hidden,head +0\.1 +\d\d\.\d +over the cost limit$", fitted.out, re.M)
    judged = cli("evaluate", model, second, "--labels", "target", "--calibration", tmp_path / "c.json")
    assert "warning" not in judged.err
    assert "coverage 0.8; calibrated from the file" in judged.out
    assert re.search(r"^interval width +- +\d+\.\d \[", judged.out, re.M)
    assert re.match(r"verdict: (no different|worse)\. .* a constant variance", judged.out.splitlines()[-1])
    reused = cli("evaluate", model, first, "--labels", "target", "--calibration", tmp_path / "c.json")
    assert (reused.status, "these 150 rows are those that the calibration was made on" in reused.err) == (1, True)


@pytest.mark.parametrize("labelled", [True, False])
def test_out_of_distribution_rows_may_have_the_column_of_labels(cli, digits, tmp_path, labelled):
    table = write_table(tmp_path / "digits.csv", digits.x, label=digits.y)
    shuffled = np.random.default_rng(0).permuted(digits.x[:50], axis=1)
    ood = write_table(tmp_path / "ood.csv", shuffled, **({"label": ["none"] * 50} if labelled else {}))
    result = json.loads(cli("evaluate", digits.model, table, "--labels", "label", "--ood", ood, "--json").out)
    assert (result["rows"], result["ood_rows"], result["cross_fitted"]) == (360, 50, True)
    assert result["metrics"]["ood_auroc_mutual_information"]["monte_carlo"]["low"] > 0.8
    assert result["metrics"]["accuracy"]["one_pass"]["value"] == 351 / 360


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("--labels", "absent.csv"), 1, "absent.csv"),
        (("--labels", "digit"), 1, "digit"),
        (("--coverage", 90), 2, "For 90%, give 0.9"),
        (("--coverage", 0.999), 1, "360 labelled rows are too few"),
        (("--class-names", "a,b"), 1, "10 classes, but 2 class names"),
        (("--task", "embedding"), 1, "only classification, multilabel, regression and boxes"),
        (("--output-name", "scores"), 2, "scores"),
    ],
)
@pytest.mark.parametrize("command", ["calibrate", "evaluate"])
def test_bad_input_is_a_clear_error(cli, digits, tmp_path, command, arguments, status, message):
    output = ("-o", tmp_path / "c.json") if command == "calibrate" else ()
    outcome = cli(command, digits.model, digits.table, "--labels", digits.labels, *output, *arguments)
    assert (outcome.status, outcome.out, list(tmp_path.iterdir())) == (status, "", [])
    assert message in outcome.err


def test_a_destination_is_checked_before_the_work(cli, digits, tmp_path, monkeypatch):
    labels = shutil.copy(digits.labels, tmp_path)
    common = (digits.model, digits.table, "--labels", labels)
    assert "this command reads that file" in cli("calibrate", *common, "-o", labels).err
    assert "does not exist" in cli("evaluate", *common, "--report", tmp_path / "absent" / "r.html").err
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    outcome = cli("evaluate", *common, "--report", tmp_path / "r.html")
    assert (outcome.status, outcome.out, "[plot]" in outcome.err) == (1, "", True)


@pytest.mark.real
def test_sentences_of_many_lengths_keep_their_labels(cli, tmp_path):
    good, bad = "a " + "very " * 3 + "good film", "a dull , " * 2 + "awful film"
    lines = [
        f"{' '.join([good, bad][row % 2].split()[row % 3 :])} {'.' * (row // 6)}\t{row % 2 == 0}" for row in range(24)
    ]
    (tmp_path / "all.tsv").write_text("\n".join(["sentence\tliked", *lines]))
    (tmp_path / "some.tsv").write_text(
        "\n".join(["liked\tsentence", *(f"{row % 2}\t{['ugh', 'wow'][row % 2]}" for row in range(9)), f"1\t{good}"])
    )
    reading = ("--labels", "liked", "--tokenizer", "distilbert/distilbert-base-uncased")
    model, fitted = real_models.distilbert(), tmp_path / "c.json"
    first = cli("calibrate", model, tmp_path / "all.tsv", *reading, "--sites", "head=0.1", "-o", fitted)
    assert "wrong on 0 of the 12 tuning rows" in first.err
    assert max(json.loads(fitted.read_text())["monte_carlo"]["conformal"]["scores"]) < 0.01
    second = cli("evaluate", model, tmp_path / "some.tsv", *reading, "--calibration", fitted)
    assert (second.status, "10 rows" in second.out) == (0, True)
    again = cli("evaluate", model, tmp_path / "all.tsv", *reading, "--calibration", fitted)
    assert "these 24 rows are those that the calibration was made on" in again.err


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes += attributes

    def handle_data(self, data):
        self.texts.append(data)

    def charts(self):
        sources = [value for name, value in self.attributes if name in ("src", "href")]
        assert all(source.startswith("data:image/svg+xml;base64,") for source in sources)
        return [ElementTree.fromstring(base64.b64decode(source.partition(",")[2])) for source in sources]


@pytest.mark.real
def test_the_report_is_self_contained_and_hostile_text_stays_text(cli, digits, tmp_path):
    table = write_table(tmp_path / "t.csv", digits.x, id=[f"{row} {HOSTILE}" for row in range(360)], label=digits.y)
    (tmp_path / "names.json").write_text(json.dumps([f"{name} {HOSTILE}" for name in NAMES]))
    model = onnx.load(digits.model)
    model.graph.output[0].name = model.graph.node[-1].output[0] = HOSTILE
    onnx.save(model, tmp_path / "m.onnx")
    options = ("--id-column", "id", "--class-names", tmp_path / "names.json", "--task", "classification")
    outcome = cli(
        "evaluate", tmp_path / "m.onnx", table, "--labels", "label", *options, "--report", tmp_path / "r.html"
    )
    assert outcome.status == 0
    assert "\x1b" not in outcome.out + outcome.err

    page = Page(tmp_path / "r.html")
    assert len(page.charts()) == 4
    assert "script" not in page.tags
    assert "onerror" not in dict(page.attributes)
    shown = HOSTILE.replace("\u202e", "\\u202e").replace("\x1b", "\\x1b")
    # The heading, and the id, label and prediction of 20 rows. Each class has a line of figures, and two in the matrix.
    assert sum(shown in text for text in page.texts) == 61 + 3 * 10
    least_sure = onnxdrop.MonteCarlo(digits.model).run({"x": digits.x})["logits"].probs.max(axis=1).argmin()
    assert f"{least_sure} {shown}" in page.texts


@pytest.mark.real
@pytest.mark.parametrize("rate", [0.1, 0])
def test_a_regressor_has_a_report_even_without_spread(diabetes, tmp_path, rate):
    evaluation = onnxdrop.evaluate(diabetes.model, {"x": diabetes.x}, diabetes.y, rate=rate, samples=4)
    evaluation.save_report(tmp_path / "r.html")
    page = Page(tmp_path / "r.html")
    assert len(page.charts()) == 4
    assert {cell for line in evaluation.table() for cell in line} <= set(page.texts)


@pytest.mark.parametrize("task", ["logits=classification", "logits=auto"])
def test_the_task_may_name_its_output(cli, digits, tmp_path, task):
    shared = (digits.model, digits.table, "--labels", digits.labels, "--samples", 3, "--task", task)
    np.savez(tmp_path / "other.npz", x=digits.x[:100] + 0.01, y=digits.y[:100])
    cli("calibrate", shared[0], tmp_path / "other.npz", "--labels", "y", *shared[4:], "-o", path := tmp_path / "f.json")
    assert onnxdrop.Calibration.load(path).settings()["task"] == "classification"
    assert "verdict" in cli("evaluate", *shared, "--calibration", path).out
