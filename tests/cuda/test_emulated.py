"""What is particular to the CUDA kernels and launchers, on their emulation. tests/native holds the operator suite."""

import math
import mmap
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from benchmarks.gpu_check import dropout, host
from benchmarks.gpu_check.__main__ import checks, count_failures
from benchmarks.gpu_check.compare import Case, MismatchError
from benchmarks.gpu_check.device import BYTE, Node, Tensor
from onnxdrop import get_library_path
from tests.cuda.emulation import LAUNCH_SHAPES, HostMemory, LaunchShape

KEYED = ("Dropout", "DropoutGrad", "DropoutMask")
KERNEL_SOURCE = (Path(__file__).parents[2] / "custom_ops/cuda/dropout.cu").read_text().splitlines()
BARRIERS = [number for number, line in enumerate(KERNEL_SOURCE, 1) if "__syncthreads()" in line]


def bound(device, op_type, shape=(2, 40), keys_shape=(2, 4)):
    """One run of an operator."""
    if op_type == "Seed":
        return device.bind(Node("Seed"), [], [device.upload(np.array(0, np.int64))])
    x, mask = np.ones(shape, np.float32), np.ones((2, math.prod(shape) // 16), np.uint8)
    source = mask if op_type == "DropoutApply" else np.zeros(keys_shape, np.int64)
    inputs = [device.upload(array) for array in (x, np.array(0.5, np.float32), source, np.array(True))]
    return device.bind(Node(op_type), inputs, [device.upload(mask if op_type == "DropoutMask" else x)])


every_operator = pytest.mark.parametrize("op_type", [*KEYED, "DropoutApply", "Seed"])


@pytest.mark.parametrize("name", LAUNCH_SHAPES)
def test_the_kernels_match_the_reference(shim, device, name):
    with shim.launching(LAUNCH_SHAPES[name]):
        assert count_failures(device, checks()) == 0


@pytest.mark.parametrize("line", BARRIERS)
def test_a_missing_barrier_would_be_noticed(shim, device, line):
    def check_all():
        for case in dropout.cases():
            with shim.launching(LAUNCH_SHAPES["one-block-reversed"]):
                case.check(device)

    shim.ignore_barrier(line)
    try:
        with pytest.raises(MismatchError):
            check_all()
    finally:
        shim.ignore_barrier(0)


@st.composite
def layouts(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 5, 8, 31, 32, 33, 70]), min_size=1, max_size=6))
    while math.prod(shape) > 5000:
        shape.pop(0)
    axis, parts = draw(st.integers(0, len(shape) - 1)), draw(st.sampled_from([1, 2, 3, 7]))
    shared = [index for index in range(len(shape)) if (index != axis or parts == 1) and draw(st.integers(0, 3)) == 3]
    shape[axis] *= parts
    return shape, parts, {"batch_axis": axis, "shared_axes": shared, "variant": draw(st.integers(0, 2))}


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    layouts(),
    st.sampled_from(dropout.FLOAT_TYPES),
    st.builds(LaunchShape, st.sampled_from([32, 64, 160, 256]), st.integers(1, 9), st.booleans(), st.booleans()),
    st.sampled_from([(0, 0), (0, 0), (1, 0), (0, 1)]),
)
def test_the_kernels_match_the_cpu_bit_for_bit(shim, device, layout, dtype, launch_shape, offsets):
    shape, parts, attributes = layout
    rng = np.random.default_rng(shape)
    x, keys = rng.standard_normal(shape).astype(dtype), dropout.random_keys(rng, parts)
    mask = rng.integers(0, 256, (parts, -(-x.size // parts // 8)), np.uint8)
    cpu = HostMemory(get_library_path("cpu"))
    for op_type in (*KEYED, "DropoutApply"):
        node = Node(op_type, attributes)
        inputs = [x, np.array(0.4, np.float32), mask if op_type == "DropoutApply" else keys, dropout.ON]
        output = cpu.upload(mask if op_type == "DropoutMask" else x)
        cpu.bind(node, [cpu.upload(array) for array in inputs], [output])()
        with shim.launching(launch_shape):
            Case(node, inputs, [cpu.read(output)], offsets).check(device)


class UntouchedMemory(HostMemory):
    """Pages cost nothing until they are written."""

    def allocate(self, size):
        no_reserve = 0x4000
        array = np.frombuffer(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | no_reserve), BYTE)
        return Tensor(array.ctypes.data, BYTE, (size,), array)


@pytest.mark.parametrize("parts", [2097, 2098, 4200], ids=["just under 2^31", "just over 2^31", "over 2^32"])
def test_billions_of_elements(shim, parts):
    shim.sample_blocks(130)
    try:
        dropout.check_long_tensor(UntouchedMemory(shim.path), parts)
    finally:
        shim.sample_blocks(0)


@every_operator
def test_a_run_is_one_launch_on_the_runtimes_stream(shim, device, op_type):
    run = bound(device, op_type)
    before = shim.operations()
    shim.capture(run)  # which refuses to allocate or to wait
    assert (shim.operations() - before, shim.last_stream()) == (1, device.stream)


@every_operator
def test_a_failed_launch_is_reported_and_the_next_run_works(shim, device, op_type):
    run = bound(device, op_type)
    shim.fail_call(0)
    with pytest.raises(host.OperatorError, match=r"could not launch a kernel.*cudaErrorLaunchFailure"):
        run()
    run()


@pytest.mark.parametrize(("call", "action"), [(0, "allocate"), (1, "clear"), (2, "clear")])
def test_a_failure_while_loading_seed_is_reported(shim, device, call, action):
    shim.fail_call(call)
    with pytest.raises(host.OperatorError, match=f"could not {action} the counter"):
        bound(device, "Seed")


def test_seed_refuses_to_run_on_another_device(shim, device):
    run = bound(device, "Seed")
    shim.set_device(1)
    try:
        with pytest.raises(host.OperatorError, match="loaded on CUDA device 0 but runs on device 1"):
            run()
    finally:
        shim.set_device(0)


def test_an_empty_tensor_launches_nothing(shim, device):
    before = shim.operations()
    bound(device, "Dropout", shape=(2, 0))()
    assert shim.operations() == before


def test_the_adapters_release_what_the_runtime_gives_them(shim, device):
    runtime = host.load(shim.path)
    before = runtime.lent_objects
    assert count_failures(device, list(checks())[::17]) == 0
    with pytest.raises(host.OperatorError, match="keys must have the shape"):
        bound(device, "Dropout", keys_shape=(2, 3))()
    assert runtime.lent_objects == before
