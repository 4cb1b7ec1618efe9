"""MonteCarlo's path for CUDA, with the CPU in the GPU's place: for graphs whose kernels the stand-ins lack."""

import threading

import numpy as np
import onnx
import onnxruntime
import pytest

from onnxdrop import MonteCarlo
from onnxdrop.data.source import Source
from onnxdrop.engine import engine, slots
from onnxdrop.runtime import resident, runner
from onnxdrop.runtime.providers import CPU, Device
from tests.mc.graphs import INDEPENDENT, MIXING, classifier, ints, model, normal
from tests.tasks.detectors import detector, images


class Pretended(Device):
    """Its memory is the host's. It holds 12 (row, sample) pairs of `classifier()`."""

    providers = (CPU,)
    memory = ("cpu", 0)

    def free_bytes(self):
        return 12 * 16 * 64


class Bus:
    """Counts the bytes that would cross to and from a GPU, and holds replays to CUDA's rules."""

    def __init__(self, patch):
        self.up = self.down = self.replays = 0
        self.fail = lambda bound, replay: None
        addresses, bus = {}, self

        def wrap(owner, name, before):
            original = getattr(owner, name)
            patch.setattr(owner, name, lambda *given, **named: before(*given, **named) or original(*given, **named))

        def count(way, values):
            setattr(bus, way, getattr(bus, way) + sum(each.nbytes for each in values if isinstance(each, np.ndarray)))

        def on_run(bound, replay=False):
            bus.fail(bound, replay)
            if not replay:
                return
            bus.replays += 1
            buffers = [each for side in bound._kept for each in side.values()]
            places = [each.value.data_ptr() for each in buffers if isinstance(each, resident.Resident)]
            assert None not in bound._kept[1].values()
            if (graph := (bound._graph, threading.current_thread())) not in addresses:
                addresses[graph] = places
                bound.run(), bound.run()
            assert addresses[graph] == places

        def run(session, names, feeds, *options):
            found = plain_run(session, names, feeds, *options)
            count("up", feeds.values()), count("down", found)
            return found

        plain_run = onnxruntime.InferenceSession.run
        patch.setattr(onnxruntime.InferenceSession, "run", run)
        wrap(resident.Bound, "run", on_run)
        wrap(onnxruntime.OrtValue, "update_inplace", lambda _, values: count("up", [values]))
        wrap(onnxruntime.IOBinding, "bind_cpu_input", lambda _, __, values: count("up", [values]))
        wrap(resident.Resident, "__array__", lambda tensor, *_, **__: count("down", [tensor.value.numpy()]))


@pytest.fixture
def bus(monkeypatch):
    def resolve(name, precision):
        return Pretended("cuda", precision=precision) if name == "cuda" else Device("cpu", precision=precision)

    monkeypatch.setattr(engine, "resolve_device", resolve)
    monkeypatch.setattr(slots, "replay_problem", lambda: None)
    return Bus(monkeypatch)


def assert_as_on_the_cpu(source, feeds, keep=False, **options):
    mc = MonteCarlo(source, device="cuda", **options)
    expected = MonteCarlo(source, **options).run(feeds, keep_samples=keep)
    for _ in range(2):
        for name, estimate in mc.run(feeds, keep_samples=keep).items():
            assert estimate.fields().keys() == expected[name].fields().keys()
            for field, values in estimate.fields().items():
                np.testing.assert_allclose(values, getattr(expected[name], field), 1e-4, 1e-5, strict=True)
    return mc


@pytest.mark.parametrize("name", [*INDEPENDENT, *MIXING])
def test_every_plan_gives_the_samples_of_the_cpu(bus, name):
    source, plan = INDEPENDENT.get(name) or MIXING[name]
    feeds = {"x": normal(3, 4, 6) if name in INDEPENDENT else normal(3, 6)}
    mc = assert_as_on_the_cpu(source, feeds, keep=True, samples=4)
    assert (bus.replays > 0) == (plan == "folded") == (mc.report.replay == "the step is replayed as a CUDA graph")
    np.testing.assert_allclose(mc.run_plain(feeds)["y"], MonteCarlo(source).run_plain(feeds)["y"], 1e-4, 1e-5)


