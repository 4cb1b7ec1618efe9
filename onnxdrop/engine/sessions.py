"""Sessions for parts of a model, and for small graphs of onnxdrop's own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

from onnx import ModelProto, ValueInfoProto, helper

from onnxdrop import model_io, schema
from onnxdrop.graph import flow
from onnxdrop.graph.facts import declared_shape
from onnxdrop.graph.notes import declare_dropouts
from onnxdrop.runtime.providers import Device
from onnxdrop.runtime.runner import Runner

MC_OPSET: Final = helper.make_opsetid(schema.MC_DOMAIN, schema.DOMAIN_VERSION)
_EMPTY: Final = ModelProto(ir_version=8, opset_import=[helper.make_opsetid("", 18), MC_OPSET])
_CPU: Final = Device("cpu")


class Sessions:
    """Inputs of most shapes have the same graphs, and so share their sessions."""

    def __init__(self, model: model_io.Model, device: Device, threads: int | None) -> None:
        self.model, self.device, self.threads = model, device, threads
        self._runners: dict[tuple[bytes, bool], Runner] = {}

    def __len__(self) -> int:
        return len(self._runners)

    def get(
        self, nodes: flow.Nodes, inputs: Sequence[ValueInfoProto], outputs: Sequence[str], alone: bool = False
    ) -> Runner:
        """A session that is `alone` has no threads of its own."""
        ends = [helper.make_empty_tensor_value_info(name) for name in outputs]
        key = helper.make_graph(nodes, "key", inputs, ends).SerializeToString(), alone
        if key not in self._runners:
            proto = flow.assemble(self.model.proto, nodes, inputs, ends)
            proto.opset_import.extend([] if MC_OPSET in proto.opset_import else [MC_OPSET])
            declare_dropouts(proto)
            self._runners[key] = Runner(self.model.with_proto(proto), self.device, 1 if alone else self.threads)
        return self._runners[key]

    def opened(self, axes: Mapping[str, int | None]) -> dict[str, ValueInfoProto]:
        """Inputs that take any number of rows. They have no symbols, as some files give one name to several sizes."""
        opened = {}
        for value in self.model.proto.graph.input:
            if value.name in axes:
                shape, rows = declared_shape(value), axes[value.name]
                sizes = shape and [n if isinstance(n, int) and axis != rows else None for axis, n in enumerate(shape)]
                opened[value.name] = helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, sizes)
        return opened


def compiled(
    write: Callable[[flow.Tape], Mapping[str, str]],
    dtypes: Mapping[str, int],
    device: Device = _CPU,
    threads: int | None = 1,
) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """A function that runs the nodes of `write`, which reads the tensors of `dtypes` and names its results."""
    tape = flow.Tape(_EMPTY, [], "small")
    ends = write(tape)
    inputs = [helper.make_tensor_value_info(name, dtype, None) for name, dtype in dtypes.items()]
    outputs = [helper.make_empty_tensor_value_info(name) for name in ends.values()]
    runner = Runner(model_io.load(flow.assemble(_EMPTY, tape.nodes, inputs, outputs)), device, threads)
    return lambda feeds: dict(zip(ends, runner.run(feeds).values(), strict=True))
