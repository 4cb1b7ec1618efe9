"""Checks what nvcc made of the kernels: `python -m tests.cuda.machine_code LIBRARY`. Needs cuobjdump and nvdisasm."""

import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

ARCHITECTURES = {75, 80, 86, 89, 90, 100, 120}
# Four element types, two index types and two sources of masks.
SCALE_KERNELS = 16
VECTORS_PER_THREAD = 4
HERE = Path(__file__).parent


class Kernel(NamedTuple):
    architecture: int
    name: str
    instructions: list[str]


def dump(option, path):
    return subprocess.run(["cuobjdump", option, path], check=True, capture_output=True, text=True).stdout


def kernels_in(path):
    for architecture, code in sections(r"code for sm_(\d+)", dump("-sass", path)):
        for name, body in sections(r"Function : (\S+)", code):
            yield Kernel(int(architecture), name, re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(.*?)\s*;", body))


def sections(heading, text):
    pieces = re.split(heading, text)
    return zip(pieces[1::2], pieces[2::2], strict=True)


def positions(pattern, instructions):
    return [index for index, instruction in enumerate(instructions) if re.match(pattern, instruction)]


def scale_kernels_in(library):
    """Disassembling is slow, so only the modules that hold these kernels are."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["cuobjdump", "-xelf", "all", Path(library).resolve()]
        subprocess.run(command, check=True, capture_output=True, cwd=folder)
        modules = [path for path in Path(folder).iterdir() if b"scale_kernel" in path.read_bytes()]
        return [kernel for path in modules for kernel in kernels_in(path) if "scale_kernel" in kernel.name]


def memory_faults(path):
    for architecture, text in sections(r"arch = sm_(\d+)", dump("-res-usage", path)):
        for name, usage in sections(r"Function (\S+):", text):
            if re.findall(r"(?:STACK|LOCAL):(\d+)", usage) != ["0", "0"]:
                yield f"sm_{architecture} {name} spills to local memory"


def machine_code_faults(kernel):
    code = kernel.instructions
    barriers, stores = positions(r"BAR\b", code), positions(r"STG\b", code)
    if len(positions(r"LDG\S*\.128\b", code[: barriers[0]])) < VECTORS_PER_THREAD:
        yield "does not start its 128-bit loads before it draws the mask"
    if len(positions(r"STG\S*\.128\b", code)) < VECTORS_PER_THREAD:
        yield "lacks 128-bit stores"
    # Elsewhere, correctly rounded division and square root are made of fused operations, and rightly so.
    arithmetic = code[barriers[1] : stores[-1]]
    # HFMA2 of two zeros is how ptxas loads a constant.
    if positions(r"[FD]FMA|HFMA2(?!\S* R\d+, -RZ, RZ,)", arithmetic):
        yield "fuses a multiplication and an addition"
    if stores[0] < barriers[1] or not positions(r"[FD]MUL|[FD]FMA", arithmetic):
        yield "no longer has its arithmetic after the second barrier, where this check looks"


def ptx_faults(path):
    """A driver compiles the PTX, and may fuse any operation that does not state its rounding."""
    bodies = [body for name, body in sections(r"\.entry (\w+)", dump("-ptx", path)) if "scale_kernel" in name]
    if not bodies:
        yield "there is no PTX"
    if any(re.search(r"\b(fma|mad)\.\S*f(16|32|64)|\b(mul|add|sub)(\.ftz)?\.f(32|64)", body) for body in bodies):
        yield "the PTX allows fusion"


@contextmanager
def compiled(name):
    with tempfile.TemporaryDirectory() as folder:
        built, headers = Path(folder, "built.fatbin"), HERE.parents[1] / "custom_ops"
        command = ["nvcc", "-std=c++17", "-arch=sm_80", "-fatbin", "-I", headers, HERE / name, "-o", built]
        subprocess.run(command, check=True)
        yield built


def conversion_faults():
    """The emulation cannot run inline PTX, so it is held against the conversions in CUDA's own headers."""
    with compiled("conversions.cu") as built:
        code = {kernel.name: kernel.instructions for kernel in kernels_in(built)}
    assert code["swapped_half_pair"] != code["cudas_half_pair"], "swapped operands went unnoticed"
    for conversion in ("half_pair", "bfloat_pair", "to_half", "from_half"):
        if code[f"our_{conversion}"] != code[f"cudas_{conversion}"]:
            yield f"{conversion} does not compile to the same instructions as CUDA's conversion"


def prove_that_faults_are_found():
    with compiled("faulty.cu") as built:
        (kernel,) = scale_kernels_in(built)
        found = [*memory_faults(built), *machine_code_faults(kernel), *ptx_faults(built)]
    for fault in ("spills", "128-bit loads", "128-bit stores", "fuses", "allows fusion"):
        assert any(fault in message for message in found), f"'{fault}' went unnoticed in a faulty kernel: {found}"


def main(library):
    prove_that_faults_are_found()
    kernels = scale_kernels_in(library)
    faults = [f"sm_{k.architecture} {k.name} {fault}" for k in kernels for fault in machine_code_faults(k)]
    faults += [*memory_faults(library), *ptx_faults(library), *conversion_faults()]
    counts = Counter(kernel.architecture for kernel in kernels)
    if counts != dict.fromkeys(ARCHITECTURES, SCALE_KERNELS):
        faults.append(f"expected {SCALE_KERNELS} dropout kernels for each of {sorted(ARCHITECTURES)}, not {counts}")
    if faults:
        sys.exit("\n".join(faults))
    print(f"For {len(counts)} architectures: no kernel spills, and dropout has no fusion and 128-bit loads and stores.")
    print("The inline conversions compile to the same instructions as CUDA's.")


if __name__ == "__main__":
    main(*sys.argv[1:])
