"""What a task of the whole model learns of it before any row, and the tensors that it then samples."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Final
from weakref import WeakKeyDictionary

import numpy as np
from onnx import TensorProto, helper

from onnxdrop import model_io, schema
from onnxdrop.engine.inputs import declared_inputs
from onnxdrop.engine.outputs import sorted_outputs
from onnxdrop.engine.settings import Settings
from onnxdrop.graph import flow
from onnxdrop.notices import Notices
from onnxdrop.origins import implied_sizes, size_of_image, spatial_axes
from onnxdrop.runtime.made_up import defaults
from onnxdrop.runtime.unoptimised import unoptimised_session
from onnxdrop.signature import Array, InputSpec, is_float, made_up
from onnxdrop.tasks.common.task import OWN_OPTIONS, Study, Task, Tried

# For a model that takes any size: one that every usual stride divides, and then the most usual.
_SIZES: Final = ((256, 320), (640, 640))

# By the names of the outputs. Dropout does not change a trial, so the engines of one model share it.
_TRIALS: Final[WeakKeyDictionary[model_io.Model, dict[tuple[str, ...], Tried | None]]] = WeakKeyDictionary()


def study(
    original: model_io.Model,
    model: model_io.Model,
    called: flow.Nodes,
    outputs: Sequence[str],
    settings: Settings,
    notices: Notices,
) -> Task | None:
    """The task of the whole model, if there is one. `model` has its dropout on, and `called` its functions' nodes."""
    if settings.listed is None:
        return None
    graph = model.proto.graph
    specs, trials = declared_inputs(graph), _TRIALS.setdefault(original, {})

    def trial(image: InputSpec) -> Tried | None:
        if (key := tuple(outputs)) not in trials:
            trials[key] = _try(model, specs, image, outputs)
        return trials[key]

    found = Study(
        nodes=[*graph.node, *called],
        inputs=specs,
        outputs=outputs,
        options={name: value for name in OWN_OPTIONS if (value := getattr(settings, name)) is not None},
        classes=settings.classes,
        detector=settings.detector,
        is_sorted=bool(sorted_outputs(graph.node, outputs)),
        is_calibrated=settings.calibrated,
        trial=trial,
    )
    return settings.listed.for_graph(found, notices)


def with_sampled(model: model_io.Model, task: Task | None) -> tuple[model_io.Model, dict[str, Task]]:
    """The model with the task's own tensors as its outputs, if it has any, and the task of each."""
    if task is None or task.is_reduced:
        return model, {}
    graph = model.proto.graph
    tape = flow.Tape(model.proto, graph.node, "decode")
    image = task.row_input(declared_inputs(graph), [])
    rows = tape.constant([1]) if len(image.shape or range(4)) == 3 else tape.size(image.name, 0)
    if not (sampled := task.write_sampled(tape, rows)):
        return model, {}
    model = model.copy()
    graph = model.proto.graph
    graph.node.extend(flow.needed(tape.nodes, sampled))
    del graph.output[:]
    graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 3) for name in sampled)
    return model, sampled


def _try(model: model_io.Model, specs: Sequence[InputSpec], image: InputSpec, outputs: Sequence[str]) -> Tried | None:
    """One plain pass on an image of noise. None if the model does not run on one."""
    others = [spec for spec in specs if spec.name not in (image.name, *defaults(model.proto))]
    image = image if image.shape else replace(image, shape=(None,) * 4)
    for size in _SIZES:
        pixels = _noise(image, size)
        given = size_of_image(pixels)
        rows = len(pixels) if pixels.ndim == 4 else 1
        feeds = {spec.name: _beside(spec, given, rows) for spec in others}
        feeds |= {image.name: pixels, schema.KEYS: np.zeros((1, 4), np.int64), schema.ACTIVE: np.array(False)}
        # onnxruntime's errors have no base class of their own. For one pass, its optimiser costs more than it saves.
        with contextlib.suppress(Exception):
            values = unoptimised_session(*model.for_runtime(), custom=True).run(outputs, feeds)
            firsts = (each[:1] if each.shape[:1] == (rows,) else each for each in values)
            return given, dict(zip(outputs, firsts, strict=True))
    return None


def _noise(image: InputSpec, size: tuple[int, int]) -> Array:
    shape = image.shape or ()
    usual = {-4: 1} | dict(zip(spatial_axes(shape[-3:]), size, strict=True))
    sizes = [each if isinstance(each, int) else usual.get(axis, 3) for axis, each in enumerate(shape, -len(shape))]
    values = np.random.default_rng(0).random(sizes, np.float32)
    return np.asarray(values if is_float(image.dtype) else values * 255, image.dtype)


def _beside(spec: InputSpec, size: tuple[int, int], rows: int) -> Array:
    """Another input, such as the image's size or its mask."""
    usual = (rows, *size)
    shape = [each if isinstance(each, int) else usual[min(axis, 2)] for axis, each in enumerate(spec.shape or ())]
    if stated := implied_sizes(size).get(spec.name):
        return np.array(np.broadcast_to(stated, (*shape[:-1], 2)), spec.dtype)
    return made_up(spec, shape, np.random.default_rng(0))
