"""MonteCarlo's path for CUDA, on which the prefix's results stay in the runtime, with the CPU in the GPU's place."""

import numpy as np
import onnxruntime
import pytest

from onnxdrop import MonteCarlo
from onnxdrop.engine import monte_carlo
from onnxdrop.runtime.providers import CPU, Device
from tests.mc.graphs import INDEPENDENT, MIXING, normal


class Pretended(Device):
    providers = (CPU,)


@pytest.fixture
def bound_to(monkeypatch):
    """The device that each result was asked to stay on."""
    places, bind = [], onnxruntime.IOBinding.bind_output

    def bind_to_the_cpu(binding, name, place):
        places.append(place)
        bind(binding, name, "cpu")

    monkeypatch.setattr(onnxruntime.IOBinding, "bind_output", bind_to_the_cpu)
    monkeypatch.setattr(monte_carlo, "resolve_device", Pretended)
    return places


def test_results_kept_on_the_device_give_the_same_samples(bound_to):
    cases = [(source, normal(3, 4, 6)) for source, _ in INDEPENDENT.values()]
    cases += [(source, normal(3, 6)) for source, _ in MIXING.values()]
    for source, x in cases:
        expected, actual = (
            MonteCarlo(source, samples=3, device=device).run({"x": x}, keep_samples=True) for device in ("cpu", "cuda")
        )
        for name, estimate in expected.items():
            np.testing.assert_array_equal(actual[name].samples, estimate.samples)
    assert set(bound_to) == {"cuda", "cpu"}, "activations stay on the device, and sizes come to the host"
