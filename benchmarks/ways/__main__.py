"""Every task through the command, `infer`, Ray and an export, on one row and on many, beside hand-written code.

python -m benchmarks.ways [--ways command infer ray export] [--tasks TASK ...]

It needs the environment of `make test-real`.
"""

import argparse
import contextlib
import functools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import onnxdrop
from benchmarks.timing import print_table, race
from benchmarks.ways import by_hand
from benchmarks.ways.by_hand import SAMPLES, ByHand
from benchmarks.ways.jobs import JOBS, Job, with_standard_dropout
from onnxdrop.cells import objects
from tests.ray_cluster import local_cluster

LISTS = ("entities", "answers", "boxes")
Calls = tuple[Callable[[], object], Callable[[], object]]


@dataclass
class Case:
    """`peer` holds the arguments of `ByHand`."""

    task: str
    job: Job
    columns: dict[str, Any]
    peer: tuple[str, str, int, str | None]
    folder: Path

    @property
    def options(self) -> dict[str, Any]:
        return {"task": self.task, "seed": 0, **self.job.options}

    @property
    def sampling(self) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name != "tokenizer"}


def command(case: Case) -> Calls:
    """Each is a process, from one file to another."""
    source = case.folder / ("rows.jsonl" if case.job.tokenizer else "rows.npz")
    if case.job.tokenizer:
        rows = (dict(zip(case.columns, row, strict=True)) for row in zip(*case.columns.values(), strict=True))
        source.write_text("\n".join(map(json.dumps, rows)))
    else:
        np.savez(source, **case.columns)
    output = case.folder / ("results.jsonl" if case.task in LISTS else "results.npz")
    flags = [word for name, value in case.options.items() for word in (f"--{name}", value)]

    def process(*words: object) -> Callable[[], object]:
        return lambda: subprocess.run([sys.executable, *map(str, words)], check=True, capture_output=True)

    return (
        process("-m", "onnxdrop.cli", "mc-infer", case.job.model, source, *flags, "-o", output),
        process(by_hand.__file__, *case.peer[:3], source, output, *filter(None, case.peer[3:])),
    )


def infer(case: Case) -> Calls:
    """Each has its model open, and returns plain Python values."""
    sampler, peer = onnxdrop.MonteCarlo(case.job.model, **case.sampling), ByHand(*case.peer)
    reading = {name: value for name, value in case.options.items() if name not in case.sampling}
    return lambda: onnxdrop.infer(sampler, case.columns, **reading), lambda: peer.rows(case.columns)


def export(case: Case) -> Calls | None:
    """Of entities, an export gives the tokens' statistics. Answers have none."""
    if case.task == "answers":
        return None
    onnxdrop.mc_export(case.job.model, **case.sampling).save(path := case.folder / "export.onnx")
    session, peer = onnxdrop.InferenceSession(path), ByHand(*case.peer)
    feeds = peer.encode(case.columns["text"])[1] if case.job.tokenizer else case.columns
    return lambda: session.run(None, feeds), lambda: peer(feeds) if case.task == "boxes" else peer.statistics(feeds)


class _Actor(ByHand):
    def __call__(self, columns: by_hand.Columns) -> dict[str, Any]:
        fields = super().__call__(columns)
        return {name: objects(each) if isinstance(each, list) else each for name, each in fields.items()}


def ray(case: Case) -> Calls:
    """Each starts one actor, which gets batches of 256 rows."""
    from ray import data

    data.DataContext.get_current().enable_progress_bars = False
    options = case.options | case.job.offline
    count = len(next(iter(case.columns.values())))
    rows = [{"row": at} | {name: values[at] for name, values in case.columns.items()} for at in range(count)]
    dataset, pool = data.from_items(rows, override_num_blocks=1).materialize(), data.ActorPoolStrategy(size=1)
    return (
        lambda: onnxdrop.ray.sample(dataset, case.job.model, workers=1, **options).materialize(),
        lambda: dataset.map_batches(_Actor, fn_constructor_args=case.peer, batch_size=256, compute=pool).materialize(),
    )


WAYS = {"command": command, "infer": infer, "ray": ray, "export": export}


def best_copies(peer: ByHand, columns: dict[str, Any]) -> int:
    """The loop, or all samples in one batch, whichever is faster."""

    def with_copies(copies: int) -> Callable[[], object]:
        return lambda: (setattr(peer, "copies", copies), peer(columns))

    times = race({str(copies): with_copies(copies) for copies in (1, SAMPLES)}, 1, warm=False)
    return int(min(times, key=times.__getitem__))


def lines(jobs: dict[str, Job], ways: list[str], folder: Path) -> Iterator[list[object]]:
    for task, job in jobs.items():
        model = str(with_standard_dropout(job, folder / "peer.onnx"))
        for columns in (job.first(1), job.columns):
            copies = best_copies(ByHand(task, model, 1, job.tokenizer), columns)
            case, cells = Case(task, job, columns, (task, model, copies, job.tokenizer), folder), []
            for way in ways:
                if (calls := WAYS[way](case)) is None:
                    cells.append("")
                    continue
                is_cold = way in ("command", "ray")
                rounds = 1 if is_cold and (way == "ray" or task in LISTS) else 3
                runners = dict(zip(("ours", "peer"), calls, strict=True))
                ours, peer = race(runners, rounds, 0.05, 0.1, warm=not is_cold).values()
                cells.append(f"{ours / peer:.2f} ({_milliseconds(ours)} / {_milliseconds(peer)})")
            yield [task, job.about, f"{len(next(iter(columns.values()))):,}", *cells]


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.{0 if seconds > 0.02 else 1 if seconds > 0.002 else 2}f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ways", nargs="*", default=list(WAYS), choices=list(WAYS))
    parser.add_argument("--tasks", nargs="*", default=list(JOBS), choices=list(JOBS))
    arguments = parser.parse_args()
    roomy = functools.partial(local_cluster, store_bytes=2 << 30)
    cluster = roomy if "ray" in arguments.ways else contextlib.nullcontext
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        jobs = {task: JOBS[task](folder) for task in arguments.tasks}
        for job in jobs.values():
            # Whatever is downloaded must be here before the cluster cuts the connection.
            _ = job.offline
        with cluster(folder):
            print_table(["Task", "Model", "Rows", *arguments.ways], lines(jobs, arguments.ways, folder))


if __name__ == "__main__":
    main()
