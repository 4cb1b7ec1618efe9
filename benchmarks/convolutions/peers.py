"""Thirty samples in other runtimes, with no statistics."""

import importlib.util
from typing import Any

import onnxdrop
from benchmarks.convolutions.nets import Net
from benchmarks.monte_carlo.peers import SAMPLES, Call
from benchmarks.timing import race


def loop(net: Net) -> Call:
    """onnxruntime's own convolutions, around the dropouts that `enable` puts in."""
    model = onnxdrop.enable(net.path, sites="conv", rate=net.rate).model
    session = onnxdrop.InferenceSession(model.SerializeToString())
    return lambda: [session.run(None, net.feeds) for _ in range(SAMPLES)]


def in_torch(net: Net, bfloat16: bool) -> Call | None:
    """Channels last, with the norms merged into the convolutions, and at the better of two batch sizes."""
    import torch
    from torch import nn
    from torch.nn.utils import fuse_conv_bn_eval

    if net.module is None:
        return None
    module, dtype = net.module().eval(), torch.bfloat16 if bfloat16 else torch.float32
    for parent in list(module.modules()):
        children = list(parent.named_children())
        for (earlier_name, earlier), (name, child) in zip([("", None), *children], children, strict=False):
            if isinstance(earlier, nn.Conv2d) and isinstance(child, nn.BatchNorm2d):
                setattr(parent, earlier_name, fuse_conv_bn_eval(earlier, child))
                setattr(parent, name, nn.Identity())
            elif isinstance(child, nn.ReLU):
                setattr(parent, name, nn.Sequential(nn.ReLU(inplace=True), nn.Dropout2d(net.rate, inplace=True)))
    module.to(dtype, memory_format=torch.channels_last)
    [x] = (torch.from_numpy(each).to(dtype) for each in net.feeds.values())

    def tiled(copies: int) -> Call:
        batch = torch.cat([x] * copies).contiguous(memory_format=torch.channels_last)
        return torch.inference_mode()(lambda: [module(batch) for _ in range(SAMPLES // copies)])

    calls = {str(copies): tiled(copies) for copies in (1, 5)}
    times = race(calls, 1)
    return calls[min(times, key=times.__getitem__)]


def in_openvino(net: Net) -> Call | None:
    """With no dropout at all, in the precision that it chooses, and with a request for each core."""
    if not importlib.util.find_spec("openvino"):
        return None
    import openvino

    core = openvino.Core()
    model = core.read_model(net.path)
    model.reshape({name: list(values.shape) for name, values in net.feeds.items()})
    queue: Any = openvino.AsyncInferQueue(core.compile_model(model, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"}))

    def run() -> None:
        for _ in range(SAMPLES):
            queue.start_async(net.feeds)
        queue.wait_all()

    return run
