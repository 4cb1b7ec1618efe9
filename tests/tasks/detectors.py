"""A small detector with every kind of ending. It sees three objects, and two of them swap places in its list."""

import numpy as np
import onnx
import onnxruntime

import onnxdrop
from tests.passes.graphs import parse

HEIGHT, WIDTH = 64, 96
OBJECTS = np.float32([[4, 6, 30, 40], [50, 10, 90, 30], [36, 40, 60, 60]])
CLASSES = [2, 0, 1]
# A weaker second box on the first object, and two of background.
CANDIDATES = np.float32([*OBJECTS, [5, 7, 31, 42], [0, 0, 10, 10], [70, 40, 95, 63]])
LOGITS = np.full((6, 3), -6, np.float32)
LOGITS[range(4), [*CLASSES, 2]] = [2.1, 2, 0.1, 0.5]

_TRUNK = """
    pooled = GlobalAveragePool(image) flat = Flatten(pooled) h = MatMul(flat, w) d = Dropout(h, r)
    moved = MatMul(d, wb) moves = Reshape(moved, to_boxes) corners = Add(moves, candidates)
    changed = MatMul(d, ws) changes = Reshape(changed, to_scores)
    bright = ReduceMean(flat, second) dark = Equal(bright, zero)
    blind = Unsqueeze(dark, second) seen = Add(changes, base) raw = Where(blind, never, seen) chances = Sigmoid(raw)
    centres = MatMul(corners, centring)
"""
_NMS = """
    by_class = Transpose<perm = [0, 2, 1]>(chances)
    picked = NonMaxSuppression<center_point_box = {centred}>({given}, by_class, most, overlap, least)
    place = Gather<axis = 1>(picked, image_and_box) b = GatherND({given}, place) s = GatherND(by_class, picked)
    l = Gather<axis = 1>(picked, one) lf = Cast<to = 1>(l) s2 = Unsqueeze(s, second) l2 = Unsqueeze(lf, second)
"""
NMS = _NMS.format(centred=0, given="corners")
_PADDED = "more = Concat<axis = 0>({0}, {1}) top = Slice(more, first, ten) {2} = Unsqueeze(top, first)"
ENDINGS = {
    "three lists": (
        "float[k, 4] boxes, int64[k] labels, float[k] scores",
        NMS + "boxes = Identity(b) labels = Identity(l) scores = Identity(s)",
    ),
    "one list": ("float[k, 6] found", NMS + "found = Concat<axis = 1>(b, s2, l2)"),
    "class first": ("float[k, 6] found", NMS + "found = Concat<axis = 1>(l2, s2, b)"),
    "numbered": ("float[k, 7] found", NMS + "at = Sub(l2, l2) found = Concat<axis = 1>(at, b, l2, s2)"),
    "padded": (
        "float[1, 10, 6] found",
        NMS + "all = Concat<axis = 1>(b, s2, l2) " + _PADDED.format("all", "zeros", "found"),
    ),
    "centres": (
        "float[k, 6] found",
        _NMS.format(centred=1, given="centres") + "found = Concat<axis = 1>(b, s2, l2)",
    ),
    "indices": (
        "float[n, 6, 4] boxes, float[n, 3, 6] scores, int64[k, 3] chosen",
        NMS + "boxes = Identity(corners) scores = Identity(by_class) chosen = Identity(picked)",
    ),
    "yolo": (
        "float[n, 7, 126] head",
        "both = Concat<axis = 2>(centres, chances) all = Pad(both, to_grid) head = Transpose<perm = [0, 2, 1]>(all)",
    ),
    "sorted": (
        "float[n, 6, 4] boxes, float[n, 6, 3] scores",
        """last = Add(second, second) best = ReduceMax(chances, last) six = Constant<value_ints = [6]>()
        top, order = TopK<axis = 1>(best, six)
        boxes = GatherND<batch_dims = 1>(corners, order) scores = GatherND<batch_dims = 1>(chances, order)""",
    ),
    "detr": (
        "float[n, 6, 4] logits, float[n, 6, 4] pred_boxes",
        "pred_boxes = Div(centres, sides) own = Add(raw, penalty) logits = Pad(own, to_nothing)",
    ),
}