@pytest.mark.parametrize("options", [{"samples": 13}, {"samples": 2}, {"tolerance": 0.05}, {"sure": 0.99}])
@pytest.mark.parametrize("rows", [1, 11, 37])
def test_chunks_of_a_fixed_size_change_nothing(bus, rows, options):
    assert_as_on_the_cpu(classifier(), {"x": normal(rows, 6)}, **options)


@pytest.mark.parametrize("source", [classifier(), MIXING["a running sum"][0]], ids=["folded", "batched"])
def test_the_bytes_that_cross_do_not_grow_with_the_samples(bus, source):
    crossed, x = [], normal(8, 6)
    for samples in (24, 240):
        mc = MonteCarlo(source, samples, device="cuda")
        mc.run({"x": x})
        bus.up = bus.down = 0
        [estimate] = mc.run({"x": x}).values()
        crossed.append((bus.up, bus.down))
    assert crossed[0] == crossed[1]
    on_the_host = ("samples_used", "prediction", "confidence")
    statistics = sum(values.nbytes for name, values in estimate.fields().items() if name not in on_the_host)
    assert x.nbytes <= bus.up < x.nbytes + 8 * 32
    assert statistics <= bus.down < statistics + 64


def test_a_session_that_cannot_capture_is_told_and_done_without(bus, monkeypatch):
    start = runner.InferenceSession.__init__

    def load(session, data, options, providers, **named):
        if providers == ("capturing",):
            raise RuntimeError("This session cannot use the graph capture feature")
        start(session, data, options, providers, **named)

    monkeypatch.setattr(Pretended, "providers", property(lambda device: ("capturing" if device.replay else CPU,)))
    monkeypatch.setattr(runner.InferenceSession, "__init__", load)
    assert "cannot use the graph capture" in assert_as_on_the_cpu(classifier(), {"x": normal(5, 6)}).report.replay


def test_a_replay_that_ignores_its_buffers_is_not_used(bus, monkeypatch):
    run, captured = resident.Bound.run, set()

    def stale(bound, replay=False):
        if not (replay and bound in captured):
            run(bound, replay)
        captured.update([bound] * replay)

    monkeypatch.setattr(resident.Bound, "run", stale)
    assert "other sums" in assert_as_on_the_cpu(classifier(), {"x": normal(5, 6)}).report.replay


with_dlpack = pytest.mark.skipif(
    not hasattr(onnxruntime.capi._pybind_state.OrtValue, "from_dlpack"), reason="this onnxruntime has no DLPack"
)


class Foreign:
    """An array that only DLPack can read."""

    def __init__(self, values):
        self.values = values

    def __dlpack__(self, **options):
        return self.values.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.values.__dlpack_device__()


@with_dlpack
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_arrays_come_through_dlpack(bus, dtype):
    x = normal(200, 6)
    expected = MonteCarlo(classifier(), 4).run({"x": x})["logits"].std
    for device in ("cpu", "cuda"):
        found = MonteCarlo(classifier(), 4, device=device).run({"x": Foreign(x.astype(dtype))})["logits"].std
        np.testing.assert_allclose(found, expected, 1e-4, 1e-5)


@with_dlpack
def test_an_array_on_the_device_stays_there(bus):
    source = model("g (float[N,500] x) => (float[N,2] y) { h = MatMul(x, w) y = Dropout(h) }", w=(500, 2))
    mc, x = MonteCarlo(source, device="cuda"), normal(1, 500)
    mc.run({"x": x})
    bus.up = bus.down = 0
    mc.run({"x": Foreign(x)}, [0])
    assert max(bus.up, bus.down) < 100


@pytest.mark.real
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_pinned_tensor_is_read_as_the_hosts(bus, device, monkeypatch):
    import torch

    x, mc = normal(3, 6), MonteCarlo(classifier(), device=device)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda _: True)
    assert torch.tensor(x).__dlpack_device__()[0] == 3
    np.testing.assert_array_equal(mc.run({"x": torch.tensor(x)})["logits"].std, mc.run({"x": x})["logits"].std)


