"""Whole Monte Carlo jobs on a GPU: held against the CPU under the same masks, and timed beside tiling by hand."""

import contextlib
import gc
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from unittest import mock

import numpy as np

import onnxdrop
from benchmarks.timing import print_table, race
from onnxdrop.engine import engine
from onnxdrop.runtime.providers import CPU, CUDA, Device, cuda_problem
from onnxdrop.tasks.common.estimate import Estimate

from .compare import MismatchError
from .placement import profiled
from .speed import SAMPLES

if TYPE_CHECKING:
    from .models import Job

GOAL = 1.5
# The samples of every row that a peer draws at a time.
TILES = (1, 5, 15, 30)
# The largest error, as a share of the logits' standard deviation. Other masks would move the means by about 0.26.
LIMITS = {"exact": 0.01, "tf32": 0.15, "float16": 0.15}
_FIELDS = ("mean", "std", "probs", "entropy", "mutual_information")
_INSTALL = "`make gpu-check` installs it, and so does `pip install '.[real]'`."


class _StandIn(Device):
    """Takes the engine's path for a GPU, on the CPU."""

    providers = (CPU,)
    memory = ("cpu", 0)

    def free_bytes(self) -> int:
        return 1 << 30


@contextlib.contextmanager
def _standing_in() -> Iterator[None]:
    def resolve(name: str, precision: str) -> Device:
        return (_StandIn if name == "cuda" else Device)(name, precision=precision)

    with mock.patch.object(engine, "resolve_device", resolve):
        yield


def count_failures(names: Sequence[str], place: str) -> int:
    """Print each job's results. With `place` "cpu", the CPU stands in for the GPU and the models are shrunken."""
    if problem := place == "cuda" and cuda_problem(0):
        print(f"SKIPPED whole jobs: {problem}")
        return 0
    try:
        from . import models
    except ImportError as error:
        print(f"SKIPPED whole jobs: PyTorch exports their models ({error}). {_INSTALL}")
        return 0
    failed = 0
    for name in names:
        with tempfile.TemporaryDirectory() as folder, _standing_in() if place == "cpu" else contextlib.nullcontext():
            try:
                job = models.build(name, Path(folder), small=place == "cpu")
            except ImportError as error:
                print(f"SKIPPED {name}: it needs transformers ({error}). {_INSTALL}")
            except OSError as error:
                print(f"SKIPPED {name}: its weights come from huggingface.co, or from HF_HOME. {_one_line(error)}")
            else:
                failed += _report(name, job, place)
    return failed


def error_of(found: Estimate, expected: Estimate, rows: Any, limit: float) -> float:
    """The root mean square error of the worst statistic in `rows`, over that of the logits' standard deviation."""
    scale, errors = np.sqrt(expected.variance.mean()), []
    for field in _FIELDS:
        errors.append(float(np.sqrt(np.mean((getattr(found, field)[rows] - getattr(expected, field)) ** 2)) / scale))
        if not errors[-1] <= limit:
            raise MismatchError(f"its {field} is {errors[-1]:.2g} sd from the CPU's, and the limit is {limit}")
    return max(errors)


def _report(name: str, job: "Job", place: str) -> int:
    first = next(iter(job.feeds.values()))
    print(f"\n## {name}: {SAMPLES} samples of {list(first.shape)}\n", flush=True)
    # A row's masks depend on its id alone, so the CPU needs only a few rows.
    rows = np.unique(np.linspace(0, len(first) - 1, 4).astype(np.int64))
    feeds = {key: value[rows] for key, value in job.feeds.items()}
    [expected] = onnxdrop.MonteCarlo(job.path, SAMPLES).run(feeds, rows).values()

    ours, table = {}, []
    for precision in LIMITS:
        try:
            ours[precision], *cells = _check_and_time(job, precision, place, rows, expected)
            table.append([f"onnxdrop, {precision}", f"{ours[precision] * 1e3:.2f}", *cells])
        except (MismatchError, onnxdrop.OnnxdropError, MemoryError) as error:
            print(f"FAILED {name} in {precision}: {_one_line(error)}\n")
        _free_memory()
    theirs = dict(_time_peers(job, place, (len(first), *expected.mean.shape[1:])))
    table += [[peer, f"{seconds * 1e3:.2f}", "", "", ""] for peer, seconds in theirs.items()]
    print_table(["Way", "ms", "Error, sd", "Memcpy nodes", "Replay"], table)
    if ours and theirs and place == "cuda":
        gain = min(theirs.values()) / min(ours.values())
        verdict = "meets" if gain >= GOAL else "is under"
        print(f"onnxdrop's best is {gain:.2f} times as fast as the best peer, which {verdict} the goal of {GOAL}.")
    return len(LIMITS) - len(ours)


def _check_and_time(job: "Job", precision: str, place: str, rows: Any, expected: Estimate) -> tuple[Any, ...]:
    with profiled(job.path.parent) as placement:
        sampler = onnxdrop.MonteCarlo(job.path, SAMPLES, device="cuda", precision=precision, row_keys="position")
        [first] = sampler.run(job.feeds).values()
    # Other ids in between, so that a replay that ignores its buffers shows.
    [other] = sampler.run(job.feeds, np.arange(len(first.mean)) + len(first.mean)).values()
    if np.array_equal(other.mean, first.mean):
        raise MismatchError("other row ids gave the same samples")
    [later] = sampler.run(job.feeds).values()
    error = max(error_of(found, expected, rows, LIMITS[precision]) for found in (first, later))
    placement.require(CUDA if place == "cuda" else CPU)
    seconds = _seconds(partial(sampler.run, job.feeds))
    return seconds, f"{error:.1e}", placement.copies, _one_line(sampler.report.replay or "not on the device")


def _time_peers(job: "Job", place: str, shape: tuple[int, ...]) -> Iterator[tuple[str, float]]:
    """Each peer at its best tile size."""
    import torch

    from . import peers

    makers = {"onnxruntime by hand": partial(peers.in_onnxruntime, shape=shape)}
    if place == "cpu" or torch.cuda.is_available():
        makers["PyTorch by hand, float16"] = peers.in_torch
    else:
        print(f"SKIPPED PyTorch by hand: {torch.__version__} sees no GPU. Install a CUDA build from pytorch.org.\n")
    for peer, make in makers.items():
        times = {}
        for copies in TILES[-1:] if job.once else TILES:
            try:
                times[copies] = _time_peer(make(job, copies, place))
            except Exception as error:  # Large tiles may not fit, and onnxruntime's errors have no base class.
                print(f"SKIPPED {peer} in tiles of {copies}: {_one_line(error)}\n")
            _free_memory()
        if times:
            best = min(times, key=times.__getitem__)
            yield f"{peer}, tiles of {best}", times[best]


def _time_peer(run: Callable[[], Any]) -> float:
    mean, variance, *_ = run()
    # A variance from float32 sums is not exactly 0 for equal samples.
    if not variance.mean() > 1e-5 * np.mean(mean**2):
        raise MismatchError("its dropout is not running")
    return _seconds(run)


def _seconds(run: Callable[[], object]) -> float:
    """Contestants run one after another, as each keeps the memory that it has used."""
    return race({"run": run}, rounds=5)["run"]


def _free_memory() -> None:
    import torch

    if torch.cuda.is_available():
        gc.collect()
        torch.cuda.empty_cache()


def _one_line(text: object) -> str:
    return " ".join(str(text).split()).replace("|", "/")[:500]
