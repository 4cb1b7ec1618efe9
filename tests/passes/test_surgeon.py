"""strip and enable as steps of a graphsurgeon pipeline."""

from pathlib import Path

import numpy as np
import onnx
import onnx_graphsurgeon as gs
import onnxruntime
import pytest

import onnxdrop
from onnxdrop.errors import ModelError

DIGITS = Path(__file__).parents[2] / "models" / "digits.onnx"
ROWS = {"x": np.ones((2, 64), np.float32)}


@pytest.fixture
def graph():
    return gs.import_onnx(onnx.load(DIGITS))


def session_of(graph, kind=onnxdrop.InferenceSession):
    model = gs.export_onnx(graph)
    onnx.checker.check_model(model)
    return kind(model.SerializeToString())


def test_strip_returns_a_new_graph(graph):
    before = gs.export_onnx(graph)
    stripped = onnxdrop.strip(graph)
    assert isinstance(stripped, gs.Graph)
    assert len(stripped.report.removed) == 2
    assert "Dropout" not in {node.op for node in stripped.nodes}
    assert gs.export_onnx(graph) == before
    assert np.array_equal(session_of(stripped).run(None, ROWS), session_of(graph).run(None, ROWS))


@pytest.mark.parametrize("portable", [False, True])
def test_dropout_stays_live_through_the_usual_steps(graph, portable):
    live = onnxdrop.enable(graph, portable=portable).fold_constants().cleanup().toposort()
    session = session_of(live, onnxruntime.InferenceSession if portable else onnxdrop.InferenceSession)
    assert not np.array_equal(session.run(None, ROWS), session.run(None, ROWS))


@pytest.mark.parametrize("portable", [False, True])
def test_a_graph_gets_the_masks_that_its_file_gets(graph, portable):
    feeds = ROWS | {"onnxdrop.keys": np.array([[7, 0, 0, 0], [7, 1, 0, 0]])}
    from_file = onnxdrop.enable(DIGITS, inputs="keys").model.SerializeToString()
    found = session_of(onnxdrop.enable(graph, inputs="keys", portable=portable)).run(None, feeds)
    np.testing.assert_allclose(found, onnxdrop.InferenceSession(from_file).run(None, feeds), atol=1e-5)


def test_an_enabled_file_passes_through_graphsurgeon_and_back(graph):
    imported = gs.import_onnx(onnxdrop.enable(DIGITS).model)
    stripped = onnxdrop.strip(imported, force=True)
    assert np.array_equal(session_of(stripped).run(None, ROWS), session_of(graph).run(None, ROWS))


def test_a_graph_that_was_built_by_hand_and_never_sorted():
    x, kept, y = (gs.Variable(name, np.float32, [2]) for name in ("x", "kept", "y"))
    nodes = [gs.Node("Neg", inputs=[kept], outputs=[y]), gs.Node("Dropout", inputs=[x], outputs=[kept])]
    stripped = onnxdrop.strip(gs.Graph(nodes, [x], [y], opset=13))
    assert [(node.op, node.inputs[0].name) for node in stripped.nodes] == [("Neg", "x")]


def test_a_graph_that_graphsurgeon_cannot_export(graph):
    graph.nodes[0].attrs["axes"] = []
    with pytest.raises(ModelError, match="graphsurgeon cannot export"):
        onnxdrop.strip(graph)
