"""One whole run: every row of a source, into a result file, overlays and a shortlist."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Final

import numpy as np
from onnx import ModelProto

from onnxdrop.data import Source, write_results
from onnxdrop.engine.monte_carlo import device_of, ragged_of
from onnxdrop.pipeline.answers import Block, column
from onnxdrop.pipeline.journal import Journal
from onnxdrop.pipeline.listing import Shortlist
from onnxdrop.pipeline.maps import write_maps
from onnxdrop.pipeline.rows import overlapped
from onnxdrop.pipeline.stream import Runner
from onnxdrop.pipeline.summary import Summary, varying_outputs
from onnxdrop.signature import Array
from onnxdrop.writers.results import DELIMITERS, check_suffix

# On a CPU, a row counts as a byte for so many weights in all its samples. A kill then costs about a minute at most.
_WEIGHTS_FOR_A_BYTE: Final = 1 << 15


@dataclass(frozen=True)
class Totals:
    """What a run did.

    Attributes:
        samples_used: the mean over the rows that were not skipped.
        abstained: the number of rows, if the results are calibrated.
    """

    row_count: int
    samples_used: float
    abstained: int | None
    overlays: int
    skipped: int


def run_job(
    runner: Runner,
    source: Source,
    *,
    output: Path | None,
    metadata: Mapping[str, object],
    shortlist: Shortlist,
    list_in_full: bool,
    model: ModelProto,
    overlays: Path | None,
    batch_size: int | None,
    progress: Callable[[float], None],
    journal: Journal | None,
) -> Totals:
    """`list_in_full` gives the shortlist every field of its rows, rather than what fits a terminal."""
    suffix, sampler = output and check_suffix(output), runner.sampler
    summary = Summary()
    row_axes: dict[str, int] = {}
    counts: Counter[str] = Counter()
    done: dict[int, int] = {}
    work = sampler.samples * sum(math.prod(tensor.dims) for tensor in model.graph.initializer)
    least_bytes = work // _WEIGHTS_FOR_A_BYTE * (device_of(sampler).name == "cpu")

    def written(block: Block) -> dict[str, Array]:
        if suffix in DELIMITERS:
            return summary.columns(block)
        # An .npz array is as wide as its longest text, so the texts stay in the input.
        return {
            name: v for name, v in block.columns.items() if (name, suffix) != ("text", ".npz") or name in block.kept
        }

    with write_results(output, metadata, row_axes) if output else contextlib.nullcontext(lambda _: None) as write:
        for entry in journal.replay() if journal else ():
            for columns in entry["written"]:
                write(columns)
            for scores, shown in entry["listed"]:
                shortlist.add(scores, shown)
            done[entry["end"]], counts, runner.notices[:] = (
                entry["row_bytes"],
                Counter(entry["counts"]),
                entry["notices"],
            )
        if done:
            runner.rows.notice(f"resumed after {max(done):,} rows.")
        for step in overlapped(runner.steps(source, batch_size, progress, done, least_bytes), sampler):
            if not row_axes:
                summary.varying = varying_outputs(model, sampler.inputs, sampler.report.row_axes) | ragged_of(sampler)
                answers = step.blocks[0].answers
                row_axes |= {column(o, f): at for o, each in answers.items() for f, at in each.row_axes.items()}
            entry = {"end": step.end, "row_bytes": step.row_bytes, "written": [], "listed": []}
            for block in step.blocks:
                if not shortlist.is_complete:
                    brief = summary.columns(block, brief=True)
                    shown = block.columns if list_in_full else brief
                    if len(best := np.sort(shortlist.add(brief, shown))):
                        entry["listed"].append([{name: v[best] for name, v in each.items()} for each in (brief, shown)])
                if overlays:
                    counts["overlays"] += write_maps(block, overlays)
                if output:
                    entry["written"].append(columns := written(block))
                    write(columns)
                counts.update(_counts(block))
            # Rows that were all skipped could not show a resumed run what its results look like.
            if journal and not all(block.failed().all() for block in step.blocks):
                notices = [text for text in runner.notices if not text.startswith("resumed")]
                journal.append(entry | {"counts": dict(counts), "notices": notices})
    for name in sorted(summary.wide):
        runner.notices.append(
            f"{output} holds a summary of {name!r}. For all its values, write .npz, .parquet or .jsonl."
        )
    samples = counts["samples"] / (counts["rows"] - counts["skipped"])
    return Totals(counts["rows"], samples, counts.get("abstained"), counts["overlays"], counts["skipped"])


def _counts(block: Block) -> dict[str, int]:
    fields, failed = block.fields(next(iter(block.answers))), block.failed()
    counts = {"rows": len(block), "samples": int(fields["samples_used"].sum()), "skipped": int(failed.sum())}
    by_row = "abstain" in fields and fields["abstain"].ndim == 1
    return counts | ({"abstained": int(fields["abstain"][~failed].sum())} if by_row else {})
