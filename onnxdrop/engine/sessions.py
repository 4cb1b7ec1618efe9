"""Sessions for parts of a model, and for small graphs of onnxdrop's own."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, Final

from onnx import ModelProto, ValueInfoProto, helper

from onnxdrop import model_io, schema
from onnxdrop.engine.settings import Settings
from onnxdrop.engine.slots import Slots
from onnxdrop.graph import flow
from onnxdrop.graph.facts import declared_shape
from onnxdrop.graph.value_info import declare_dropouts
from onnxdrop.notices import Notice
from onnxdrop.passes.cuda_opset import with_cuda_opset
from onnxdrop.passes.precision import with_fused_layers, with_precision
from onnxdrop.passes.precision.raw import convolution_weights, weights_on_raw_input
from onnxdrop.runtime.providers import FLOAT16, INT8, Device
from onnxdrop.runtime.runner import Runner

MC_OPSET: Final = helper.make_opsetid(schema.MC_DOMAIN, schema.DOMAIN_VERSION)
_EMPTY: Final = ModelProto(ir_version=8, opset_import=[helper.make_opsetid("", 18), MC_OPSET])


class Sessions:
    """Inputs of most shapes have the same graphs, and so share their sessions. `reduced` counts the products that
    run in the device's reduced precision.
    """

    def __init__(
        self, model: model_io.Model, device: Device, threads: int | None, spared: Collection[str] = ()
    ) -> None:
        self.model, self.device, self.threads, self._spared = model, device, threads, spared
        self._runners: dict[object, Runner] = {}
        self.reduced, self.slots = 0, Slots(device)

    def __len__(self) -> int:
        return len(self._runners)

    @property
    def on_cpu(self) -> set[str]:
        """The operators that a GPU's sessions have left on the CPU."""
        return {op_type for runner in self._runners.values() for op_type in runner.on_cpu}

    def get(
        self,
        nodes: flow.Nodes,
        inputs: Sequence[ValueInfoProto],
        outputs: Sequence[str],
        alone: bool = False,
        replay: bool = False,
    ) -> Runner:
        key = helper.make_graph(nodes, "key", inputs, []).SerializeToString(), tuple(outputs), alone, replay
        if key not in self._runners:
            self._runners[key] = self.load(nodes, inputs, outputs, alone, replay)
        return self._runners[key]

    def load(
        self,
        nodes: flow.Nodes,
        inputs: Sequence[ValueInfoProto],
        outputs: Sequence[str],
        alone: bool = False,
        replay: bool = False,
    ) -> Runner:
        """A session that is `alone` has no threads of its own, and one with `replay` may capture CUDA graphs."""
        proto = flow.assemble(self.model.proto, nodes, inputs, list(map(helper.make_empty_tensor_value_info, outputs)))
        proto.opset_import.extend([] if MC_OPSET in proto.opset_import else [MC_OPSET])
        declare_dropouts(proto)
        model, reduced = in_precision(self.model.with_proto(proto), self.device.precision, self._spared)
        self.reduced += reduced
        if self.device.name == "cuda":
            model = with_cuda_opset(model)
        elif not reduced:
            model = with_fused_layers(model)
        return Runner(model, replace(self.device, replay=replay), 1 if alone else self.threads)

    def opened(self, axes: Mapping[str, int | None]) -> dict[str, ValueInfoProto]:
        """Inputs that take any number of rows. They have no symbols, as some files give one name to several sizes."""
        opened = {}
        for value in self.model.proto.graph.input:
            if value.name in axes:
                shape, rows = declared_shape(value), axes[value.name]
                sizes = shape and [n if isinstance(n, int) and axis != rows else None for axis, n in enumerate(shape)]
                opened[value.name] = helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, sizes)
        return opened


def in_precision(
    model: model_io.Model, precision: str, spared: Collection[str], portable: bool = False
) -> tuple[model_io.Model, int]:
    """The model, and the number of its products that were rewritten. TF32 is a switch of the device."""
    return with_precision(model, precision, portable, spared) if precision in (INT8, FLOAT16) else (model, 0)


def spared_weights(model: model_io.Model, settings: Settings) -> frozenset[str]:
    """Found in the whole model, since a part of it cannot tell its inputs from the model's."""
    if settings.precision != INT8:
        return frozenset()
    return (convolution_weights if settings.rounds_input else weights_on_raw_input)(model.proto)


def nothing_reduced(precision: str) -> Notice:
    return Notice("no-effect", f"the model has no large product to run in {precision}.")


def compiled(
    write: Callable[[flow.Tape], Mapping[str, str]], dtypes: Mapping[str, int]
) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """A function that runs the nodes of `write`, which reads the tensors of `dtypes` and names its results."""
    tape = flow.Tape(_EMPTY, [], "small")
    ends = write(tape)
    inputs = [helper.make_tensor_value_info(name, dtype, None) for name, dtype in dtypes.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in ends.values()]
    runner = Runner(model_io.load(flow.assemble(_EMPTY, tape.nodes, inputs, outputs)), Device("cpu"), 1)
    return lambda feeds: dict(zip(ends, runner.run(feeds).values(), strict=True))
