"""The GPU path on onnxruntime's real CUDA provider. `card` fails a test in which its stand-ins saw a fault."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxdrop
from onnxdrop import MonteCarlo
from onnxdrop.engine import slots
from onnxdrop.engine.resident import REPLAYED, ResidentExecutor
from onnxdrop.errors import ModelError, SetupError
from onnxdrop.runtime import kernel_check
from onnxdrop.runtime.providers import replay_problem
from tests.mc.graphs import classifier, model, normal
from tests.predict.models import DIGITS

MIB = 1 << 20
replaying = pytest.mark.skipif(bool(replay_problem()), reason="this onnxruntime replays nothing")

WEIGHTS = {"p": np.float32(0.3), "w": normal(16, 24) / 4, "v": normal(24, 5) / 5}
BY_LENGTH = model(
    """g (float[n,t,16] x) => (float[n,t,5] y) { s = Shape(x) l = Gather(s, one) f = Cast<to=1>(l)
        d = Dropout(x, p) a = MatMul(d, w) r = Relu(a) z = MatMul(r, v) y = Div(z, f) }""",
    one=np.int64(1),
    **WEIGHTS,
)
TWO_BRANCHES = model(
    """g (float[n,t,16] x) => (float[n,t,10] y) { h = MatMul(x, w) d = Dropout(h, p) a = MatMul(d, v) b = MatMul(h, v)
        y = Concat<axis=2>(a, b) }""",
    **WEIGHTS,
)
# Each with the shape of a row, in which None is any size.
MODELS = {
    "by length": (BY_LENGTH, (None, 16)),
    "two branches": (TWO_BRANCHES, (None, 16)),
    "classifier": (classifier(), (6,)),
    "digits": (DIGITS, (64,)),
}


def pair(source, *arguments, **options):
    return [MonteCarlo(source, *arguments, device=device, **options) for device in ("cuda", "cpu")]


def assert_same(card, samplers, x, **how):
    (found,), (expected,) = (each.run({"x": x}, **how).values() for each in samplers)
    assert not card.unemulated()
    for field, values in expected.fields().items():
        np.testing.assert_allclose(getattr(found, field), values, 1e-3, 1e-4, err_msg=field)


@pytest.mark.parametrize("name", MODELS)
def test_graphs_that_were_captured_earlier_survive_larger_batches(name, card):
    source, row = MODELS[name]
    samplers = pair(source, 4)
    for rows in (4, 32, 4, 300, 32, 4):
        assert_same(card, samplers, np.abs(normal(rows, *(size or 3 for size in row), seed=rows)))
    is_safe = tuple(map(int, onnxruntime.__version__.split(".")[:3])) >= (1, 31, 1)
    assert (samplers[0].report.replay == REPLAYED) == (card.count("replays") > 0) == is_safe


@pytest.mark.parametrize("seed", range(8))
def test_any_sequence_of_calls_gives_the_cpus_numbers_on_a_shrinking_card(seed, card):
    random, jobs = np.random.default_rng(seed), []
    for name in random.choice(list(MODELS), 3):
        shortcuts = [
            {},
            {},
            {"tolerance": 0.05},
            {"shared_masks": True},
            *[{"sure": 0.99}] * (len(MODELS[name][1]) == 1),
        ]
        jobs.append((pair(MODELS[name][0], int(random.integers(2, 13)), **random.choice(shortcuts)), MODELS[name][1]))
    floor = card.used
    for call in range(24):
        samplers, row = jobs[random.integers(3)]
        x = random.random((random.choice([1, 2, 7, 33, 150]), *(size or random.integers(1, 5) for size in row)), "f")
        card.limit(max(card.used, floor + max(20 - 2 * call, 6) * MIB))
        assert_same(card, samplers, x, keep_samples=bool(random.integers(2)))
        if not random.integers(4):
            (found,), (expected,) = (each.run_plain({"x": x}).values() for each in samplers)
            np.testing.assert_allclose(found, expected, 1e-3, 1e-4)
    # No room is left for the buffers of a new size.
    card.limit(card.used)
    assert_same(card, samplers, np.resize(x, (400, *x.shape[1:])), keep_samples=True)


@replaying
def test_when_one_slot_fails_its_check_no_earlier_one_replays(card, monkeypatch):
    samplers = pair(classifier(), 4)
    assert_same(card, samplers, normal(4, 6))
    monkeypatch.setattr(ResidentExecutor, "_capture", lambda *_: "a replay gave other sums than a run")
    assert_same(card, samplers, normal(32, 6))
    card.clear()
    assert_same(card, samplers, normal(4, 6))
    assert (card.count("replays"), "other sums" in samplers[0].report.replay) == (0, True)


@replaying
def test_a_capture_that_fails_is_told_and_done_without(card):
    samplers = pair(classifier(), 4)
    card.break_captures()
    for rows in (5, 40):
        assert_same(card, samplers, normal(rows, 6))
    assert samplers[0].report.replay.startswith("not replayed")


@replaying
def test_shapes_past_the_limit_of_graphs_run_without_one(card, monkeypatch):
    monkeypatch.setattr(slots, "_MOST_CAPTURES", 2)
    samplers = pair(BY_LENGTH, 2)
    for length in (1, 2, 3, 4, 1):
        assert_same(card, samplers, normal(2, length, 16))
        assert (samplers[0].report.replay == REPLAYED) == (length < 3)
    assert card.count("captures") == 4


@replaying
def test_callers_on_other_threads_replay_the_same_graphs(card):
    feeds, (sampler, on_cpu) = {"x": normal(5, 6)}, pair(classifier())
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(sampler.run, [feeds] * 8):
            np.testing.assert_allclose(found["logits"].std, on_cpu.run(feeds)["logits"].std, 1e-4)
    assert card.count("captures") == 2


@pytest.mark.parametrize("name", ["by length", "classifier"])
def test_the_bytes_that_cross_do_not_grow_with_the_samples(name, card, monkeypatch):
    monkeypatch.setattr("onnxdrop.engine.plan.Plan.capacity", lambda *_: 12)
    crossed, x = [], normal(8, *(size or 3 for size in MODELS[name][1]))
    for samples in (24, 240):
        sampler = MonteCarlo(MODELS[name][0], samples, device="cuda")
        sampler.run({"x": x})
        card.clear()
        sampler.run({"x": x})
        crossed.append([card.count(each) for each in ("bytes up", "bytes down", "copies down")])
    assert crossed[0] == crossed[1]
    assert x.nbytes <= crossed[0][0]


def test_a_callback_that_uses_the_sampler_leaves_the_outer_run_alone(card):
    (sampler, on_cpu), outer, inner = pair(classifier(), 4), {"x": normal(5, 6)}, {"x": normal(5, 6, seed=2)}
    found = sampler.run(outer, progress=lambda _: sampler.run(inner))
    np.testing.assert_allclose(found["logits"].mean, on_cpu.run(outer)["logits"].mean, 1e-3, 1e-4)


@pytest.mark.parametrize("index", [9, -10])
def test_an_index_outside_its_table_is_an_error_as_on_the_cpu(index, card):
    graph = "g (int32[n,t] x) => (float[n,t,3] y) { i = Cast<to=7>(x) e = Gather(w, i) y = Dropout(e) }"
    samplers = pair(model(graph, w=(9, 3)), 2)
    assert_same(card, samplers, np.int32([[8, -9]]))
    for sampler in samplers:
        with pytest.raises(ModelError, match=f"the model fails on this input.*{index}"):
            sampler.run({"x": [[1, index]]})


def test_memory_is_bounded_over_all_shapes(card):
    graph = "g (float[n,h,w,3] x) => (float[n,h,w,21] y) { d = Dropout(x) y = MatMul(d, k) }"
    sampler, before = MonteCarlo(model(graph, k=(3, 21)), 2, task="regression", device="cuda"), card.used
    card.compute(False)
    card.limit(before + 400 * MIB)
    for width in range(250, 200, -1):
        sampler.run({"x": np.zeros((1, 100, width, 3), "f")})
    assert card.count("out of memory") == 0
    assert card.peak - before < 300 * MIB


def heavy():
    """48 MiB of weights, and 16 kB for each sample of a row."""
    graph = "g (float[n,3072] x) => (float[n,2] y) { d = Dropout(x) h = MatMul(d, w) r = Relu(h) y = MatMul(r, v) }"
    return model(graph, w=np.zeros((3072, 4096), "f"), v=np.zeros((4096, 2), "f"))


def test_a_batch_that_does_not_fit_is_halved_with_one_copy_of_the_weights(card):
    sampler, before = MonteCarlo(heavy(), device="cuda"), card.used
    card.compute(False)
    sampler.run({"x": np.ones((1, 3072), "f")})
    card.limit(before + 90 * MIB)
    assert sampler.run({"x": np.ones((200, 3072), "f")})["y"].mean.shape == (200, 2)
    assert card.count("out of memory") > 0


def test_a_model_that_does_not_fit_is_told_so_and_runs_once_there_is_room(card):
    sampler, feeds = MonteCarlo(heavy(), device="cuda"), {"x": np.ones((3, 3072), "f")}
    card.compute(False)
    card.limit(card.used + 20 * MIB)
    with pytest.raises(SetupError, match=r"the GPU has \d+ MiB free.*--device cpu"):
        sampler.run(feeds)
    card.limit(card.used + 400 * MIB)
    assert sampler.run(feeds)["y"].mean.shape == (3, 2)


def test_kernels_that_differ_from_the_cpus_are_refused(card, cli, tmp_path):
    onnxdrop.enable(DIGITS).save(tmp_path / "live.onnx")
    assert cli("doctor", "--device", "cuda").status == 0
    kernel_check.check_kernels.cache_clear()
    card.corrupt_kernels()
    with pytest.raises(SetupError, match="other values than the CPU's"):
        MonteCarlo(classifier(), device="cuda").run({"x": normal(2, 6)})
    with pytest.raises(SetupError, match="other values than the CPU's"):
        onnxdrop.InferenceSession(tmp_path / "live.onnx", providers=["CUDAExecutionProvider"])
    for domain in kernel_check.DOMAINS:
        with pytest.raises(SetupError, match="cannot be trusted on GPU 0"):
            kernel_check.check_kernels(domain, 0)
    assert cli("doctor", "--device", "cuda").status == 1


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "onnxdrop.cli", *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.parametrize("device", ["cuda", "cuda:0", "cuda:1"])
def test_a_run_prints_no_warning(device, card, tmp_path, monkeypatch):
    monkeypatch.setenv("STANDIN_CARDS", "2")
    onnx.save(classifier(), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", normal(3, 6))
    done = command("mc-infer", tmp_path / "m.onnx", tmp_path / "x.npy", "--device", device)
    assert (done.returncode, done.stderr) == (0, "")


def test_doctor_misses_cudnn(card, monkeypatch):
    monkeypatch.setenv("STANDIN_NO_CUDNN", "1")
    done = command("doctor", "--device", "cuda")
    assert (done.returncode, "cuDNN" in done.stdout) == (1, True)
