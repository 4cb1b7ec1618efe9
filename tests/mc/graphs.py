"""Small models as text, and the plainest way to sample one: the oracle of every plan."""

import numpy as np
import onnx
from onnx import numpy_helper

import onnxdrop


def model(text, opset=18, **weights):
    """`weights` gives an array, or the shape of a random float32 one, for each initializer."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    proto = onnx.parser.parse_model(header + text)
    rng = np.random.default_rng(0)
    for name, value in weights.items():
        array = rng.standard_normal(value).astype(np.float32) if isinstance(value, tuple) else np.asarray(value)
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    return proto


def normal(*shape, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def by_position(source, *arguments, **options):
    """A sampler that numbers the rows of each call from 0, as the oracles and an export do."""
    return onnxdrop.MonteCarlo(source, *arguments, row_keys="position", **options)


def row_by_row(source, feeds, samples, seed=0, axes=None, out_axis=0, ids=None, **options):
    """[samples, ...] for each output, from the whole enabled graph on one row and one key at a time."""
    axes = axes or dict.fromkeys(feeds, 0)
    session = onnxdrop.InferenceSession(onnxdrop.enable(source, inputs=["keys"], **options).model.SerializeToString())
    first = next(iter(axes))
    rows = []
    for row in range(feeds[first].shape[axes[first]]):
        one = {name: np.take(value, [row], axes[name]) if name in axes else value for name, value in feeds.items()}
        keys = [np.array([[seed, row if ids is None else ids[row], sample, 0]]) for sample in range(samples)]
        rows.append([session.run(None, {**one, "onnxdrop.keys": key}) for key in keys])
    return {
        output.name: np.concatenate([np.stack([each[index] for each in row]) for row in rows], out_axis + 1)
        for index, output in enumerate(session.get_outputs())
        if output.type.startswith("tensor(") and rows[0][0][index].dtype.kind == "f"
    }


def whole_batch(source, feeds, samples, seed=0):
    """As `row_by_row`, with all rows at once and a key for each. The dropouts must have their rows on axis 0."""
    session = onnxdrop.InferenceSession(onnxdrop.enable(source, inputs=["keys"]).model.SerializeToString())
    count = len(next(iter(feeds.values())))
    keys = [np.array([[seed, row, sample, 0] for row in range(count)]) for sample in range(samples)]
    runs = [session.run(None, {**feeds, "onnxdrop.keys": key}) for key in keys]
    return {output.name: np.stack([run[index] for run in runs]) for index, output in enumerate(session.get_outputs())}


def classifier(ending="logits = Identity(z)", output="logits", classes=5, batch="N", opset=18):
    return model(
        f"""g (float[{batch},6] x) => (float[{batch},{classes}] {output}) {{
            h = MatMul(x, w)
            d = Dropout(h)
            z = MatMul(d, v)
            {ending}
        }}""",
        opset,
        w=(6, 16),
        v=(16, classes),
    )


def ints(*values):
    return np.array(values, np.int64)


# Each case: the graph's nodes, the plan that it must get, and its weights.
_PLAIN = {
    "reshape to a computed shape": (
        """s = Shape<end=1>(x) t = Concat<axis=0>(s, rest) d = Dropout(x) y = Reshape(d, t)""",
        "folded",
        {"rest": ints(-1)},
    ),
    "heads merged into the batch": (
        """m = Reshape(x, a) d = Dropout(m) p = MatMul(d, w) y = Reshape(p, b)""",
        "folded",
        {"a": ints(-1, 2, 6), "b": ints(-1, 12), "w": (6, 3)},
    ),
    "rows moved off the first axis": (
        """t = Transpose<perm=[1,0,2]>(x) d = Dropout(t) e = Softmax<axis=0>(d) y = ReduceMax<keepdims=0>(e, a)""",
        "folded",
        {"a": ints(0)},
    ),
    "a skip connection and a shared mask": (
        """d = Dropout(x) m = Greater(x, w) c = Where(m, d, x) y = Flatten(c)""",
        "folded",
        {"w": (6,)},
    ),
    "a class token": (
        """d = Dropout(x) s = Shape<end=1>(d) t = Concat<axis=0>(s, a) e = Expand(w, t) c = Concat<axis=1>(e, d)
        y = Flatten(c)""",
        "folded",
        {"a": ints(1, 6), "w": (1, 1, 6)},
    ),
    "einsum": (
        """d = Dropout(x) e = Einsum<equation="bij,bkj->bik">(d, x) y = Flatten(e)""",
        "folded",
        {},
    ),
    "a fused operator": (
        """d = Dropout(x) g = com.microsoft.BiasGelu(d, w) e = Dropout(g) y = Flatten(e)""",
        "folded",
        {"w": (6,)},
    ),
    "the first token": (
        """d = Dropout(x) p = MatMul(d, w) e = Dropout(p) s = Shape(e) r = Reshape(e, s) n = LayerNormalization(r, g)
        a = Add(n, x) y = Gather<axis=1>(a, i)""",
        "folded",
        {"w": (6, 6), "g": (6,), "i": np.int64(0)},
    ),
    "the last token": (
        """d = Dropout(x) p = MatMul(d, w) r = Relu(p) s = Slice(r, a, b, c) y = Flatten(s)""",
        "folded",
        {"w": (6, 6), "a": ints(-1), "b": ints(2**63 - 1), "c": ints(1)},
    ),
    "a token of a softmax over tokens": (
        """d = Dropout(x) p = Softmax<axis=1>(d) r = Tanh(p) y = Gather<axis=1>(r, i)""",
        "folded",
        {"i": np.int64(2)},
    ),
    "two different tokens": (
        """d = Dropout(x) r = Tanh(d) a = Gather<axis=1>(r, i) b = Gather<axis=1>(r, j) y = Add(a, b)""",
        "folded",
        {"i": np.int64(0), "j": np.int64(1)},
    ),
    "a token, scaled by the length": (
        """d = Dropout(x) r = Mul(d, x) s = Shape<start=1, end=2>(r) f = Cast<to=1>(s) a = Gather<axis=1>(r, i)
        y = Mul(a, f)""",
        "folded",
        {"i": np.int64(0)},
    ),
    "a token of a reshape that copies a size": (
        """d = Dropout(x) t = Tanh(d) r = Reshape(t, a) s = Gather<axis=2>(r, i) y = Flatten(s)""",
        "folded",
        {"a": ints(-1, 0, 6, 1), "i": np.int64(3)},
    ),
    "a function, called twice": (
        """a = local.Block(x) b = local.Block(a) y = Flatten(b) }
        <domain: "local", opset_import: ["": 18]> Block (p) => (q) { r = Tanh(p) q = Dropout(r)""",
        "folded",
        {},
    ),
    "tokens and rows merged for a matrix product": (
        """d = Dropout(x) t = Transpose<perm=[1,0,2]>(d) m = Reshape(t, a) p = Gemm(m, w) r = Reshape(p, b)
        u = Transpose<perm=[1,0,2]>(r) y = Flatten(u)""",
        "folded",
        {"a": ints(-1, 6), "b": ints(4, -1, 3), "w": (6, 3)},
    ),
    "a fused dense layer": (
        """d = Dropout(x) f = Flatten(d) y = com.microsoft.FusedGemm<activation="Tanh", transB=1>(f, w, b)""",
        "folded",
        {"w": (3, 24), "b": (3,)},
    ),
    "a fused product": (
        """d = Dropout(x) p = com.microsoft.FusedMatMul<transB=1, alpha=0.5>(d, x) y = Flatten(p)""",
        "folded",
        {},
    ),
    "fused attention": (
        """d = Dropout(x) a = com.microsoft.MultiHeadAttention<num_heads=2>(d, x, d) y = Flatten(a)""",
        "folded",
        {},
    ),
    "quantised operators": (
        """d = Dropout(x) q = QuantizeLinear(d, s, z) r = com.microsoft.QLinearLeakyRelu(q, s, z, s, z)
        c = com.microsoft.QLinearConcat<axis=1>(s, z, r, s, z, q, s, z) f = DequantizeLinear(c, s, z) y = Flatten(f)""",
        "folded",
        {"s": np.float32(0.05), "z": np.uint8(128)},
    ),
    "an operator without a rule": (
        """d = Dropout(x) f = Flatten(d) y = MeanVarianceNormalization<axes=[1]>(f)""",
        "batched",
        {},
    ),
    "dynamic quantisation": (
        """d = Dropout(x) q, s, z = DynamicQuantizeLinear(d) e = DequantizeLinear(q, s, z)
        f = Flatten(e) y = Dropout(f)""",
        "batched",
        {},
    ),
    "rows interleaved at the dropout": (
        """t = Transpose<perm=[1,0,2]>(x) m = Reshape(t, a) d = Dropout(m) r = Reshape(d, b)
        u = Transpose<perm=[1,0,2]>(r) y = Flatten(u)""",
        "folded",
        {"a": ints(-1, 6), "b": ints(4, -1, 6)},
    ),
    "an operator without a rule, before the dropout": (
        """m = MeanVarianceNormalization<axes=[1]>(x) d = Dropout(m) y = Flatten(d)""",
        "batched",
        {},
    ),
    "an operator without a rule, and the time first": (
        """t = Transpose<perm=[1,0,2]>(x) m = com.microsoft.Trilu<upper=0>(t, far) d = Dropout(m)
        u = Transpose<perm=[1,0,2]>(d) y = Flatten(u)""",
        "batched",
        {"far": np.int64(9)},
    ),
    "dropout in a scan over the time": (
        """z = ReduceMax<keepdims=0>(x, a) y = Scan<num_scan_inputs=1, scan_input_axes=[1], body =
        b (float[N,6] h, float[N,6] e) => (float[N,6] o) { s = Add(h, e) t = Tanh(s) o = Dropout(t) }>(z, x)""",
        "batched",
        {"a": ints(1)},
    ),
    "dropouts in a loop that have the rows on different axes": (
        """l = Loop(n, "", x) <body = b (int64 i, bool c, float[N,4,6] h) => (bool k, float[N,4,6] o) {
            k = Identity(c) d = Dropout(h) t = Transpose<perm=[1,0,2]>(d) e = Dropout(t)
            o = Transpose<perm=[1,0,2]>(e) }>
        y = Flatten(l)""",
        "row by row",
        {"n": np.int64(2)},
    ),
    "an open slice": (
        """d = Dropout(x) s = Slice(d, a, b) y = Flatten(s)""",
        "folded",
        {"a": ints(0, 1), "b": ints(10**9, 10**9)},
    ),
    "a gather by several indices": (
        """d = Dropout(x) k = Greater(x, w) c = Cast<to=7>(k) i = Slice(c, a, b, e) g = GatherND<batch_dims=1>(d, i)
        y = Flatten(g)""",
        "folded",
        {"w": (6,), "a": ints(0), "b": ints(1), "e": ints(2)},
    ),
    "a scatter within each row": (
        """d = Dropout(x) m = ArgMax<axis=2>(x) u = ReduceMean(d, a) s = ScatterElements<axis=2>(d, m, u)
        y = Flatten(s)""",
        "folded",
        {"a": ints(2)},
    ),
    "a one-hot mask": (
        """d = Dropout(x) s = Sign(d) c = Cast<to=7>(s) h = OneHot<axis=0>(c, n, v) m = Mul(h, d)
        t = Transpose<perm=[1,0,2,3]>(m) y = Flatten(t)""",
        "folded",
        {"n": np.int64(3), "v": np.float32([0.5, 1])},
    ),
    "a warp": (
        """d = Dropout(x) i = Reshape(d, a) g = Reshape(x, b) s = GridSample(i, g) y = Flatten(s)""",
        "folded",
        {"a": ints(-1, 1, 4, 6), "b": ints(-1, 4, 3, 2)},
    ),
    "rows reversed at the dropout": (
        """r = Slice(x, a, b, c, a) d = Dropout(r) u = Slice(d, a, b, c, a) y = Flatten(u)""",
        "row by row",
        {"a": ints(-1), "b": ints(-(2**62)), "c": ints(0)},
    ),
    "dropout in a loop": (
        """l = Loop(n, "", x) <body = b (int64 i, bool c, float[N,4,6] h) => (bool k, float[N,4,6] o) {
            k = Identity(c) t = Tanh(h) o = Dropout(t) }>
        y = Flatten(l)""",
        "batched",
        {"n": np.int64(2)},
    ),
    "a sequence across the cut": (
        """q = SplitToSequence<axis=1>(x) a = SequenceAt(q, i) d = Dropout(a) r = SequenceInsert(q, d)
        c = ConcatFromSequence<axis=1>(r) y = Flatten(c)""",
        "batched",
        {"i": np.int64(1)},
    ),
}
_MIXING = {
    "the batch's mean": ("d = Dropout(x) m = ReduceMean(d, a) y = Sub(d, m)", "batched", {"a": ints(0)}),
    "the batch's mean, before dropout": ("m = ReduceMean(x, a) c = Sub(x, m) y = Dropout(c)", "folded", {"a": ints(0)}),
    "a softmax over rows": ("d = Dropout(x) s = Softmax<axis=0>(d) y = Neg(s)", "batched", {}),
    "a running sum": ("d = Dropout(x) y = CumSum(d, a)", "batched", {"a": np.int64(0)}),
    "attention between rows": ("d = Dropout(x) t = Transpose(d) p = MatMul(d, t) y = MatMul(p, d)", "batched", {}),
    "a reshape across rows": (
        "d = Dropout(x) r = Reshape(d, a) y = Transpose(r)",
        "batched",
        {"a": ints(6, -1)},
    ),
    "columns and rows merged, and split the other way": (
        "d = Dropout(x) t = Transpose(d) m = Reshape(t, a) h = Tanh(m) y = Reshape(h, b)",
        "batched",
        {"a": ints(-1), "b": ints(-1, 6)},
    ),
    "columns and rows merged, and added to rows and columns": (
        "d = Dropout(x) t = Transpose(d) m = Reshape(t, a) n = Reshape(d, a) h = Add(m, n) y = Reshape(h, b)",
        "batched",
        {"a": ints(-1), "b": ints(-1, 6)},
    ),
    "a fused product between rows": (
        "d = Dropout(x) p = com.microsoft.FusedMatMul<transB=1>(d, d) y = MatMul(p, d)",
        "batched",
        {},
    ),
    "a fused dense layer across rows": (
        """d = Dropout(x) p = com.microsoft.FusedGemm<activation="Tanh", transA=1>(d, d) y = MatMul(d, p)""",
        "batched",
        {},
    ),
    "the first row": ("d = Dropout(x) f = Gather(d, a) y = Add(d, f)", "batched", {"a": ints(0)}),
    "the batch size as a value": (
        "d = Dropout(x) s = Shape<end=1>(d) f = Cast<to=1>(s) y = Div(d, f)",
        "batched",
        {},
    ),
    "a batch size that matters at one value": (
        "d = Dropout(x) e = Add(d, x) s = Shape<end=1>(e) q = Equal(s, a) f = Cast<to=1>(q) y = Add(e, f)",
        "batched",
        {"a": ints(3)},
    ),
    "the row's position": (
        "d = Dropout(x) e = Add(d, x) s = Shape(e) n = Gather(s, o) r = Range(o, n, l) u = Unsqueeze(r, a) "
        "f = Cast<to=1>(u) y = Add(e, f)",
        "batched",
        {"o": np.int64(0), "l": np.int64(1), "a": ints(1)},
    ),
    "a slice that only large batches feel": (
        "d = Dropout(x) y = Slice(d, a, b, a)",
        "batched",
        {"a": ints(0), "b": ints(8)},
    ),
    "rows shifted by padding": ("d = Dropout(x) y = Pad(d, a)", "batched", {"a": ints(1, 0, -1, 0)}),
    "a triangle": ("d = Dropout(x) y = Trilu(d)", "batched", {}),
}

# name -> (model, plan)
INDEPENDENT = {
    name: (model(f"g (float[N,4,6] x) => (float[N,?] y) {{ {text} }}", **weights), plan)
    for name, (text, plan, weights) in _PLAIN.items()
}
MIXING = {
    name: (model(f"g (float[N,6] x) => (float[N,6] y) {{ {text} }}", **weights), plan)
    for name, (text, plan, weights) in _MIXING.items()
}
