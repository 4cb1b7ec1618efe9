"""--on-error and --keep-columns."""

import numpy as np
import pytest

from tests.predict.models import linear, read_rows, save_model, tagger

FORMATS = [".csv", ".jsonl", ".json", ".npz", pytest.param(".parquet", marks=pytest.mark.real)]


def table(folder, count, broken=()):
    values = np.random.default_rng(0).standard_normal((count, 3)).round(3)
    lines = [[f"r{at}", *map(str, row), f"=note {at}"] for at, row in enumerate(values)]
    for at in broken:
        lines[at][2] = ""
    path = folder / ("broken.csv" if broken else "clean.csv")
    path.write_text("\n".join(map(",".join, [["name", "a", "b", "c", "note"], *lines])))
    return path


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("broken", [(0,), (0, 1, 2, 17, 18), (299,), tuple(range(1, 300))])
def test_skipped_rows_keep_their_place_and_change_no_other(tmp_path, infer, suffix, broken):
    model, options = linear(tmp_path, 4), ("--id-column", "name", "--keep-columns", "note")
    infer(model, table(tmp_path, 300), *options, "-o", tmp_path / f"clean-out{suffix}")
    done = infer(model, table(tmp_path, 300, broken), *options, "--on-error", "skip", "-o", tmp_path / f"out{suffix}")
    assert f"Skipped {len(broken)}:" in done.out
    clean, found = (read_rows(tmp_path / f"{name}{suffix}") for name in ("clean-out", "out"))
    assert [row["id"] for row in found] == [f"r{at}" for at in range(300)]
    for at, (expected, row) in enumerate(zip(clean, found, strict=True)):
        assert row["note"] == "'" * (suffix == ".csv") + f"=note {at}"
        if at in broken:
            assert f"line {at + 2}" in row["error"]
            assert (int(row["logits.prediction"]), int(row["logits.samples_used"])) == (-1, 0)
        else:
            assert row["error"] == ""
            assert float(row["logits.entropy"]) == pytest.approx(float(expected["logits.entropy"]), abs=1e-6)


def test_the_error_names_the_row_and_the_flag(tmp_path, cli):
    done = cli("mc-infer", linear(tmp_path, 4), table(tmp_path, 300, [250]), "--columns", "a:c")
    assert done.status == 1
    assert "line 252" in done.err
    assert "--on-error skip" in done.err


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_rows_that_give_nan(tmp_path, cli, infer, task):
    x = np.ones((40, 3), np.float32)
    x[[0, 21], 1] = np.nan
    np.save(tmp_path / "x.npy", x)
    command = (linear(tmp_path, 4), tmp_path / "x.npy", "--task", task)
    result = infer(*command, "--on-error", "skip", "--json")
    assert [row["row"] for row in result["rows"] if "NaN" in row["error"]] == [0, 21]
    assert (result["skipped"], result["samples_used"]) == (2, 8)
    assert {0, 21}.isdisjoint(row["row"] for row in infer(*command, "--on-error", "skip", "--top", 5, "--json")["rows"])
    stopped = cli("mc-infer", *command)
    assert stopped.status == (task == "classification")
    assert "row 0, counting from 0" in stopped.err
    assert "--on-error skip" in stopped.err


def test_a_file_with_no_sound_row_is_an_error(tmp_path, cli):
    path = table(tmp_path, 5, range(5))
    done = cli(
        "mc-infer", linear(tmp_path, 4), path, "--columns", "a:c", "--on-error", "skip", "-o", tmp_path / "r.csv"
    )
    assert done.status == 1
    assert "every row" in done.err
    assert not list(tmp_path.glob("*r.csv*"))


def test_rows_of_differing_lengths_can_be_skipped(tmp_path, infer):
    (tmp_path / "x.jsonl").write_text('[1, 2]\n[3, null]\n{"cut": \n[4, 5, 6]\n')
    rows = infer(tagger(tmp_path), tmp_path / "x.jsonl", "--on-error", "skip", "--json")["rows"]
    assert [bool(row["error"]) for row in rows] == [False, True, True, False]
    assert [len(rows[at]["logits.prediction"]) for at in (0, 3)] == [2, 3]


