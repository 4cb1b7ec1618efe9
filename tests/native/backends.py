"""The libraries that the operator suite runs on, behind one face.

By default these are each of the CPU's instruction sets, and the GPU. With ONNXDROP_TEST_LIBRARY=path and
ONNXDROP_TEST_DEVICE=cpu|emulated|cuda, the suite runs on that library alone.
"""

import ctypes
import os
import shutil
from dataclasses import dataclass
from unittest import mock

import ml_dtypes
import numpy as np
import onnxruntime
from onnx import TensorProto, helper

from onnxdrop import get_library_path, schema
from onnxdrop.runtime.providers import CPU, CUDA

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOATS = [np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.float16), BFLOAT16]


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def make_model(nodes, inputs, outputs, **graph_fields):
    """`inputs` and `outputs` give the NumPy type of each tensor by name. Shapes are left open."""
    declared = (
        [helper.make_tensor_value_info(name, onnx_type(dtype), None) for name, dtype in tensors.items()]
        for tensors in (inputs, outputs)
    )
    domains = (schema.DOMAIN, schema.SPARSE_DOMAIN, schema.MC_DOMAIN)
    opsets = [helper.make_opsetid("", 18), *(helper.make_opsetid(domain, 1) for domain in domains)]
    return helper.make_model(
        helper.make_graph(nodes, "test", *declared, **graph_fields), opset_imports=opsets, ir_version=8
    )


@dataclass(frozen=True)
class Backend:
    name: str
    device: str
    library: str

    @property
    def on_host(self):
        """Whether the adapter can read tensors. Where it cannot, a bad value gives NaN instead of an error."""
        return self.device == "cpu"

    def session(self, model, threads=1):
        options = onnxruntime.SessionOptions()
        options.register_custom_ops_library(self.library)
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        # One allocation a tensor, so that a sanitizer sees where each ends.
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        provider = CUDA if self.device == "cuda" else CPU
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, [provider])
        session.disable_fallback()
        assert session.get_providers()[0] == provider
        return session

    def run(self, nodes, feeds, outputs, threads=1):
        model = make_model(nodes, {name: value.dtype for name, value in feeds.items()}, outputs)
        return run_session(self.session(model, threads), feeds)


def run_session(session, feeds):
    """`session.run` for every output, which also passes bfloat16."""
    arrays = {name: np.asarray(value, order="C") for name, value in feeds.items()}
    values = {name: _to_value(array) for name, array in arrays.items()}
    return [_to_array(value) for value in session.run_with_ort_values(None, values)]


def assert_same_bits(actual, expected):
    """The sign of a zero counts. The sign and payload of a NaN do not."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    bits = f"u{actual.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = (actual != actual) & (expected != expected)
    np.testing.assert_array_equal(np.where(both_nan, 0, actual.view(bits)), np.where(both_nan, 0, expected.view(bits)))


def library_for(instruction_set, folder, **variables):
    """A copy of the CPU library that is fixed to one instruction set, or None when this processor lacks it."""
    path = shutil.copy(get_library_path("cpu"), folder)
    chosen = ctypes.CDLL(path).OnnxdropInstructionSet
    chosen.restype = ctypes.c_char_p
    with mock.patch.dict(os.environ, ONNXDROP_ISA=instruction_set, **variables):
        name = chosen()
    assert name in (None, instruction_set.encode())
    return path if name else None


def _to_value(array):
    if array.dtype == BFLOAT16:
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array.view(np.uint16), TensorProto.BFLOAT16)
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


def _to_array(value):
    if value.data_type() != "tensor(bfloat16)":
        return value.numpy().copy()
    array = np.empty(value.shape(), BFLOAT16)
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