def detector(folder, ending, batch="n"):
    outputs, body = ENDINGS[ending]
    model = parse(
        f"(float[{batch}, 3, {HEIGHT}, {WIDTH}] image) => ({outputs}) <float r = {{0.2}}> {{ {_TRUNK} {body} }}",
        check=False,
    )
    generator = np.random.default_rng(0)
    floats = {
        "w": generator.normal(size=(3, 32)),
        "wb": generator.normal(0, 0.15, (32, 24)),
        "ws": generator.normal(0, 0.05, (32, 18)),
        "centring": [[0.5, 0, -1, 0], [0, 0.5, 0, -1], [0.5, 0, 1, 0], [0, 0.5, 0, 1]],
        "zero": 0,
        "never": -9,
        "overlap": [0.5],
        "least": [0.5],
        "zeros": np.zeros((10, 6)),
        "sides": [WIDTH, HEIGHT] * 2,
        "penalty": np.float32([[0], [0], [0], [-9], [0], [0]]),
    }
    hidden = np.full(3, 0.5) @ floats["w"]
    floats["candidates"] = CANDIDATES - (hidden @ floats["wb"]).reshape(6, 4)
    floats["base"] = LOGITS - (hidden @ floats["ws"]).reshape(6, 3)
    integers = {"to_boxes": [-1, 6, 4], "to_scores": [-1, 6, 3], "most": [10], "image_and_box": [0, 2], "one": 1}
    integers |= {"first": [0], "second": [1], "ten": [10], "to_grid": [0, 0, 0, 0, 120, 0], "to_nothing": [0] * 5 + [1]}
    used = {name for node in model.graph.node for name in node.input}
    for values, dtype in ((floats, np.float32), (integers, np.int64)):
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(np.asarray(each, dtype), name) for name, each in values.items() if name in used
        )
    path = folder / f"{ending}.onnx"
    onnx.save(model, path)
    return path


def images(*greys):
    """At 0.5, a plain pass gives exactly CANDIDATES and LOGITS. At 0 it finds nothing."""
    return np.float32(greys).reshape(-1, 1, 1, 1) * np.ones((3, HEIGHT, WIDTH), np.float32)


def constant(outputs, size=(HEIGHT, WIDTH), **metadata):
    """A detector that returns these arrays for any image. Dropout reaches them, and moves none by a bit."""
    make = onnx.helper.make_node
    nodes = [make("Dropout", ["image"], ["dropped"]), make("ReduceMean", ["dropped"], ["m"], keepdims=0)]
    nodes.append(make("Mul", ["m", "zero"], ["z"]))
    weights, ends = [onnx.numpy_helper.from_array(np.float32(0), "zero")], []
    for name, values in outputs.items():
        weights.append(tensor := onnx.numpy_helper.from_array(values, f"{name}.values"))
        nodes += [
            make("Cast", ["z"], [f"{name}.z"], to=tensor.data_type),
            make("Add", [tensor.name, f"{name}.z"], [name]),
        ]
        ends.append(onnx.helper.make_tensor_value_info(name, tensor.data_type, values.shape))
    image = onnx.helper.make_tensor_value_info("image", 1, [1, 3, *size])
    graph = onnx.helper.make_graph(nodes, "detector", [image], ends, weights)
    model = onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 15)])
    onnx.helper.set_model_props(model, metadata)
    return model


def assert_lists(outputs, rows):
    """An export's outputs, by name, hold these rows' objects one after another."""
    records = [each for row in rows for each in row["objects"]]
    assert outputs.pop("objects.count").tolist() == [len(row["objects"]) for row in rows]
    assert all({f"objects.{name}" for name in each} <= outputs.keys() for each in records)
    for name, values in outputs.items():
        _, is_listed, field = name.rpartition(".")
        wanted = [each[field] for each in (records if is_listed else rows)]
        if field == "label":
            assert values.tolist() == wanted
        else:
            np.testing.assert_allclose(values, np.reshape(wanted, values.shape), 2e-4, 1e-4, err_msg=name)


def served(model, feeds, **options):
    """The outputs of an export, by name."""
    data = onnxdrop.mc_export(model, **options).model
    onnx.checker.check_model(data)
    session = (onnxruntime if options.get("portable") else onnxdrop).InferenceSession(data.SerializeToString())
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, feeds), strict=True))
