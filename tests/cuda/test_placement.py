"""What onnxruntime's CUDA provider leaves on the CPU, and what crosses the bus."""

from collections import Counter

import numpy as np
import onnxruntime
import pytest

import onnxdrop
from benchmarks.placement import MODELS, PRECISIONS, copies, list_job, list_model, load_placed
from onnxdrop.graph import flow
from onnxdrop.runtime.providers import CUDA
from tests import real_models
from tests.mc.graphs import by_position, classifier, model, normal

recorded = pytest.mark.skipif(
    not hasattr(onnxruntime.InferenceSession, "get_provider_graph_assignment_info"),
    reason="this onnxruntime keeps no record of its placement",
)


def convolutional(nodes, opset):
    text = f"g (float[n,32,8,8] x) => (float[n,32,h,w] y) {{ d = Dropout(x) c = Conv(d, k) {nodes} }}"
    return model(text, opset, k=(32, 32, 3, 3))


def notices_of(source, x, **options):
    sampler = by_position(source, 2, device="cuda", task="regression", rate=0.1, **options)
    sampler.predictor.engine.layout({"x": x})
    return [notice for notice in sampler.predictor.engine.notices if notice.code == "on-cpu"]


@recorded
@pytest.mark.parametrize("opset", [7, 9, 11, 13, 18, 21, 22, 24])
@pytest.mark.parametrize("precision", ["exact", "float16"])
def test_our_own_nodes_copy_nothing(card, opset, precision):
    listing = list_job(classifier(opset=opset), {"x": normal(2, 6)}, precision, tolerance=0.01)
    assert listing.sizes
    assert not listing.data
    assert not listing.once + listing.each_step


@recorded
@pytest.mark.parametrize(
    ("nodes", "opset", "precision"),
    [
        ("y = MaxPool<kernel_shape=[2,2]>(c)", 22, "exact"),
        ("y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(c)", 23, "float16"),
        ("e = Elu(c) s = Selu(e) y = ThresholdedRelu(s)", 24, "exact"),
        ("y = Clip(c)", 11, "float16"),
        ("y = Clip<min=0.0, max=6.0>(c)", 9, "float16"),
        ("y = Sign(c)", 11, "exact"),
    ],
)
def test_an_operator_gets_an_opset_with_a_kernel(card, nodes, opset, precision):
    listing = list_job(convolutional(nodes, opset), {"x": normal(2, 32, 8, 8)}, precision)
    assert listing.sizes
    assert not listing.data
    assert not listing.each_step


@recorded
def test_a_notice_names_what_has_no_kernel(card):
    """Before the dropout, after it and in a branch. The sizes are worked out on the CPU too, and are not named."""
    source = model(
        """g (float[n,t,6] x) => (float[n,t,6] y) {
            a = Atan(x) d = Dropout(a) c = Cosh(d)
            s = Shape(x) z = Shape(c) m = Min(s, z) r = Reshape(c, m)
            total = ReduceSum<keepdims=0>(x) b = Cast<to=9>(total)
            y = If(b)<then_branch=u() => (float[n,t,6] u) { u = Tan(r) },
                      else_branch=v() => (float[n,t,6] v) { v = Neg(r) }>
        }"""
    )
    [notice] = notices_of(source, normal(2, 3, 6))
    assert "the model's Atan, Cosh, Tan on the CPU" in notice
    listing = list_job(source, {"x": normal(2, 3, 6)}, "exact", task="regression")
    assert listing.each_step["down"]
    assert not notices_of(classifier(), normal(2, 6))


@recorded
def test_a_notice_names_what_a_new_operator_holds_back(card):
    source = convolutional("p = MaxPool<kernel_shape=[2,2]>(c) y = Swish(p)", 24)
    [notice] = notices_of(source, normal(2, 32, 8, 8))
    assert "MaxPool" in notice


@recorded
@pytest.mark.real
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", MODELS)
def test_a_real_model_stays_on_the_gpu(card, name, precision):
    listing = list_model(name, precision)
    if name == "common_old.onnx":
        assert listing.data == {"ConvInteger", "DynamicQuantizeLinear", "DynamicQuantizeLSTM", "MatMulInteger"}
    else:
        assert not listing.data
        assert not listing.each_step
        # These two compute with a size of their input.
        assert listing.once == Counter(up=name in ("DistilBERT", "DETR"))


WEIGHTS = {"w": (4, 4), "first": np.arange(2), "heads": np.array([4, 4])}
SPLIT = """s = Shape(x) f = Gather(s, first) g = Concat<axis=0>(f, heads)
    d = Dropout(x) r = Reshape(d, g) a = MatMul(r, w)"""
BRANCHES = """then_branch=u() => (float[n,t,4,4] u) { u = Dropout(a) },
    else_branch=v() => (float[n,t,4,4] v) { v = Neg(a) }"""
# For each plan, the nodes between `a` and `b`.
PLANS = {
    "folded": "b = Relu(a)",
    "batched": "m = ReduceMean<axes=[0,1]>(a) b = Sub(a, m)",
    "row by row": f"c = Constant<value=bool {{1}}>() b = If(c)<{BRANCHES}>",
}


@pytest.mark.parametrize("plan", PLANS)
def test_an_export_copies_nothing_down_in_its_loops(card, plan):
    """A row is so long that even the folded plan takes several turns."""
    text = f"g (float[n,t,16] x) => (float[n,t,16] y) {{ {SPLIT} {PLANS[plan]} y = Reshape(b, s) }}"
    source, counts = model(text, 13, **WEIGHTS), []
    for samples, rows in ((2, 2), (7, 3)):
        exported = onnxdrop.mc_export(source, samples=samples, task="regression", row_keys="position", rate=0.2)
        assert exported.report.plan == plan
        data, feeds = exported.model.SerializeToString(), {"x": normal(rows, 8192, 16)}
        session = onnxdrop.InferenceSession(data, providers=[CUDA])
        card.clear()
        found = session.run(None, feeds)
        counts.append(card.count("copies down"))
        assert not card.unemulated()
        np.testing.assert_allclose(found, onnxdrop.InferenceSession(data).run(None, feeds), 1e-3, 1e-4)
    assert counts[0] == counts[1] > 0


@pytest.mark.real
@pytest.mark.parametrize("fetch", [real_models.distilbert, real_models.unet, real_models.detr])
def test_a_real_export_has_no_copy_down_in_its_loop(card, tmp_path, fetch):
    onnxdrop.mc_export(fetch(), rate=0.1).save(tmp_path / "e.onnx")
    _, placed = load_placed(onnxdrop.InferenceSession, tmp_path / "e.onnx", onnxruntime.SessionOptions(), [CUDA])
    loops = [node for node in placed.node if flow.is_standard(node, "Loop")]
    assert loops
    assert not copies(loops)["down"]
