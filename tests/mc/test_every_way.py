"""Every awkward graph through every way in. They agree with each other and, at rate 0, with plain onnxruntime."""

from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
import pytest

import onnxdrop
from onnxdrop.errors import InputError
from tests.mc.graphs import INDEPENDENT, MIXING, ints, model, normal
from tests.mc.test_plans import STEPS

# More than the first two windows of a file, and enough to evaluate on.
ROWS = 30
SAMPLES, SEED = 4, 5
MLP = "a = MatMul(x, w) r = Tanh(a) d = Dropout(r)"
WEIGHTS = {"w": (6, 8), "v": (8, 3), "zero": ints(0), "one": ints(1)}
RECURRENT = {"w": (1, 15, 6), "r": (1, 15, 5), "zero": ints(0), "one": ints(1)}
QUANTISED = "q, s, z = DynamicQuantizeLinear({}) e = DequantizeLinear(q, s, z)"


class Case(NamedTuple):
    """`axes` holds the row axis of each input and of `y`. `group` is how many rows plain onnxruntime is given."""

    source: onnx.ModelProto
    rows: str
    feeds: dict
    axes: dict
    group: int = ROWS


def simple(signature, nodes, rows, shape=(ROWS, 6), axes=(0, 0), group=ROWS, opset=18, functions="", **weights):
    source = model(f"g {signature} {{ {nodes} }} {functions}", opset, **(weights or WEIGHTS))
    x = normal(*shape)
    x.reshape(-1)[-3:] *= 30
    return Case(source, rows, {"x": x}, dict(zip("xy", axes, strict=True)), group)


def stateful(x, state, group=ROWS):
    source = model(
        f"""g (float[{x}] x, float[{state}] h) => (float[?,5] y) {{
            d = Dropout(x) t = Transpose<perm=[1,0,2]>(d) all, last = GRU<hidden_size=5>(t, w, r, "", "", h)
            y = Squeeze(last, zero) }}""",
        **RECURRENT,
    )
    feeds = {"x": normal(ROWS, 4, 6), "h": normal(1, ROWS, 5, seed=2)}
    return Case(source, "independent", feeds, {"x": 0, "h": 1, "y": 0}, group)


