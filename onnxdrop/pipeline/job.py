"""One whole run: every row of a source, into a result file, overlays and a shortlist."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from onnx import ModelProto

from onnxdrop.data import Source, write_results
from onnxdrop.pipeline.listing import Shortlist
from onnxdrop.pipeline.maps import write_maps
from onnxdrop.pipeline.rows import overlapped
from onnxdrop.pipeline.stream import Runner
from onnxdrop.pipeline.summary import Summary, varying_outputs
from onnxdrop.writers.results import DELIMITERS, check_suffix


@dataclass(frozen=True)
class Totals:
    """What a run did.

    Attributes:
        samples_used: the mean over the rows.
        abstained: the number of rows, if the results are calibrated.
    """

    row_count: int
    samples_used: float
    abstained: int | None
    overlays: int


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
) -> Totals:
    """`list_in_full` gives the shortlist every field of its rows, rather than what fits a terminal."""
    suffix = output and check_suffix(output)
    summary = Summary()
    row_axes: dict[str, int] = {}
    rows = samples = pictures = 0
    abstained = None
    with write_results(output, metadata, row_axes) if output else contextlib.nullcontext() as write:
        for block in overlapped(runner.stream(source, batch_size, progress), runner.sampler):
            if not rows:
                summary.varying = varying_outputs(model, runner.sampler.inputs, runner.sampler.report.row_axes)
                row_axes |= {f"{o}.{f}": at for o, each in block.answers.items() for f, at in each.row_axes.items()}
            if not shortlist.is_complete:
                brief = summary.columns(block, brief=True)
                shortlist.add(brief, block.columns if list_in_full else brief)
            if overlays:
                pictures += write_maps(block, overlays)
            if write and suffix in DELIMITERS:
                write(summary.columns(block))
            elif write:
                # An .npz array is as wide as its longest text, so the texts stay in the input.
                write({name: v for name, v in block.columns.items() if (name, suffix) != ("text", ".npz")})
            fields = block.fields(next(iter(block.answers)))
            rows += len(block)
            samples += int(fields["samples_used"].sum())
            if "abstain" in fields:
                abstained = (abstained or 0) + int(fields["abstain"].sum())
    for name in sorted(summary.wide):
        runner.notices.append(
            f"{output} holds a summary of {name!r}. For all its values, write .npz, .parquet or .jsonl."
        )
    return Totals(rows, samples / rows, abstained, pictures)
