"""Check the CUDA kernels, then whole jobs, on a GPU: results first, then speed. Fails where there is no GPU."""

import argparse
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import onnxdrop

from . import dropout, machine, reducer, speed, window
from .compare import MismatchError
from .device import Device, UnavailableError
from .direct import CupyDevice, TorchDevice, cuda_torch

Check = tuple[str, Callable[[Device], None]]
JOBS = ("distilbert", "resnet-50", "u-net")


def checks() -> Iterator[Check]:
    for case in (*dropout.cases(), *window.cases(), *reducer.cases()):
        yield str(case), case.check
    yield "graph replay", dropout.check_replay
    yield "Seed", dropout.check_seed
    yield "graph replay of WindowSparse", window.check_replay
    yield "graph replay of Accumulate", reducer.check_replay


def count_failures(device: Device, chosen: Iterable[Check]) -> int:
    passed = failed = 0
    for name, check in chosen:
        try:
            check(device)
            passed += 1
        except MemoryError:
            print(f"SKIPPED {name}: not enough memory.")
        except MismatchError as error:
            print(f"FAILED {name}: {error}.")
            failed += 1
        except Exception as error:
            # After a fault on the device, no later result would mean anything.
            error.add_note(f"This happened while checking {name}.")
            raise
    print(f"{passed} checks passed, {failed} failed.\n")
    return failed


def _through_onnxruntime(library: Path) -> Device:
    try:
        from onnxdrop.runtime.providers import resolve_device

        from .provider import ProviderDevice

        resolve_device("cuda")
    except (ImportError, onnxdrop.OnnxdropError) as error:
        raise UnavailableError(f"onnxruntime: {error}") from error
    return ProviderDevice(library)


ROUTES: dict[str, Callable[[Path], Device]] = {
    "onnxruntime": _through_onnxruntime,
    "cupy": CupyDevice,
    "torch": TorchDevice,
}


def open_device(library: Path, routes: Iterable[str]) -> Device:
    reasons = []
    for route in routes:
        try:
            return ROUTES[route](library)
        except UnavailableError as error:
            reasons.append(f"\n- {error}")
    raise UnavailableError("no GPU can be reached, so nothing was checked." + "".join(reasons))


def _find_library(given: Path | None) -> Path:
    try:
        return (given or Path(onnxdrop.get_library_path("cuda"))).resolve(strict=True)
    except (ImportError, OSError, onnxdrop.OnnxdropError) as error:
        raise UnavailableError(f"there is no CUDA library to check on a GPU: {error}") from error


def _count_failed_jobs(names: Sequence[str], place: str) -> int:
    if not names:
        return 0
    try:
        from . import jobs
    except ImportError as error:
        print(f"SKIPPED whole jobs: they need onnxdrop installed ({error}). Run `make gpu-check`.")
        return 0
    return jobs.count_failures(names, place)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--library", type=Path, help="a built libonnxdrop_cuda.so (default: the installed one)")
    parser.add_argument("--through", choices=ROUTES, help="how to reach the GPU (default: the first that works)")
    parser.add_argument("--megabytes", type=int, default=1024, help="the size of the timed tensors; 0 times nothing")
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=JOBS, help="the whole jobs to run (default: all)")
    parser.add_argument(
        "--device", choices=("cuda", "cpu"), default="cuda", help="cpu only tries the jobs' code, on shrunken models"
    )
    options = parser.parse_args(arguments)
    if options.device == "cpu":
        print(machine.describe())
        print("The CPU stands in for the GPU, on shrunken models. No figure below is a GPU's, and nothing is replayed.")
        return int(_count_failed_jobs(options.jobs, "cpu") > 0)
    try:
        device = open_device(_find_library(options.library), [options.through] if options.through else ROUTES)
    except UnavailableError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1

    print(f"{machine.describe()}\n## Kernels\n\n{device.description}", flush=True)
    if count_failures(device, [*checks(), ("more than 2^32 elements", dropout.check_long_tensor)]):
        return 1
    if options.megabytes > 0:
        try:
            torch = cuda_torch()
        except UnavailableError as error:
            print(f"PyTorch's dropout is not measured. {error}.")
            torch = None
        out_of_memory = (MemoryError, torch.cuda.OutOfMemoryError) if torch else (MemoryError,)
        try:
            speed.report(list(speed.measure(device, options.megabytes << 20, torch)))
            speed.report_reducer(list(speed.measure_reducer(device, options.megabytes << 20)))
        except out_of_memory:
            print(f"error: tensors of {options.megabytes} MB do not fit. Lower --megabytes.", file=sys.stderr)
            return 1
    return int(_count_failed_jobs(options.jobs, "cuda") > 0)


if __name__ == "__main__":
    sys.exit(main())
