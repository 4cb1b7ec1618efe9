"""Before a process trusts a GPU with some operators, their kernels must give the CPU's results on a tiny input."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, Final

import numpy as np
import onnxruntime
from onnx import NodeProto, helper

from onnxdrop import ops, schema
from onnxdrop.errors import GpuMemoryError, SetupError
from onnxdrop.runtime import library
from onnxdrop.runtime.providers import CPU, cuda_provider, is_out_of_memory, without_warnings
from onnxdrop.runtime.telemetry import turn_off_telemetry
from onnxdrop.signature import Array

_FLOATS: Final = (np.float32, np.float16, np.float64)
# Sums are added up in another order. Dropout's bits are the same.
_CLOSE: Final = {np.dtype(np.float16): 2e-2, np.dtype(np.float32): 1e-4, np.dtype(np.float64): 1e-4}

Feeds = dict[str, Array]


def _values(dtype: Any, *shape: int) -> Array:
    return np.asarray(np.random.default_rng(shape).uniform(0.1, 0.9, shape), dtype)


def _dropouts(feeds: Feeds) -> Iterator[NodeProto]:
    feeds |= {"ratio": np.array(0.3, np.float32), "keys": np.arange(8).reshape(2, 4), "active": np.array(True)}
    yield ops.seed("seed", seed=1)
    for dtype, variant, shared in itertools.product(_FLOATS, schema.VARIANTS, ((), (2,))):
        x = f"x.{dtype.__name__}"
        feeds[x], stem = _values(dtype, 2, 5, 67), f"{x}.{variant}.{len(shared)}"
        how: dict[str, Any] = {"site": 3, "variant": variant, "shared_axes": shared}
        yield ops.dropout(x, "ratio", "keys", "active", f"{stem}.y", **how)
        yield ops.dropout_grad(x, "ratio", "keys", "active", f"{stem}.dx", **how)
        yield ops.dropout_mask(x, "ratio", "keys", "active", f"{stem}.mask", **how)
        yield ops.dropout_apply(x, "ratio", f"{stem}.mask", "active", f"{stem}.applied", **how)


def _reducers(feeds: Feeds) -> Iterator[NodeProto]:
    feeds["none"] = np.zeros((0, 0, 0))
    # Rows of classes and maps of them have kernels of their own.
    for dtype, reading, places in itertools.product(_FLOATS, schema.Reading, (1, 5)):
        x = f"x.{dtype.__name__}.{places}"
        feeds[x], stem = _values(dtype, 3, 2, 4, places), f"{x}.{reading.name}"
        how: dict[str, Any] = {"domain": schema.MC_DOMAIN, "reading": int(reading), "squares": 0}
        yield helper.make_node(schema.ACCUMULATE, [x, "none"], [f"{stem}.sums"], checked=0, **how)
        yield helper.make_node(
            schema.STATISTICS, [f"{stem}.sums"], [f"{stem}.{field}" for field in schema.STATISTICS_FIELDS], **how
        )


def _windows(feeds: Feeds) -> Iterator[NodeProto]:
    feeds |= {"a": np.array([5, 0]), "c": np.array([1, 3])}
    for dtype in _FLOATS:
        shapes = {"x": (2, 4), "dy": (2, 3), "w": (6, 9), "b": (6,)}
        x, dy, w, b, scale, y, dx, new_w, new_b = (
            f"{name}.{dtype.__name__}" for name in (*shapes, "scale", "y", "dx", "new_w", "new_b")
        )
        feeds |= {name: _values(dtype, *shape) for name, shape in zip((x, dy, w, b), shapes.values(), strict=True)}
        feeds[scale] = np.array(0.5, np.float32)
        how: dict[str, Any] = {"output_start": "c", "dtype": dtype}
        yield from ops.window_sparse(x, w, "a", y, output_window=3, bias=b, **how).nodes
        yield from ops.window_sparse_grad(dy, w, "a", dx, input_window=4, **how).nodes
        yield from ops.window_sparse_accumulate(
            w, x, dy, "a", scale, new_w, after=dx, bias=b, new_bias=new_b, **how
        ).nodes


DOMAINS: Final[dict[str, Callable[[Feeds], Iterator[NodeProto]]]] = {
    schema.DOMAIN: _dropouts,
    schema.MC_DOMAIN: _reducers,
    schema.SPARSE_DOMAIN: _windows,
}


@functools.cache
def check_kernels(domain: str, index: int) -> None:
    """Those of one domain, on the GPU of that number."""
    feeds: Feeds = {}
    nodes = list(DOMAINS[domain](feeds))
    made_by = {name: node.op_type for node in nodes for name in node.output}
    types = {name: helper.np_dtype_to_tensor_dtype(value.dtype) for name, value in feeds.items()}
    inputs = [helper.make_tensor_value_info(name, types[name], value.shape) for name, value in feeds.items()]
    graph = helper.make_graph(nodes, "check", inputs, list(map(helper.make_empty_tensor_value_info, made_by)))
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid(domain, schema.DOMAIN_VERSION)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()

    expected = _run(model, feeds, CPU)
    try:
        found = _run(model, feeds, cuda_provider(index))
    except Exception as error:  # onnxruntime's errors have no base class of their own.
        if is_out_of_memory(error):
            raise GpuMemoryError(f"GPU {index} has no free memory. End other programs on it.") from error
        raise _failure(index, f"its kernels of {domain} do not run: {' '.join(str(error).split())}") from error
    for (name, operator), ours, theirs in zip(made_by.items(), found, expected, strict=True):
        close = 0 if domain == schema.DOMAIN else _CLOSE[theirs.dtype]
        is_same = np.array_equal(ours, theirs) or (close and np.allclose(ours, theirs, close, close, equal_nan=True))
        if not is_same:
            raise _failure(index, f"its kernel of {operator} gives other values than the CPU's, for {name}")


def _run(model: bytes, feeds: Feeds, provider: Any) -> list[Array]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(provider != CPU)))
    library.register(options, "cuda")
    turn_off_telemetry()
    with without_warnings([provider]):
        session = onnxruntime.InferenceSession(model, options, [provider], enable_fallback=False)
    session.disable_fallback()
    results: list[Array] = session.run(None, feeds)
    return results


def _failure(index: int, problem: str) -> SetupError:
    return SetupError(
        f"onnxdrop cannot be trusted on GPU {index}: {problem}. Use --device cpu. Then reinstall it without CXXFLAGS, "
        "CUDAFLAGS and CUDAARCHS, and if that does not help, report what `onnxdrop doctor` prints."
    )
