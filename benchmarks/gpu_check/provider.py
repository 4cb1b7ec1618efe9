"""A GPU through onnxruntime's CUDA provider, as users reach it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray
from onnx import AttributeProto, helper

from .device import BYTE, ELEMENT_TYPES, Device, Node, Run, Tensor


class ProviderDevice(Device):
    provider = "CUDAExecutionProvider"
    place = "cuda"

    def __init__(self, library: Path) -> None:
        self._library = library
        self.description = f"CUDA device 0, through onnxruntime {onnxruntime.__version__}"

    def allocate(self, size: int) -> Tensor:
        try:
            value = onnxruntime.OrtValue.ortvalue_from_shape_and_type([size], np.uint8, self.place, 0)
        except RuntimeError as error:
            raise MemoryError(str(error)) from error
        return Tensor(value.data_ptr(), BYTE, (size,), value)

    def send(self, data: NDArray[np.uint8]) -> Tensor:
        value = onnxruntime.OrtValue.ortvalue_from_numpy(data, self.place, 0)
        return Tensor(value.data_ptr(), BYTE, data.shape, value)

    def fetch(self, allocation: Tensor) -> NDArray[np.uint8]:
        value: Any = allocation.owner
        return np.array(value.numpy())

    def copier(self, source: Tensor, target: Tensor) -> Run:
        size = [source.nbytes]
        return self.bind(Node("Identity", domain=""), [source.view(BYTE, size)], [target.view(BYTE, size)])

    def bind(self, node: Node, inputs: Sequence[Tensor], outputs: Sequence[Tensor], *, graph: bool = False) -> Run:
        sources = {f"input{index}": tensor for index, tensor in enumerate(inputs)}
        targets = {f"output{index}": tensor for index, tensor in enumerate(outputs)}
        session = self._session(_model(node, sources, targets), graph)
        binding = session.io_binding()
        for attach, tensors in ((binding.bind_input, sources), (binding.bind_output, targets)):
            for name, tensor in tensors.items():
                attach(name, self.place, 0, ELEMENT_TYPES[tensor.dtype], list(tensor.shape), tensor.pointer)

        def run(keep_alive: object = (inputs, outputs)) -> None:
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()

        return run

    def _session(self, model: bytes, graph: bool) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.register_custom_ops_library(str(self._library))
        settings = {}
        if self.place == "cuda":
            # The library holds CPU kernels too, which would pass every check.
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
            settings = {"enable_cuda_graph": str(int(graph))}
        session = onnxruntime.InferenceSession(model, options, [(self.provider, settings)], enable_fallback=False)
        session.disable_fallback()
        if session.get_providers()[0] != self.provider:
            raise RuntimeError(f"onnxruntime fell back to {session.get_providers()[0]}.")
        return session


def _model(node: Node, inputs: dict[str, Tensor], outputs: dict[str, Tensor]) -> bytes:
    proto = helper.make_node(node.op_type, list(inputs), list(outputs), domain=node.domain)
    for name, value in node.attributes.items():
        kind = AttributeProto.INT if isinstance(value, int) else AttributeProto.INTS
        proto.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    sources, targets = (
        [helper.make_tensor_value_info(name, ELEMENT_TYPES[t.dtype], t.shape) for name, t in tensors.items()]
        for tensors in (inputs, outputs)
    )
    opsets = [helper.make_opsetid(domain, version) for domain, version in {node.domain: 1, "": 18}.items()]
    model = helper.make_model(helper.make_graph([proto], "check", sources, targets), opset_imports=opsets, ir_version=8)
    return bytes(model.SerializeToString())
