"""The native kernels as functions of ordinary tensors. They run on PyTorch's threads, or on its current stream."""

import ctypes
import functools
import sys
from collections.abc import Sequence

import torch
from onnx import TensorProto
from torch import Tensor

from onnxdrop import schema
from onnxdrop.errors import InputError, SetupError
from onnxdrop.runtime import eager

FLOATS = {
    torch.float32: TensorProto.FLOAT,
    torch.float64: TensorProto.DOUBLE,
    torch.float16: TensorProto.FLOAT16,
    torch.bfloat16: TensorProto.BFLOAT16,
}
WINDOW_FLOATS = (torch.float32, torch.float64, torch.float16)

_checked_gpus: set[torch.device] = set()


def dropout(
    x: Tensor, keys: Tensor, p: float, active: bool, variant: str, shared_axes: Sequence[int] | None, gradient: bool
) -> Tensor:
    """The result is laid out as `torch.empty_like(x)`.

    With `shared_axes` None the mask is that of the flattened tensor, which is quicker where the last axis is short.
    """
    if x.dtype not in FLOATS:
        raise InputError(f"Dropout takes float32, float64, float16 or bfloat16, but got {x.dtype}.")
    if keys.dtype != torch.int64 or keys.dim() != 2 or keys.shape[1] != 4:
        raise InputError(f"keys must have the shape [R, 4] and be int64, but is {keys.dtype} {list(keys.shape)}.")
    shape = (x.numel(),) if shared_axes is None else x.shape
    axes = tuple(shared_axes or ())
    spec = eager.dropout_spec(FLOATS[x.dtype], shape, keys.shape[0], p, active, variant, axes, gradient)
    if not (x.is_cpu and keys.is_cpu):
        keys = keys.to(x.device)
    keys = keys.contiguous()
    y = torch.empty_like(x)
    if x.is_contiguous():
        _launch("dropout", spec, x, keys, y)
    elif y.is_contiguous():
        _launch("dropout", spec, y.copy_(x), keys, y)
    else:
        packed = x.contiguous()
        _launch("dropout", spec, packed, keys, packed)
        y.copy_(packed)
    return y


def window_sparse(x: Tensor, w: Tensor, a: Tensor, c: Tensor, b: Tensor, height: int) -> Tensor:
    y = x.new_empty(x.shape[0], height)
    _launch_windows("window_sparse", w.shape, height, x.shape[1], a, c, x, w, b, y)
    return y


def window_sparse_grad(dy: Tensor, w: Tensor, a: Tensor, c: Tensor, width: int) -> Tensor:
    dx = dy.new_empty(dy.shape[0], width)
    _launch_windows("window_sparse_grad", w.shape, dy.shape[1], width, a, c, dy, w, dx)
    return dx


def window_parameter_grads(x: Tensor, dy: Tensor, a: Tensor, c: Tensor, *shape: int) -> tuple[Tensor, Tensor]:
    dw, db, one = x.new_zeros(shape), x.new_zeros(shape[0]), x.new_ones((), dtype=torch.float32)
    _launch_windows("window_sparse_accumulate", shape, dy.shape[1], x.shape[1], a, c, x, dy, one, dw, db)
    return dw, db


def _launch_windows(
    kernel: str, shape: Sequence[int], height: int, width: int, a: Tensor, c: Tensor, *tensors: Tensor
) -> None:
    a, c = a.long().contiguous(), c.long().contiguous()
    windows = eager.Windows(FLOATS[tensors[0].dtype], len(a), *shape, height, width, a.data_ptr(), c.data_ptr())
    _launch(kernel, windows, *(tensor.contiguous() for tensor in tensors))


def _launch(kernel: str, description: ctypes.Structure, *tensors: Tensor) -> None:
    addresses = [tensor.data_ptr() for tensor in tensors]
    if tensors[0].is_cpu:
        getattr(eager.kernels("cpu"), kernel)(description, *addresses, _cpu_queue(torch.get_num_threads()))
        return
    device = tensors[0].device
    if device.type != "cuda":
        raise InputError(f"onnxdrop's kernels run on the CPU and on CUDA, but a tensor is on {device}. Move it there.")
    with torch.cuda.device(device):
        # The check waits for the GPU, which a graph that is being captured cannot.
        if device not in _checked_gpus and not torch.cuda.is_current_stream_capturing():
            _check_gpu(device)
        queue = eager.Queue(on_gpu=True, stream=torch.cuda.current_stream().cuda_stream)
        getattr(eager.kernels("cuda"), kernel)(description, *addresses, queue)


@functools.cache
def _cpu_queue(threads: int) -> eager.Queue:
    """The threads are those of PyTorch's OpenMP. Any others would compete with them, since they spin while idle."""
    # A search in PyTorch's extension module takes in the libraries that it has loaded.
    run_team = getattr(ctypes.CDLL(sys.modules["torch._C"].__file__), "GOMP_parallel", 0)
    return eager.Queue(threads=threads, run_team=ctypes.cast(run_team, ctypes.c_void_p))


def _check_gpu(device: torch.device) -> None:
    """Before a GPU is trusted, each kernel must give the CPU's results on a tiny input."""
    _checked_gpus.add(device)
    try:
        pairs = zip(_trial(torch.device("cpu")), _trial(device), strict=True)
        if not all(torch.equal(expected, result.cpu()) for expected, result in pairs):
            raise SetupError(
                f"onnxdrop's kernels give wrong results on {device}. Run `onnxdrop doctor`, or use the CPU."
            )
    except BaseException:
        _checked_gpus.remove(device)
        raise


def _trial(device: torch.device) -> list[Tensor]:
    """The values are small whole numbers, so sums are exact in any order."""
    numbers = torch.arange(2 * 5 * 67, device=device)
    keys, a, c = numbers[:8].view(2, 4), numbers[3:5], numbers[:2]
    results = []
    for dtype in FLOATS:
        values = (numbers % 7 - 3).to(dtype).view(2, 5, 67)
        results += [dropout(values, keys, 0.3, True, variant, (), False) for variant in schema.VARIANTS]
        if dtype in WINDOW_FLOATS:
            x, dy, w, b = values[:, 0, :9], values[:, 1, :3], values[0], values[1, :, 0]
            results += [window_sparse(x, w, a, c, b, 3), window_sparse_grad(dy, w, a, c, 9)]
            results += window_parameter_grads(x, dy, a, c, *w.shape)
    return results