TABLE = "(float[n,6] x) => (float[n,3] y)"
LAST_STEP = "d = Dropout(x) all, last = GRU<hidden_size=5>(d, w, r) y = Squeeze(last, zero)"
CASES = {
    "a plain network": simple(TABLE, f"{MLP} y = MatMul(d, v)", "independent"),
    "rows centred before the dropout": simple(
        TABLE, "m = ReduceMean(x, zero) c = Sub(x, m) a = MatMul(c, w) d = Dropout(a) y = MatMul(d, v)", "together"
    ),
    "mixing that only the last row shows": simple(
        TABLE,
        f"{MLP} z = MatMul(d, v) b = Abs(x) m = ReduceMax(b) t = Max(m, limit) y = Div(z, t)",
        "together",
        limit=np.float32(8),
        **WEIGHTS,
    ),
    "a convolution over the rows": simple(
        "(float[t,6] x) => (float[t,3] y)",
        "d = Dropout(x) t = Transpose(d) u = Unsqueeze(t, zero) c = Conv<pads=[2,0]>(u, k) s = Squeeze(c, zero) "
        "y = Transpose(s)",
        "together",
        k=(3, 6, 3),
        zero=ints(0),
    ),
    "rows that mix at a distance": simple(
        "(float[t,6] x) => (float[t,6] y)",
        "d = Dropout(x) p = Pad(d, pads) y = Add(d, p)",
        "together",
        pads=ints(20, 0, -20, 0),
    ),
    "rows that mix beside a masked class": simple(
        "(float[n,6] x) => (float[n,3] y)",
        f"{MLP} z = MatMul(d, v) p = Pad(z, pads) s = Add(z, p) y = Add(s, off)",
        "together",
        pads=ints(1, 0, -1, 0),
        off=np.float32([0, 0, -1e9]),
        **WEIGHTS,
    ),
    "a quantiser before a maximum over the rows": simple(
        "(float[t,6] x) => (float[t,6] y)",
        f"""d = Dropout(x) {QUANTISED.format("d")} t = Transpose(e) u = Unsqueeze(t, zero) m = GlobalMaxPool(u)
        c = Sub(u, m) f = Squeeze(c, zero) y = Transpose(f)""",
        "together",
    ),
    "a fixed batch that mixes": simple(
        "(float[5,6] x) => (float[5,3] y)",
        f"{MLP} m = ReduceMean(d, zero) c = Sub(d, m) y = MatMul(c, v)",
        "together",
        group=5,
    ),
    "a quantiser": simple(
        TABLE, f"{QUANTISED.format('x')} a = MatMul(e, w) d = Dropout(a) y = MatMul(d, v)", "alone", group=1
    ),
    "a quantiser after the dropout": simple(TABLE, f"{MLP} {QUANTISED.format('d')} y = MatMul(e, v)", "alone", group=1),
    "a quantiser among rows that mix": simple(
        TABLE,
        f"{MLP} {QUANTISED.format('d')} p = Pad(e, pads) c = Add(e, p) y = MatMul(c, v)",
        "together",
        pads=ints(1, 0, -1, 0),
        **WEIGHTS,
    ),
    "an open batch that is spelled out as 1": simple(
        TABLE, f"{MLP} f = Reshape(d, flat) y = MatMul(f, v)", "alone", group=1, flat=ints(1, 8), **WEIGHTS
    ),
    "time first": simple(
        "(float[?,?,6] x) => (float[?,5] y)", LAST_STEP, "independent", (4, ROWS, 6), (1, 0), **RECURRENT
    ),
    "time first, and called the batch": simple(
        "(float[batch,1,6] x) => (float[batch,5] y)", LAST_STEP, "independent", (4, ROWS, 6), (1, 0), 1, **RECURRENT
    ),
    "time first, all fixed, with heads": simple(
        "(float[7,1,6] x) => (float[7,1,6] y)",
        """d = Dropout(x) f = Reshape(d, heads) q = Transpose<perm=[1,0,2]>(f) k = Transpose<perm=[1,2,0]>(f)
        s = MatMul(q, k) p = Softmax(s) h = MatMul(p, q) t = Transpose<perm=[1,0,2]>(h) y = Reshape(t, back)""",
        "independent",
        (7, ROWS, 6),
        (1, 1),
        1,
        heads=ints(7, 2, 3),
        back=ints(7, 1, 6),
    ),
    "frames of one recording": simple(
        "(float[frames,6] x) => (float[frames,5] y)",
        "d = Dropout(x) u = Unsqueeze(d, one) all = GRU<hidden_size=5>(u, w, r) y = Reshape(all, flat)",
        "together",
        flat=ints(-1, 5),
        **RECURRENT,
    ),
    "a state with the batch's name": stateful("b,t,6", "1,b,5"),
    "a state with no names": stateful("?,?,6", "1,?,5"),
    "a state of a fixed batch": stateful("1,t,6", "1,1,5", 1),
    "rows stacked along the batch": simple(
        "(float[u1,u2,6] x) => (float[u1,u2,8] y)",
        "n = Neg(x) c = Concat<axis=0>(x, n) m = MatMul(c, w) d = Dropout(m) a, b = Split<axis=0>(d) y = Sub(a, b)",
        "independent",
        (ROWS, 2, 6),
        opset=13,
    ),
    "a wrong declared shape": simple(
        "(float[n,6] x) => (float[1,steps,4] y)", f"{MLP} z = MatMul(d, v) y = Transpose(z)", "independent", axes=(0, 1)
    ),
    "one symbol for two sizes": simple(
        "(float[n,n,6] x) => (float[n,n,3] y)", f"{MLP} y = MatMul(d, v)", "independent", (ROWS, 2, 6)
    ),
    "a squeezed output": simple(
        "(float[n,6] x) => (float[n] y)", f"{MLP} z = MatMul(d, v) y = Squeeze(z)", "independent", w=(6, 8), v=(8, 1)
    ),
    "functions with defaults": simple(
        "(float[n,6] x) => (float[n,6] y)",
        "d = Dropout(x) y = local.Outer(d)",
        "independent",
        functions="""<domain: "local", opset_import: ["": 18, "local": 1]> Outer <b: float = 0.25> (i) => (o) {
            m = local.Act(i) o = local.Act<a: float = @b>(m) }
        <domain: "local", opset_import: ["": 18]> Act <a: float = 0.5> (i) => (o) {
            o = LeakyRelu<alpha: float = @a>(i) }""",
    ),
}
for name, (source, _) in INDEPENDENT.items():
    alone = name == "dynamic quantisation"
    feeds = {"x": normal(ROWS, 4, 6)}
    CASES[name] = Case(source, "alone" if alone else "independent", feeds, {"x": 0, "y": 0}, 1 if alone else ROWS)
