"""python -m benchmarks.convolutions [--avx2] [NET...]"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import onnxdrop
from benchmarks.convolutions import peers
from benchmarks.convolutions.nets import NETS
from benchmarks.monte_carlo.peers import Call, plain
from benchmarks.timing import REST, print_table, race
from onnxdrop.predict.accuracy import CHECKED_ROWS

CONTESTANTS = ("float32", "int8", "int8 export", "Loop", "PyTorch", "OpenVINO")


def compare(name: str, avx2: bool, rounds: int) -> list[str]:
    net = NETS[name]()
    options = {"sites": "conv", "rate": net.rate}
    exact, rounded = (onnxdrop.MonteCarlo(net.path, precision=each, **options) for each in ("exact", "int8"))
    exported = onnxdrop.mc_export(net.path, precision="int8", **options).model
    session = onnxdrop.InferenceSession(exported.SerializeToString())
    # The first rows are also sampled in float32, once in a sampler's life.
    rounded.run({key: np.concatenate([values] * CHECKED_ROWS) for key, values in net.feeds.items()})
    [wanted], [found] = (each.run(net.feeds).values() for each in (exact, rounded))
    spread = np.linalg.norm(wanted.std)
    moved, widened = np.linalg.norm(found.mean - wanted.mean) / spread, np.linalg.norm(found.std) / spread - 1

    own: list[Call | None] = [lambda: exact.run(net.feeds), lambda: rounded.run(net.feeds)]
    own.append(lambda: session.run(None, net.feeds))
    others = [peers.loop(net), peers.in_torch(net, bfloat16=not avx2), peers.in_openvino(net)]
    calls = {label: call for label, call in zip(CONTESTANTS, own + others, strict=True) if call}
    times = race({"plain": plain(net.path, net.feeds), **calls}, rounds, least=0.2, rest=REST)
    passes = [f"{times[label] / times['plain']:.1f}" if label in times else "" for label in CONTESTANTS]
    return [name, f"{times['plain'] * 1e3:.1f}", *passes, f"{moved:.3f}", f"{widened:+.1%}"]


def again_without_avx512() -> int:
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "hide.so"), Path(__file__).with_name("hide_avx512.cc")
        subprocess.run(["c++", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
        command = [sys.executable, "-m", __package__, *sys.argv[1:], "--hidden"]
        return subprocess.run(command, env=os.environ | {"LD_PRELOAD": str(library)}).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nets", nargs="*", default=list(NETS), help=", ".join(NETS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--avx2", action="store_true", help="hide AVX-512 and VNNI from every contestant")
    parser.add_argument("--hidden", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.avx2 and not given.hidden:
        sys.exit(again_without_avx512())
    header = ["Net", "Plain pass, ms", *CONTESTANTS, "Means move by, sd", "Spread"]
    print_table(header, (compare(name, given.avx2, given.rounds) for name in given.nets))


main()