def test_a_kept_column_cannot_replace_a_result(tmp_path, infer):
    (tmp_path / "x.csv").write_text("row,a,b,c,logits.mean\n7,1,2,3,x\n9,4,5,6,y\n")
    rows = infer(linear(tmp_path, 4), tmp_path / "x.csv", "--keep-columns", "row,logits.mean", "--json")["rows"]
    assert [(row["row"], row["input.row"], row["input.logits.mean"]) for row in rows] == [(0, "7", "x"), (1, "9", "y")]


def test_padding_is_not_in_a_summary(tmp_path, infer):
    signature = "(int64[n, 6] input_ids, int64[n, 6] attention_mask) => (float[n, 6, 3] logits)"
    model = save_model(tmp_path, signature, "e = Gather(table, input_ids) logits = Dropout(e, r)", table=(9, 3))
    mask = np.array([[1, 1, 0, 0, 0, 0], [0, 0, 0, 1, 1, 1]])
    np.savez(tmp_path / "x.npz", input_ids=np.arange(12).reshape(2, 6) % 9, attention_mask=mask)
    infer(model, tmp_path / "x.npz", "-o", tmp_path / "r.csv")
    whole = infer(model, tmp_path / "x.npz", "--json")["rows"]
    for summary, row, real in zip(read_rows(tmp_path / "r.csv"), whole, mask == 1, strict=True):
        entropy = np.array(row["logits.entropy"])[real]
        assert float(summary["logits.mean_entropy"]) == pytest.approx(entropy.mean())
        assert float(summary["logits.max_entropy"]) == pytest.approx(entropy.max())
        assert len(summary["logits.prediction"].split()) == real.sum()


def test_repeated_lists_of_columns_add_up(tmp_path, infer):
    model, path = linear(tmp_path, 4), table(tmp_path, 3)
    infer(model, path, "--exclude", "name", "--exclude", "note")
    row = infer(model, path, "--keep-columns", "name", "--keep-columns", "note", "--json")["rows"][0]
    assert (row["name"], row["note"]) == ("r0", "=note 0")


def test_class_names_unlike_the_calibrations_draw_a_notice(tmp_path, cli):
    model, fitted = linear(tmp_path, 2), tmp_path / "c.json"
    np.save(tmp_path / "y.npy", np.arange(100) % 2)
    common = (model, table(tmp_path, 100), "--columns", "a:c", "--class-names")
    assert not cli("calibrate", *common, "no,yes", "--labels", tmp_path / "y.npy", "--samples", 4, "-o", fitted).status
    for names, differs in (("no,yes", False), ("yes,no", True)):
        assert ("--class-names differs" in cli("mc-infer", *common, names, "--calibration", fitted).err) == differs


def test_an_output_whose_length_follows_the_values_is_summarised(tmp_path, infer):
    body = "k = Greater(x, r) flat = Reshape(k, all) d = Dropout(x, r) v = Reshape(d, all) y = Compress(v, flat)"
    model = save_model(tmp_path, "(float[n, 3] x) => (float[m] y)", f"all = Constant<value_ints=[-1]>() {body}")
    np.save(tmp_path / "x.npy", np.float32([[1, 1, 1], [1, 0, 0], [0, 1, 1]]))
    assert "3 rows" in infer(model, tmp_path / "x.npy", "-o", tmp_path / "r.csv").out
    assert all(float(row["y.mean_std"]) > 0 for row in read_rows(tmp_path / "r.csv"))


def test_a_row_of_nan_is_skipped_behind_a_node_that_selects_by_value(tmp_path, infer):
    body = """k = Greater(x, r) i = NonZero(k) s = Cast<to=1>(i) t = ReduceSum<keepdims=0>(s) zero = Sub(t, t)
              d = Dropout(x, r) logits = Add(d, zero)"""
    model = save_model(tmp_path, "(float[n, 3] x) => (float[n, 3] logits)", body)
    np.save(tmp_path / "x.npy", np.float32([[1, 2, 3], [1, np.nan, 0], [0, 1, 1]]))
    result = infer(model, tmp_path / "x.npy", "--on-error", "skip", "--json")
    assert ["NaN" in row["error"] for row in result["rows"]] == [False, True, False]
