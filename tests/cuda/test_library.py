"""The library that nvcc built, on a machine that need not have a GPU."""

import ctypes.util

import numpy as np
import pytest

from benchmarks.gpu_check import dropout, host
from benchmarks.gpu_check.device import Node
from tests.cuda.emulation import CPU, EmulatedProvider, HostMemory

CUDA = "CUDAExecutionProvider"


def test_every_operator_has_a_kernel_for_both_devices(cuda_library):
    operators = host.load(cuda_library).operators
    on_cpu, on_cuda = ({key[1:] for key in operators if key[0] == provider} for provider in (CPU, CUDA))
    # Products of 8 bits and the fused layers are for the CPU alone.
    assert {name for _, name, _ in on_cpu ^ on_cuda} == {
        *("QuantizeRows", "Rescale", "MultiplyLevels"),
        *("Convolve", "ConvolveLevels", "ConvolveChannels", "PoolMaximum", "Resample", "ChannelsLast", "ChannelsFirst"),
    }
    assert {name for _, name, _ in on_cuda} >= {"Dropout", "DropoutGrad", "DropoutMask", "DropoutApply", "Seed"}


def test_it_runs_models_on_the_cpu(cuda_library):
    cases = [case for case in dropout.cases() if 0 <= case.inputs[1] < 1]
    for case in cases[::13]:
        case.check(EmulatedProvider(cuda_library))


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="an NVIDIA driver is installed")
def test_with_no_driver_the_cuda_kernels_report_it(cuda_library):
    device = HostMemory(cuda_library, CUDA)
    device.stream = 0
    with pytest.raises(host.OperatorError, match=r"could not launch a kernel.*cudaErrorInsufficientDriver"):
        next(dropout.cases()).check(device)
    with pytest.raises(host.OperatorError, match="cudaErrorInsufficientDriver"):
        device.bind(Node("Seed"), [], [device.upload(np.array(0, np.int64))])
