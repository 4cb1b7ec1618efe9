"""Whole jobs without onnxdrop. Inputs go up once, are tiled on the device, and only the statistics come down.

Each function returns a call that gives the mean, variance, probabilities, entropy and mutual information.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from numpy.typing import NDArray
from onnx import ModelProto, helper

import onnxdrop
from onnxdrop import schema
from onnxdrop.graph import flow
from onnxdrop.runtime.providers import CPU, CUDA

from .models import RATE, Job
from .speed import SAMPLES

Call = Callable[[], list[NDArray[Any]]]


def in_torch(job: Job, copies: int, place: str) -> Call:
    """In half precision, with channels last and cuDNN's fastest algorithms."""
    torch.backends.cudnn.benchmark = True
    job.module.to(place, torch.float16, memory_format=torch.channels_last)

    def laid_out(x: torch.Tensor) -> torch.Tensor:
        x = x.half() if x.is_floating_point() else x
        return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x

    @torch.inference_mode()
    def run() -> list[NDArray[Any]]:
        values = [laid_out(torch.from_numpy(value).to(place)) for value in job.feeds.values()]
        batch = [torch.cat([value] * copies) for value in ([job.once(*values)] if job.once else values)]
        logits = torch.cat([job.forward(*batch) for _ in range(SAMPLES // copies)]).float().unflatten(0, (SAMPLES, -1))
        each = logits.softmax(2)
        probs = each.mean(0)
        entropy = torch.special.entr(probs).sum(1)
        information = entropy - torch.special.entr(each).sum(2).mean(0)
        return [x.cpu().numpy() for x in (logits.mean(0), logits.var(0), probs, entropy, information)]

    return run


def in_onnxruntime(job: Job, copies: int, place: str, shape: tuple[int, ...]) -> Call:
    """With the provider's defaults, TF32 among them. `shape` is that of one sample of all rows."""
    model, totals, ends = _tiled(job, copies, shape)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    providers = [CUDA, CPU] if place == "cuda" else [CPU]
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers, disabled_optimizers=["EliminateDropout"], enable_fallback=False
    )
    if session.get_providers() != providers:
        raise RuntimeError("onnxruntime fell back to the CPU")
    send = onnxruntime.OrtValue.ortvalue_from_numpy
    zeros = [send(np.zeros(shape, np.float32), place, 0) for _ in totals]

    def run() -> list[NDArray[Any]]:
        inputs, found = {name: send(value, place, 0) for name, value in job.feeds.items()}, zeros
        # A binding owns the outputs that the next one reads.
        bindings = [session.io_binding() for _ in range(SAMPLES // copies)]
        for binding in bindings:
            for name, value in (*inputs.items(), *zip(totals, found, strict=False)):
                binding.bind_ortvalue_input(name, value)
            for name in ends:
                binding.bind_output(name, place, 0)
            binding.synchronize_inputs()
            session.run_with_iobinding(binding)
            found = binding.get_outputs()
        return [value.numpy() for value in list(found)[len(totals) :]]

    return run


def _tiled(job: Job, copies: int, shape: tuple[int, ...]) -> tuple[ModelProto, list[str], list[str]]:
    """A standard model, its inputs of running totals, and its outputs: the new totals, then the statistics so far."""
    model = onnxdrop.enable(job.path).model
    graph, tape = model.graph, flow.Tape(model, [], "peer")
    op, rate, on = tape.op, tape.constant(RATE, np.float32), tape.constant(True, np.bool_)

    def tile(name: str) -> str:
        return op("Concat", *[name] * copies, axis=0)

    tiles = {} if job.once else {name: tile(name) for name in job.feeds}
    for node in (flow.renamed(node, tiles) for node in graph.node):
        if (node.domain, node.op_type) != (schema.DOMAIN, schema.DROPOUT):
            tape.nodes.append(node)
            continue
        x = tile(node.input[0]) if job.once else node.input[0]
        if any(each.name == "shared_axes" and each.ints for each in node.attribute):
            # The standard operator has no channel dropout.
            sizes = op("Concat", tape.size(x, 0), tape.size(x, 1), tape.constant([1, 1]), axis=0)
            mask = op("Dropout", op("Expand", tape.constant(1, np.float32), sizes), rate, on)
            op("Mul", x, mask, output=node.output[0])
        else:
            op("Dropout", x, rate, on, output=node.output[0])

    def times(x: str, factor: float) -> str:
        return op("Mul", x, tape.constant(factor, np.float32))

    def p_log_p(p: str) -> str:
        return op("Mul", p, op("Log", op("Max", p, tape.constant(1e-30, np.float32))))

    logits, totals = graph.output[0].name, [tape.name("total") for _ in range(4)]
    each = op("Softmax", logits, axis=1)
    sums = [
        op("Add", total, tape.reduce("ReduceSum", tape.reshape(x, copies, *shape), 0))
        for total, x in zip(totals, (logits, op("Mul", logits, logits), each, p_log_p(each)), strict=True)
    ]
    mean, square, probs, expected = (times(x, 1 / SAMPLES) for x in sums)
    variance = times(op("Sub", square, op("Mul", mean, mean)), SAMPLES / (SAMPLES - 1))
    entropy = op("Neg", tape.reduce("ReduceSum", p_log_p(probs), 1))
    ends = [*sums, mean, variance, probs, entropy, op("Add", entropy, tape.reduce("ReduceSum", expected, 1))]

    # With every size known, onnxruntime folds the model's arithmetic on shapes.
    info = helper.make_tensor_value_info
    inputs = [info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape) for name, x in job.feeds.items()]
    inputs += [info(name, onnx.TensorProto.FLOAT, shape) for name in totals]
    outputs = [info(name, onnx.TensorProto.FLOAT, None) for name in ends]
    graph = helper.make_graph(flow.needed(tape.nodes, ends), "peer", inputs, outputs, graph.initializer)
    opsets = [opset for opset in model.opset_import if opset.domain in schema.STANDARD_DOMAINS]
    return helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version), totals, ends
