"""Do what one extra is for, with the command of this environment, and check the answer.

Arguments: the extra, and scikit-learn's photo of a palace. The real models are those that `make test-real` exports.
"""

import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parents[1]
EXPORTS = ROOT / ".cache" / "models"
DIGITS, ROWS, LABELS = (ROOT / "models" / name for name in ("digits.onnx", "digits.csv", "digits-labels.csv"))


def onnxdrop(*arguments):
    command = [Path(sys.executable).with_name("onnxdrop"), *arguments, "--json"]
    return json.loads(subprocess.run(list(map(str, command)), stdout=subprocess.PIPE, check=True).stdout)


def check_kernels():
    found = {check["name"]: check["found"] for check in onnxdrop("doctor", "--device", "cpu")["checks"]}
    assert Path(found["cpu library"]).resolve().is_relative_to(Path(sys.prefix).resolve()), found
    if "avx2" in Path("/proc/cpuinfo").read_text().split():
        assert found["instruction set"] in ("avx2", "avx512"), found


def text():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    reviews = {
        "A warm, funny and moving film.": "POSITIVE",
        "Dull, clumsy and far too long.": "NEGATIVE",
        "It is not quite as bad as it sounds.": "POSITIVE",
    }
    Path("reviews.txt").write_text("\n".join(reviews))
    model = EXPORTS / "distilbert-eval-torchscript.onnx"
    rows = onnxdrop("mc-infer", model, "reviews.txt", "--tokenizer", name, "--class-names", name, "--seed", 0)["rows"]
    assert {row["text"]: row["logits.label"] for row in rows} == reviews, rows
    *clear, doubtful = (row["logits.mutual_information"] for row in rows)
    assert 0 < max(clear) < 0.01 < doubtful, rows
    check_kernels()
    return "tokenizers", "huggingface_hub"


def image():
    name = "microsoft/resnet-50"
    options = ("--preprocessor", name, "--class-names", name, "--seed", 0)
    (row,) = onnxdrop("mc-infer", EXPORTS / "resnet50.onnx", sys.argv[2], *options)["rows"]
    assert row["logits.label"] == "palace", row["logits.label"]
    assert row["logits.mutual_information"] > 0
    return "pillow", "huggingface_hub"


def pandas():
    import pandas as pd

    from onnxdrop import infer

    frame = pd.read_csv(ROWS, header=None).rename(index="digit {}".format)
    results = infer(DIGITS, frame, seed=0).to_pandas()
    assert results.index.equals(frame.index)
    assert np.mean(results["logits.prediction"] == np.loadtxt(LABELS)) > 0.95
    return "pandas", "narwhals"


def parquet():
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = np.loadtxt(ROWS, delimiter=",").T
    pq.write_table(pa.table({f"pixel{at}": column for at, column in enumerate(columns)}), "digits.parquet")
    onnxdrop("mc-infer", DIGITS, "digits.parquet", "--seed", 0, "-o", "results.parquet")
    expected = [row["logits.probs"] for row in onnxdrop("mc-infer", DIGITS, ROWS, "--seed", 0)["rows"]]
    results = pq.read_table("results.parquet").to_pydict()
    np.testing.assert_allclose(results["logits.probs"], expected, atol=1e-5)
    assert np.mean(results["logits.prediction"] == np.loadtxt(LABELS)) > 0.95
    return ("pyarrow",)


def excel():
    import openpyxl

    book = openpyxl.Workbook()
    for row in [[f"pixel{at}" for at in range(64)], *np.loadtxt(ROWS, delimiter=",").tolist()]:
        book.active.append(row)
    book.save("digits.xlsx")
    found, expected = (onnxdrop("mc-infer", DIGITS, rows, "--seed", 0)["rows"] for rows in ("digits.xlsx", ROWS))
    assert found == expected
    return ("openpyxl",)


def plot():
    page = Path("report.html")
    page.unlink(missing_ok=True)
    evaluation = onnxdrop("evaluate", DIGITS, ROWS, "--labels", LABELS, "--report", page)
    assert evaluation["verdict"] in page.read_text()
    assert page.read_text().count("<svg") + page.read_text().count("<img") >= 4
    return ("matplotlib",)


packages = {job.__name__: job for job in (text, image, pandas, parquet, excel, plot)}[sys.argv[1]]()
print(f"[{sys.argv[1]}] works with", ", ".join(f"{name} {metadata.version(name)}" for name in packages))
