"""The dropout operators on the CPU, beside onnxruntime's and PyTorch's.

Every onnxruntime session holds one node, with its tensors bound beforehand, so a run allocates nothing.
"""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnxruntime
import torch
from onnx import NodeProto, helper

import onnxdrop
from benchmarks.timing import REST, print_table, race
from onnxdrop import ops
from onnxdrop.reference import dropout as reference
from onnxdrop.runtime.doctor import diagnose

RATIO = 0.1
INPUTS = ("x", "ratio", "keys", "active")
Runner = Callable[[], object]


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    parts: int = 1
    dtype: str = "float32"
    threads: int = 1
    shared_axes: tuple[int, ...] = ()

    def __str__(self) -> str:
        size = f"2^{self.shape[0].bit_length() - 1}" if len(self.shape) == 1 else str(list(self.shape))
        traits = {
            f"{self.parts} keys": self.parts > 1,
            self.dtype: self.dtype != "float32",
            f"{self.threads} threads": self.threads > 1,
            "whole channels": bool(self.shared_axes),
        }
        return ", ".join([size, *(text for text, holds in traits.items() if holds)])

    def feeds(self) -> dict[str, Any]:
        random = np.random.default_rng(0)
        return {
            "x": random.standard_normal(self.shape, np.float32).astype(self.dtype),
            "ratio": np.array(RATIO, np.float32),
            "keys": random.integers(2**62, size=(self.parts, 4)),
            "active": np.array(True),
        }


MILLION = Case((2**20,))
SIZES = [
    MILLION,
    Case((2**16,)),
    Case((2**24,)),
    Case((2**20,), dtype="float16"),
    Case((2**20,), threads=2),
    Case((2**24,), threads=2),
]
SHAPES = [
    Case((8, 128, 768), 8),
    Case((2, 12, 197, 197), 2),
    Case((32, 512, 7, 7), 32),
    Case((32, 512, 7, 7), 32, shared_axes=(2, 3)),
    Case((32, 128, 14, 14), 32),
    Case((4096, 128), 4096),
    Case((16384, 32), 16384),
]


def bound(node: NodeProto, feeds: dict[str, Any], output: Any, threads: int) -> Runner:
    """Runs `node` from `feeds` into the array `output`."""
    tensors = {**{name: feeds[name] for name in node.input}, node.output[0]: output}
    *inputs, result = (
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in tensors.items()
    )
    opsets = [helper.make_opsetid("", 18), ops.opset_import()]
    model = helper.make_model(helper.make_graph([node], "one", inputs, [result]), opset_imports=opsets, ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxdrop.InferenceSession(model.SerializeToString(), options, disabled_optimizers=["EliminateDropout"])
    binding = session.io_binding()
    for name, value in tensors.items():
        bind = binding.bind_output if value is output else binding.bind_input
        bind(name, "cpu", 0, value.dtype, value.shape, value.ctypes.data)

    def run() -> object:
        session.run_with_iobinding(binding)
        return tensors  # The binding holds only their addresses.

    return run


def microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:,.0f}"


def forward(case: Case) -> Sequence[str]:
    feeds = case.feeds()
    x = torch.from_numpy(feeds["x"])
    y = torch.empty_like(x).numpy()
    torch.set_num_threads(case.threads)
    nodes = {
        "ours": ops.dropout(*INPUTS, "y", shared_axes=case.shared_axes),
        "neg": helper.make_node("Neg", ["x"], ["y"]),
    }
    # The standard operator cannot share a draw.
    if not case.shared_axes:
        nodes["onnxruntime"] = helper.make_node("Dropout", ["x", "ratio", "active"], ["y"])
    runners = {name: bound(node, {**feeds, "x": x.clone().numpy()}, y, case.threads) for name, node in nodes.items()}
    theirs = torch.nn.functional.dropout2d if case.shared_axes else torch.nn.functional.dropout
    runners["torch"] = functools.partial(theirs, x, RATIO, True)

    runners["ours"]()
    if y.size <= 2**20:
        expected = reference.dropout(feeds["x"], RATIO, feeds["keys"], True, shared_axes=case.shared_axes)
        np.testing.assert_array_equal(y, expected)
    seconds = race(runners, rounds=5 if y.size > 2**20 else 9, rest=REST if case.threads > 1 else 0)
    ours = seconds["ours"]
    gains = [f"{seconds[peer] / ours:.1f}x" if peer in seconds else "" for peer in ("onnxruntime", "torch")]
    return str(case), microseconds(ours), *gains, f"{ours / seconds['neg']:.2f}x"


def print_forward(cases: Sequence[Case]) -> None:
    header = ("Tensor", "Dropout (µs)", "Faster than onnxruntime's", "Faster than PyTorch's", "Time of Neg")
    print_table(header, map(forward, cases))


def backward_operators() -> Iterator[Sequence[str]]:
    for case in (MILLION, Case((4096, 128), 4096)):
        feeds = case.feeds()
        y = np.empty_like(feeds["x"])
        feeds["mask"] = mask = np.empty((case.parts, y.size // case.parts // 8), np.uint8)
        runners = {
            "Dropout": bound(ops.dropout(*INPUTS, "y"), feeds, y, 1),
            "DropoutGrad": bound(ops.dropout_grad(*INPUTS, "y"), feeds, y, 1),
            "DropoutMask": bound(ops.dropout_mask(*INPUTS, "y"), feeds, mask, 1),
            "DropoutApply": bound(ops.dropout_apply("x", "ratio", "mask", "active", "y"), feeds, y, 1),
        }
        yield str(case), *map(microseconds, race(runners, rounds=15).values())


def print_backward() -> None:
    names = ("Dropout", "DropoutGrad", "DropoutMask", "DropoutApply")
    print_table(("Tensor", *(f"{name} (µs)" for name in names)), backward_operators())


TABLES: dict[str, Callable[[], None]] = {
    "sizes": functools.partial(print_forward, SIZES),
    "shapes": functools.partial(print_forward, SHAPES),
    "backward": print_backward,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", action="append", choices=TABLES, help="print only this table; may be repeated")
    tables = parser.parse_args().table or TABLES
    found = {check.name: check.found for check in diagnose("cpu")}
    print(f"{found['instruction set']}; onnxruntime {onnxruntime.__version__}, PyTorch {torch.__version__}\n")
    for table in tables:
        TABLES[table]()
