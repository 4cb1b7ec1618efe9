"""What is particular to the CUDA launchers of WindowSparse, on their emulation."""

import itertools

import pytest

from benchmarks.gpu_check import host, window


def bound(device, index, in_place=True):
    """One run of the forward pass, the gradient or the update."""
    case = next(itertools.islice(window.cases(), index, None))
    inputs = [device.upload(array) for array in case.inputs]
    outputs = inputs[:2] if index == 2 and in_place else [device.upload(array) for array in case.expected]
    return device.bind(case.node, inputs, outputs)


@pytest.mark.parametrize(
    ("index", "in_place", "operations"), [(0, False, 1), (1, False, 1), (2, True, 1), (2, False, 3)]
)
def test_a_batch_is_one_launch_and_only_an_unbound_update_copies(shim, device, index, in_place, operations):
    run = bound(device, index, in_place)
    before = shim.operations()
    shim.capture(run)  # which refuses to allocate or to wait
    assert (shim.operations() - before, shim.last_stream()) == (operations, device.stream)


@pytest.mark.parametrize(("call", "action"), [(0, "copy the weights"), (1, "copy the weights"), (2, "launch a kernel")])
def test_each_failure_of_an_update_is_reported(shim, device, call, action):
    run = bound(device, 2, in_place=False)
    shim.fail_call(call)
    with pytest.raises(host.OperatorError, match=f"could not {action}"):
        run()