for name, (source, _) in MIXING.items():
    # A trial of a few rows cannot see these.
    if name not in ("a slice that only large batches feel", "a batch size that matters at one value"):
        CASES[name] = Case(source, "together", {"x": normal(ROWS, 6)}, {"x": 0, "y": 0})


def in_groups(session, output, case, size):
    """One output for all the rows, from requests of `size` rows."""
    parts = [
        session.run([output], {name: x.take(rows, case.axes[name]) for name, x in case.feeds.items()})[0]
        for rows in np.arange(ROWS).reshape(-1, size)
    ]
    return np.concatenate(parts, case.axes["y"])


def close(actual, expected, name):
    scale = np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4 * scale + 1e-6, err_msg=name)
    assert actual.shape == expected.shape, name


def assert_one_answer(case, cli, folder):
    onnx.save(case.source, path := folder / "model.onnx")
    np.savez(data := folder / "x.npz", **case.feeds)
    fixed = case.source.graph.input[0].type.tensor_type.shape.dim[case.axes["x"]].dim_value
    # An export of a fixed batch gets several requests, so its rows cannot be keyed by their position.
    options = {"samples": SAMPLES, "seed": SEED, "task": "regression", "row_keys": "content" if fixed else "position"}
    flags = [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]

    plain = in_groups(onnxruntime.InferenceSession(path), "y", case, case.group)
    close(onnxdrop.MonteCarlo(path, rate=0, **options).run(case.feeds)["y"].mean, plain, "rate 0")
    mc = onnxdrop.MonteCarlo(path, **options)
    wanted = mc.run(case.feeds)["y"]
    close(mc.run_plain(case.feeds)["y"], plain, "run_plain")
    assert case.rows in (mc.report.rows, None), mc.report.rows_reason
    assert (mc.report.row_axes, wanted.std.max() > 0) == (case.axes, True)

    outcome = cli("mc-infer", path, data, "-o", folder / "r.npz", *flags)
    assert outcome.status == 0, outcome.err
    with np.load(folder / "r.npz") as results:
        assert results["row"].tolist() == list(range(ROWS))
        for field in ("mean", "std"):
            close(results[f"y.{field}"], getattr(wanted, field), f"mc-infer's {field}")

    for portable, runtime in ((False, onnxdrop), (True, onnxruntime)):
        built = onnxdrop.mc_export(path, portable=portable, **options)
        session = runtime.InferenceSession(built.model.SerializeToString())
        for field in ("mean", "std"):
            close(in_groups(session, f"y.{field}", case, fixed or ROWS), getattr(wanted, field), f"exported {field}")

    mean = np.moveaxis(wanted.mean, case.axes["y"], 0)
    if sum(size > 1 for size in mean.shape) <= 2:
        offset = 0.01 * np.abs(mean).max()
        rmse = onnxdrop.evaluate(path, case.feeds, mean.reshape(ROWS, -1) + offset, **options).metrics["rmse"]
        assert rmse.monte_carlo.value == pytest.approx(offset, rel=0.01)

    shard = {"row": np.arange(ROWS)} | {name: np.moveaxis(x, case.axes[name], 0) for name, x in case.feeds.items()}
    if mc.report.rows == "together":
        with pytest.raises(InputError, match="must run together"):
            onnxdrop.ray.Sampler(mc)(shard)
    else:
        close(onnxdrop.ray.Sampler(mc)({name: x[7:] for name, x in shard.items()})["y.mean"], mean[7:], "Ray")


@pytest.mark.parametrize("name", CASES)
def test_every_way_in_gives_one_answer(name, cli, tmp_path):
    assert_one_answer(CASES[name], cli, tmp_path)


@pytest.mark.parametrize("seed", range(16))
def test_random_graphs_give_one_answer(seed, cli, tmp_path):
    rng = np.random.default_rng(seed)
    steps = rng.choice(STEPS, rng.integers(1, 6))
    nodes = " ".join(step.format(i=f"t{at}", o=f"t{at + 1}") for at, step in enumerate(steps))
    source = model(
        f"g (float[N,4,4] x) => (float[N,16] y) {{ t0 = Dropout(x) {nodes} y = Flatten(t{len(steps)}) }}",
        w=(4, 4), zero=np.int64(0), one=np.int64(1), first=ints(0), flat=ints(-1, 4),
    )  # fmt: skip
    assert_one_answer(Case(source, None, {"x": normal(ROWS, 4, 4)}, {"x": 0, "y": 0}), cli, tmp_path)
