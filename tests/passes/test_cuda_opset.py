import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import onnxdrop
from onnxdrop import model_io
from onnxdrop.graph.protos import standard_opset
from onnxdrop.passes.cuda_opset import with_cuda_opset
from tests.mc.graphs import model, normal

POOL = "y = MaxPool<kernel_shape=[{0},{0}], strides=[2,2], pads=[{1},{1},{1},{1}], ceil_mode=1>(x)"
BRANCHES = """c = Constant<value=bool {{1}}>()
    y = If(c)<then_branch=a() => (float[a,b,h,w] u) {{ {} }}, else_branch=b() => (float[a,b,h,w] v) {{ v = Neg(x) }}>"""
HALF_CLIP = "h = Cast<to=10>(x) c = Clip(h) y = Cast<to=1>(c)"
# The nodes, their opset, and the opset that they get.
CASES = {
    "a version that adds types": ("y = Elu(x)", 22, 21),
    "several of those": ("e = Selu(x) y = Transpose(e)", 25, 21),
    "the best": ("y = Elu(x)", 21, 21),
    "a new operator": ("e = Elu(x) y = RMSNormalization(e, scale)", 25, 23),
    "a new operator in a branch": (BRANCHES.format("u = RMSNormalization(x, scale)"), 25, 23),
    "a new attribute": ('y = Cast<to=1, round_mode="up">(x)', 25, 24),
    "a changed operator": ("y = Attention(x, x, x)", 25, 24),
    "a late type": ("h = Cast<to=16>(x) f = Cast<to=1>(h) y = Elu(f)", 22, 22),
    "a late type in a branch": (BRANCHES.format("h = Cast<to=16>(x) u = Cast<to=1>(h)"), 22, 22),
    "windows that start in the input": (POOL.format(3, 1), 22, 21),
    "a window that starts in the padding": (POOL.format(2, 1), 22, 22),
    "Clip in float32": ("y = Clip(x)", 11, 11),
    "Clip in float16": (HALF_CLIP, 11, 12),
    "Clip with attributes": (HALF_CLIP.replace("Clip", "Clip<min=0.0, max=1.0>"), 10, 15),
    "Sign": ("s = Softmax<axis=1>(x) t = Mul(s, x) u = Sign(t) y = Add(u, s)", 11, 14),
    "an opset that cannot be raised": ("s = Sign(x) y = Scale<scale=2.0>(s)", 9, 9),
}


def outputs(proto, x):
    return onnxdrop.InferenceSession(proto.SerializeToString()).run(None, {"x": x})


def defined_outputs(proto, x):
    return ReferenceEvaluator(proto).run(None, {"x": x})


@pytest.mark.parametrize(("nodes", "opset", "expected"), CASES.values(), ids=CASES)
def test_the_opset_moves_only_as_far_as_the_model_means_the_same(nodes, opset, expected):
    weights = {"scale": (5,)} if "scale)" in nodes else {}
    source = model_io.load(model(f"g (float[2,3,5,5] x) => (float[a,b,h,w] y) {{ {nodes} }}", opset, **weights))
    moved = with_cuda_opset(source).to_proto()
    assert (standard_opset(source.proto), standard_opset(moved)) == (opset, expected)
    if expected != opset:
        onnx.checker.check_model(moved, full_check=True)
        # Numbers that float16 holds, as the CPU rounds to it only around its kernels for it.
        x = np.round(normal(2, 3, 5, 5) * 64) / 64
        # The oldest onnxruntime knows no later opset.
        run = outputs if opset <= 22 else defined_outputs
        np.testing.assert_allclose(run(moved, x), run(source.to_proto(), x), atol=1e-6)


def test_a_late_type_in_a_sequence_keeps_the_opset():
    text = "g (seq(bfloat16[2]) x, int64 at) => (bfloat16[2] y) { e = SequenceAt(x, at) y = Elu(e) }"
    assert standard_opset(with_cuda_opset(model_io.load(model(text, 22))).proto) == 22


def test_a_native_export_says_that_its_opset_moved():
    source = model("g (float[n,4] x) => (float[n,4] y) { d = Dropout(x) y = Elu(d) }", 22)
    native, portable = (onnxdrop.mc_export(source, portable=portable) for portable in (False, True))
    assert (standard_opset(native.model), standard_opset(portable.model)) == (21, 22)
    assert ["opset" in [notice.code for notice in each.report.notices] for each in (native, portable)] == [True, False]
    for found, expected in zip(*(outputs(each.model, normal(3, 4)) for each in (native, portable)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
