"""What is particular to the reducer's CUDA kernels and launchers, on their emulation."""

from pathlib import Path

import pytest

from benchmarks.gpu_check import host, reducer
from benchmarks.gpu_check.compare import MismatchError
from onnxdrop.schema import Reading
from tests.cuda.emulation import LAUNCH_SHAPES

KERNEL_SOURCE = (Path(__file__).parents[2] / "custom_ops/cuda/reducer.cu").read_text().splitlines()
BARRIERS = [number for number, line in enumerate(KERNEL_SOURCE, 1) if "__syncthreads()" in line]


def bound(device, case):
    inputs, outputs = ([device.upload(array) for array in arrays] for arrays in (case.inputs, case.expected))
    return device.bind(case.node, inputs, outputs)


def first_case_of_logits():
    return next(case for case in reducer.cases() if case.node.attributes["reading"] == Reading.LOGITS)


def test_a_run_is_at_most_two_launches_on_the_runtimes_stream(shim, device):
    for case in reducer.cases():
        run, before = bound(device, case), shim.operations()
        shim.capture(run)  # which refuses to allocate or to wait
        assert shim.operations() - before in (1, 2)
        assert shim.last_stream() == device.stream


@pytest.mark.parametrize("call", [0, 1])
def test_each_failed_launch_is_reported(shim, device, call):
    run = bound(device, first_case_of_logits())
    shim.fail_call(call)
    with pytest.raises(host.OperatorError, match="could not launch a kernel"):
        run()


@pytest.mark.parametrize("line", BARRIERS)
def test_a_missing_barrier_would_be_noticed(shim, device, line):
    shim.ignore_barrier(line)
    try:
        with shim.launching(LAUNCH_SHAPES["one-block-reversed"]), pytest.raises(MismatchError):
            first_case_of_logits().check(device)
    finally:
        shim.ignore_barrier(0)
