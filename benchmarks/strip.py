"""`onnxdrop strip`: its memory on a 3 GB model, its growth with the graph, and its time beside three optimisers.

python -m benchmarks.strip [memory] [growth] [peers]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import onnxdrop
from benchmarks.timing import print_table, run_measured
from onnxdrop.model_io import external, load

STRIP = (sys.executable, "-m", "onnxdrop.cli", "strip")
# The peers depend on the package `onnxruntime`, which would overwrite onnxruntime-gpu.
PEERS_HOME = Path(__file__).parents[1] / ".cache" / "strip-peers"
PEERS = ("onnxslim", "onnxsim", "onnxscript")
ROUNDS = 3

# Each peer does as little besides removing Dropout as its options allow.
SIMPLIFY = """import sys, onnx, onnxsim
model, _ = onnxsim.simplify(sys.argv[1], skip_constant_folding=True, skip_shape_inference=True, skip_fuse_bn=True)
onnx.save(model, sys.argv[2])"""
OPTIMISE = """import sys, onnx_ir as ir
from onnxscript import optimizer
model = ir.load(sys.argv[1])
optimizer.optimize(model, num_iterations=1, onnx_shape_inference=False)
ir.save(model, sys.argv[2])"""


def chain(layers: int, width: int, weights: list[TensorProto]) -> onnx.ModelProto:
    """Layers of two nodes each. Every Dropout reads the same two constants, which is the hard case for removal."""
    nodes = []
    for index in range(layers):
        op, extra = ("MatMul", [weights[index].name]) if weights else ("Relu", [])
        nodes.append(helper.make_node("Dropout", [f"x{index}", "ratio", "training"], [f"d{index}"]))
        nodes.append(helper.make_node(op, [f"d{index}", *extra], [f"x{index + 1}"]))
    x, y = (helper.make_tensor_value_info(f"x{index}", TensorProto.FLOAT, ["n", width]) for index in (0, layers))
    constants = {"ratio": np.array(0.1, np.float32), "training": np.array(False)}
    stored = [*weights, *(numpy_helper.from_array(value, name) for name, value in constants.items())]
    return helper.make_model(helper.make_graph(nodes, "chain", [x], [y], stored))


def dropouts(path: Path) -> int:
    return sum(node.op_type == "Dropout" for node in load(path).proto.graph.node)


def memory(folder: Path) -> None:
    layers, width = 48, 4096
    block = np.random.default_rng(0).random((width, width), np.float32).tobytes()
    weights = [TensorProto(name=f"w{index}", data_type=TensorProto.FLOAT, dims=[width] * 2) for index in range(layers)]
    with (folder / "large.onnx.data").open("wb") as file:
        for weight in weights:
            external.point(weight, location="large.onnx.data", offset=file.tell(), length=len(block))
            file.write(block)
        os.fsync(file.fileno())
    (folder / "large.onnx").write_bytes(chain(layers, width, weights).SerializeToString())
    (folder / "other").mkdir()
    rows = []
    for where, output in (("the same folder", folder / "out.onnx"), ("another folder", folder / "other" / "out.onnx")):
        seconds, peak = run_measured([*STRIP, folder / "large.onnx", "-o", output])
        assert dropouts(output) == 0
        rows.append((where, f"{seconds:.2f}", f"{peak / 1e6:.0f}"))
    print_table((f"{layers * len(block) / 1e9:.1f} GB of external data, output in", "seconds", "peak MB"), rows)


def growth(_: Path) -> None:
    onnxdrop.strip(chain(1, 4, []))
    rows = []
    for nodes in (10_000, 30_000, 100_000):
        model = chain(nodes // 2, 4, [])
        start = time.process_time()
        result = onnxdrop.strip(model)
        seconds = time.process_time() - start
        assert len(result.report.removed) == len(result.model.graph.node) == nodes // 2
        rows.append((nodes, f"{seconds:.2f}", f"{1e6 * seconds / nodes:.0f}"))
    print_table(("nodes, half of them Dropout", "CPU seconds", "µs a node"), rows)


def peers(folder: Path) -> None:
    from tests import real_models

    python = PEERS_HOME / "bin" / "python"
    if not (PEERS_HOME / "bin" / "onnxslim").exists():
        venv.create(PEERS_HOME, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *PEERS, "onnxruntime"], check=True)
    query = f"from importlib.metadata import version; print(*map(version, {PEERS}))"
    versions = subprocess.run([python, "-c", query], check=True, capture_output=True, text=True).stdout.split()

    # The training export with its switches off: 14 dead Dropouts, which each tool may remove.
    model = onnx.load(real_models.distilbert("train"))
    switches = {node.input[2] for node in model.graph.node if node.op_type == "Dropout"}
    for node in model.graph.node:
        if node.output[0] in switches:
            node.attribute[0].t.CopyFrom(numpy_helper.from_array(np.array(False)))
    source, output = folder / "distilbert.onnx", folder / "out.onnx"
    onnx.save(model, source)

    skipped = ("constant_folding", "graph_fusion", "subexpression_elimination", "weight_tying")
    slim = ("--no-shape-infer", "--skip-optimizations", *skipped)
    commands = {
        "onnxdrop strip": [*STRIP, source, "-o", output],
        f"onnxslim {versions[0]}": [python, "-m", "onnxslim", source, output, *slim],
        f"onnxsim {versions[1]}": [python, "-c", SIMPLIFY, source, output],
        f"onnxscript {versions[2]}": [python, "-c", OPTIMISE, source, output],
    }
    runs: dict[str, list[tuple[float, int]]] = {name: [] for name in commands}
    left = {}
    for _ in range(ROUNDS):
        for name, command in commands.items():
            runs[name].append(run_measured(command))
            left[name] = dropouts(output)
            output.unlink()
    seconds = {name: statistics.median(each[0] for each in values) for name, values in runs.items()}
    print_table(
        (f"DistilBERT, {source.stat().st_size / 1e6:.0f} MB", "seconds", "times ours", "peak MB", "Dropouts left"),
        (
            (
                name,
                f"{taken:.2f}",
                f"{taken / seconds['onnxdrop strip']:.1f}",
                f"{runs[name][-1][1] / 1e6:.0f}",
                left[name],
            )
            for name, taken in seconds.items()
        ),
    )


if __name__ == "__main__":
    # Every tool starts from compiled modules after its first run, however it was installed. The median drops that run.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = str(PEERS_HOME.with_name("strip-bytecode"))
    parts = {"memory": memory, "growth": growth, "peers": peers}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as temporary:
            parts[part](Path(temporary))
