import itertools
import json

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare, entropy

import onnxdrop
from onnxdrop.data import ReadOptions
from onnxdrop.errors import InputError, ModelError, OptionError
from onnxdrop.predict.acquisition import METHODS, batch_bald, ranks
from tests.data.specs import put
from tests.predict.models import DIGIT_ROWS, DIGITS, linear, read_rows, segmenter
from tests.predict.test_bad_rows import FORMATS
from tests.tasks.detectors import detector, images

X = np.loadtxt(DIGIT_ROWS, np.float32, delimiter=",")


@pytest.fixture(scope="module")
def sampler():
    return onnxdrop.MonteCarlo(DIGITS, seed=2)


def picked(*arguments, **options):
    return [pick["row"] for pick in onnxdrop.select(*arguments, **options).rows]


@pytest.fixture
def pool(tmp_path):
    lines = (f"{name},{','.join(map(str, row))}\n" for name, row in zip(NAMES, X[:40], strict=True))
    return put(tmp_path, "pool.csv", ",".join(["name", *(f"p{at}" for at in range(64))]) + "\n" + "".join(lines))


NAMES = [f"=scan {at}" if at % 2 else f"{99 - at:03}" for at in range(40)]


@pytest.mark.parametrize("method", ["bald", "entropy", "margin"])
def test_the_picks_are_the_top_of_the_scores(method, sampler):
    estimate = sampler.run({"x": X}, range(len(X)))["logits"]
    lead = np.diff(np.sort(estimate.probs)[:, -2:])[:, 0]
    scores = {"bald": estimate.mutual_information, "entropy": estimate.entropy, "margin": 1 - lead}[method]
    picks = onnxdrop.select(sampler, DIGIT_ROWS, 7, method=method).rows
    assert [pick["row"] for pick in picks] == np.argsort(-scores)[:7].tolist()
    np.testing.assert_allclose([pick["score"] for pick in picks], np.sort(scores)[::-1][:7], atol=1e-5)


def test_power_sampling_draws_in_proportion_to_the_scores():
    scores = np.array([0.1, 0.2, 0.7, 0])
    drawn = ranks("power", np.tile(scores, 5000), np.arange(20_000), -3).reshape(-1, 4).argmax(1)
    counts = np.bincount(drawn, minlength=4)
    assert counts[3] == 0
    assert chisquare(counts[:3], 5000 * scores[:3]).pvalue > 0.01


def test_batchbald_follows_the_joint_information():
    probs = softmax(np.random.default_rng(0).normal(0, 1.5, (12, 200, 3)), -1)

    def unexplained(row, picks):
        swings = (probs - probs.mean(1, keepdims=True)).reshape(12, -1)
        return 1 - max(np.corrcoef(swings)[row, picks] ** 2, default=0)

    def information(rows):
        joint = [np.prod(probs[rows, :, labels], 0).mean() for labels in itertools.product(range(3), repeat=len(rows))]
        return entropy(joint) - entropy(probs[rows], axis=-1).mean(1).sum()

    wanted = []
    for _ in range(4):
        known = information(wanted) if wanted else 0
        gains = {row: (information([*wanted, row]) - known) * unexplained(row, wanted) for row in range(12)}
        wanted.append(max(gains.keys() - wanted, key=gains.get))
    assert batch_bald(probs, 4, 0) == wanted