def text_model(ending):
    return model(
        f"""g (int64[N,L] input_ids, int64[N,L] attention_mask) => (float[N,3] y) {{
            e = Gather(w, input_ids) d = Dropout(e) f = Cast<to=1>(attention_mask) m = Unsqueeze(f, two)
            k = Mul(d, m) y = {ending}<keepdims=0>(k, one) }}""",
        w=(9, 3), one=ints(1), two=ints(2),
    )  # fmt: skip


@pytest.mark.parametrize(("ending", "captures"), [("ReduceSum", 2), ("ReduceMean", 20)])
def test_lengths_share_their_graphs_where_padding_changes_nothing(bus, ending, captures):
    graphs, source = set(), text_model(ending)
    mc, on_cpu = MonteCarlo(source, 4, device="cuda"), MonteCarlo(source, 4)
    texts = [{"input_ids": np.arange(n)[None] % 9, "attention_mask": np.ones((1, n), int)} for n in range(3, 13)]
    for feeds in texts:
        np.testing.assert_allclose(mc.run(feeds)["y"].std, on_cpu.run(feeds)["y"].std, 1e-4)
    bus.fail = lambda bound, replay: graphs.update([bound] * replay)
    for feeds in texts:
        mc.run(feeds)
    assert captures / 2 <= len(graphs) <= captures


@pytest.mark.parametrize(
    "ending", ["y = Gather<axis=1>(k, last)", "z = ReduceMean<keepdims=0>(k, one) y = Add(z, far)"]
)
def test_padding_that_matters_is_seen_past_left_padding_and_a_large_mean(bus, ending):
    source = model(
        f"""g (int64[N,L] input_ids, int64[N,L] attention_mask) => (float[N,3] y) {{
            e = Gather(w, input_ids) d = Dropout(e) f = Cast<to=1>(attention_mask) m = Unsqueeze(f, two)
            k = Mul(d, m) {ending} }}""",
        w=(9, 3), one=ints(1), two=ints(2), last=np.int64(-1), far=np.float32(500),
    )  # fmt: skip
    ids = np.array([[0] * 5 + [3, 4, 5], range(1, 9)])
    assert_as_on_the_cpu(source, {"input_ids": ids, "attention_mask": np.sign(ids)})


def test_a_row_that_is_all_padding_gets_no_more_of_it(bus):
    source = model(
        """g (int64[N,L] input_ids, int64[N,L] attention_mask) => (float[N,3] y) {
            e = Gather(w, input_ids) d = Dropout(e) f = Cast<to=1>(attention_mask) s = Mul(f, far) p = Softmax(s)
            m = Unsqueeze(p, two) k = Mul(d, m) y = ReduceSum<keepdims=0>(k, one) }""",
        w=(9, 3), one=ints(1), two=ints(2), far=np.float32(99),
    )  # fmt: skip
    assert_as_on_the_cpu(source, {"input_ids": [[1, 2, 3]] * 2, "attention_mask": [[1, 1, 0], [0, 0, 0]]})


def test_reading_and_writing_overlap_with_sampling(bus, cli, monkeypatch, tmp_path):
    onnx.save(classifier(), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", normal(40, 6))
    readers, samplers, windows = set(), set(), Source.windows

    def spy(*given, **named):
        for window in windows(*given, **named):
            readers.add(threading.get_ident())
            yield window

    monkeypatch.setattr(Source, "windows", spy)
    bus.fail = lambda *_: samplers.add(threading.get_ident())
    for device in ("cuda", "cpu"):
        cli(
            "mc-infer",
            tmp_path / "m.onnx",
            tmp_path / "x.npy",
            "--seed",
            0,
            "--device",
            device,
            "-o",
            tmp_path / f"{device}.npz",
        )
        assert device == "cpu" or (readers - samplers and threading.get_ident() not in readers | samplers)
    found, expected = (np.load(tmp_path / f"{device}.npz")["logits.probs"] for device in ("cuda", "cpu"))
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.usefixtures("bus")
@pytest.mark.parametrize("ending", ["three lists", "yolo"])
def test_a_detector_finds_the_same_objects(ending, tmp_path):
    assert_as_on_the_cpu(detector(tmp_path, ending), {"image": images(0.5, 0.4)}, task="boxes")