def test_batchbald_passes_over_a_row_that_tells_what_a_pick_does():
    halves = np.eye(2)[np.arange(32) % 2], np.eye(2)[np.arange(32) // 16] * 0.8 + 0.1
    assert batch_bald(np.stack([halves[0], halves[0] * 0.98 + 0.01, halves[1]]), 2, 0) == [0, 2]


@pytest.mark.parametrize("frames", [10, 200])
def test_batchbald_takes_each_scene_of_a_video_once(frames, sampler):
    video = X[:100].repeat(frames, 0) + np.random.default_rng(0).normal(0, 1e-3, (100 * frames, 64)).astype("f")
    assert len({row // frames for row in picked(sampler, {"x": video}, 30, method="batchbald")}) >= 26


@pytest.mark.parametrize("method", METHODS)
def test_a_pool_of_repeats_gives_different_rows(method, sampler):
    assert len({row % len(X) for row in picked(sampler, {"x": np.tile(X, (5, 1))}, 100, method=method)}) == 100


@pytest.mark.parametrize("method", ["power", "batchbald"])
def test_the_command_agrees_with_python_at_any_batch_size(method, sampler, cli):
    wanted = picked(sampler, {"x": X}, 8, method=method)
    for size in (1, 1000):
        options = ("-n", 8, "--seed", 2, "--method", method, "--batch-size", size, "--json")
        assert [row["row"] for row in json.loads(cli("select", DIGITS, DIGIT_ROWS, *options).out)["rows"]] == wanted


@pytest.mark.parametrize("ids", [(), ("--id-column", "name")])
@pytest.mark.parametrize("suffix", [*FORMATS, ".tsv"])
def test_earlier_picks_are_skipped(suffix, ids, pool, cli, tmp_path):
    run = ("select", DIGITS, pool, "--seed", 0, *(ids or ("--exclude", "name")), "-o")
    first, second, both = (tmp_path / f"{name}{suffix}" for name in "abc")
    outcomes = [cli(*run, first, "-n", 9), cli(*run, second, "-n", 9, "--skip", first), cli(*run, both, "-n", 18)]
    assert [(each.status, each.err) for each in outcomes] == [(0, "")] * 3
    rows = [[int(row["row"]) for row in read_rows(path)] for path in (first, second, both)]
    assert rows[0] + rows[1] == rows[2]
    if ids:
        assert [row["id"].lstrip("'") for row in read_rows(both)] == [NAMES[row] for row in rows[2]]


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("a.txt", "0\n1\n\n2\n", False),
        ("a.csv", "\ufeffRow\r\n0\r\n1\r\n2\r\n", False),
        ("a.csv", "label;row\ncat;0\n;1\ndog;2\n", False),
        ("a.csv", "Round one,\nrow,label\n0.0,a\n1E+00,b\n2,c\n", False),
        ("a.json", "[0, 1, 2]", False),
        ("a.txt", "099\n=scan 1\n097", True),
        ("a.csv", "name,label\n099,3\n=scan 1,4\n097,5\n", True),
        ("a.csv", "row,id\n7,099\n8,=scan 1\n9,097\n", True),
        ("a.csv", "row\n0\n1\n2\n", True),
        ("a.csv:scan", "scan,label\n099,3\n=scan 1,4\n097,5\n", True),
    ],
)
def test_a_list_of_rows_as_users_write_it(name, content, named, sampler, pool, tmp_path):
    put(tmp_path, name.partition(":")[0], content)
    options = ReadOptions(id_column="name") if named else ReadOptions(exclude="name")
    found = onnxdrop.select(sampler, pool, 40, skip=tmp_path / name, read_options=options)
    assert sorted(pick["row"] for pick in found.rows) == list(range(3, 40))
    assert found.notices == ("only 37 different rows are left to pick, not 40.",)


@pytest.mark.parametrize("content", ["", "\n", "row\n", "row,id\r\n"])
def test_a_list_with_no_rows_skips_none(content, sampler, tmp_path):
    assert len(picked(sampler, {"x": X[:5]}, 5, skip=put(tmp_path, "a.csv", content))) == 5


def test_a_copy_of_a_skipped_row_is_not_picked(sampler):
    best = picked(sampler, {"x": X}, 20, method="bald")
    rows = picked(sampler, {"x": np.tile(X, (2, 1))}, 3, method="bald", skip=[row + len(X) for row in best])
    assert len(rows) == 3
    assert not {row % len(X) for row in rows} & set(best)


def test_lists_that_cannot_be_used(sampler, tmp_path):
    rows = {"x": X[:5]}
    assert "1 of the rows to skip are not in the input: 7." in onnxdrop.select(sampler, rows, 1, skip=[1, 7]).notices
    for content, cause in (("a,b\n1,2\n", "no column 'id' or 'row'"), ("id\nx\n", "--id-column"), ("-1\n", "no row's")):
        with pytest.raises(InputError, match=cause):
            onnxdrop.select(sampler, rows, 1, skip=put(tmp_path, "a.csv", content))
    with pytest.raises(InputError, match="no row is left"):
        onnxdrop.select(sampler, rows, 1, skip=range(5))
    for n, method in ((0, "power"), (1.5, "power"), (1, "random")):
        with pytest.raises(OptionError):
            onnxdrop.select(sampler, rows, n, method=method)


def test_rows_that_cannot_be_read_are_left_out(cli, tmp_path):
    run = ("select", linear(tmp_path, 3), put(tmp_path, "a.csv", "1,2,3\n1,x,3\n4,5,6\n"), "-n", 2)
    assert "--on-error skip" in cli(*run).err
    found = json.loads(cli(*run, "--on-error", "skip", "--json").out)
    assert (sorted(row["row"] for row in found["rows"]), found["skipped"]) == ([0, 2], 1)


def test_maps_values_and_objects_have_scores_too(tmp_path):
    generator = np.random.default_rng(0)
    pictures = generator.normal(size=(6, 3, 4, 4)).astype(np.float32)
    maps = onnxdrop.MonteCarlo(segmenter(tmp_path))
    wanted = maps.run({"image": pictures}, range(6))["logits"].mutual_information.mean((1, 2))
    assert picked(maps, {"image": pictures}, 6, method="bald") == np.argsort(-wanted).tolist()
    with pytest.raises(ModelError, match="needs one class for each row"):
        onnxdrop.select(maps, {"image": pictures}, 1, method="margin")
    values = onnxdrop.MonteCarlo(linear(tmp_path, 2, "y"))
    wanted = values.run({"x": pictures[:, :, 0, 0]})["y"].std.mean(1)
    assert picked(values, {"x": pictures[:, :, 0, 0]}, 6, method="entropy") == np.argsort(-wanted).tolist()
    boxes, given = onnxdrop.MonteCarlo(detector(tmp_path, "one list"), task="boxes"), {"image": images(0.01, 0.5, 2)}
    wanted = [row["mutual_information"] for row in onnxdrop.infer(boxes, given).rows]
    assert picked(boxes, given, 3, method="bald") == np.argsort(wanted)[::-1].tolist()


@pytest.mark.parametrize(
    ("ids", "content", "skipped", "told"),
    [
        ("a b c d", "0\n1\n", [0, 1], "as rows' numbers"),
        ("1 2 3 4", "1\n2\n", [0, 1], "as ids"),
        ("1 2 3 4", "name,id\n3.0,1\n4.0,2\n", [2, 3], ""),
        ("7 a/7 b/7 c", "id\n7\n", [0], ""),
        ("a  c d", "row,id\n0,a\n1,\n", [0, 1], ""),
        ("a b c d", "index\n2\n3\n", [2, 3], "as rows' numbers"),
        ("a b c d", "1,2\n", [1, 2], "as rows' numbers"),
    ],
)
def test_ids_and_numbers_are_told_apart(ids, content, skipped, told, tmp_path):
    lines = (f"{name},{at},1,2\n" for at, name in enumerate(ids.split(" ")))
    pool, sampler = put(tmp_path, "pool.csv", "name,a,b,c\n" + "".join(lines)), onnxdrop.MonteCarlo(linear(tmp_path, 2))
    found = onnxdrop.select(
        sampler, pool, 4, skip=put(tmp_path, "a.csv", content), read_options=ReadOptions(id_column="name")
    )
    assert sorted({0, 1, 2, 3} - {pick["row"] for pick in found.rows}) == skipped
    assert [told in text for text in found.notices if "is read as" in text] == [True] * bool(told)


def test_numbers_and_ids_given_in_python(sampler, pool):
    options = {"read_options": ReadOptions(id_column="name")}
    assert set(range(40)) - set(picked(sampler, pool, 40, skip=[5, "=scan 1"], **options)) == {1, 5}
    assert set(range(40)) - set(picked(sampler, pool, 40, skip=3, **options)) == {3}


def test_arrays_in_memory_carry_their_ids_as_a_file_does(tmp_path):
    x = X[:40]
    mc, pool = onnxdrop.MonteCarlo(DIGITS, row_keys="content"), {"x": x, "key": [f"k{at}" for at in range(40)]}
    options = {"method": "bald", "read_options": ReadOptions(id_column="key")}
    wanted = onnxdrop.select(mc, pool, 6, **options).rows
    (tmp_path / "done.csv").write_text("row,id\n" + "".join(f"{pick['row']},{pick['id']}\n" for pick in wanted[:3]))
    options["skip"] = tmp_path / "done.csv"
    later = onnxdrop.select(mc, {name: cells[::-1] for name, cells in pool.items()}, 3, **options)
    assert [pick["id"] for pick in later.rows] == [pick["id"] for pick in wanted[3:]]
    told = " ".join(onnxdrop.select(mc, {"x": x, "other": x}, 3, **options).notices)
    assert all(text in told for text in ("--id-column has no effect", "'other' in the input went unused", "lists ids"))
    with pytest.raises(InputError, match="expects 'x', but the input holds 'key'"):
        onnxdrop.infer(mc, {"key": pool["key"]})


def test_batchbald_needs_a_calibration_with_shared_masks():
    labels = onnxdrop.MonteCarlo(DIGITS).run_plain({"x": X})["logits"].argmax(axis=1)
    own, shared = (onnxdrop.calibrate(DIGITS, {"x": X}, labels, samples=4, shared_masks=each) for each in (False, True))
    with pytest.raises(OptionError, match=r"--method batchbald samples with shared masks.*Leave out --calibration"):
        onnxdrop.select(DIGITS, {"x": X}, 3, method="batchbald", calibration=own)
    assert len(onnxdrop.select(DIGITS, {"x": X}, 3, method="batchbald", calibration=shared).rows) == 3
