"""onnxdrop evaluate"""

from pathlib import Path
from typing import Annotated

import typer

from onnxdrop.atomic import check_output

from .. import options
from ..calibrating import (
    CalibrationFile,
    Coverage,
    FittedSamples,
    Head,
    IgnoreIndex,
    Labels,
    MaxError,
    MinSamples,
    OutputName,
    Risk,
    Sets,
    SplitSeed,
    Tolerance,
)
from ..console import JsonFlag, notice, say, say_json, say_table
from ..inputs import ClassNames, InputOptions, InputPaths, Task, with_input_options
from ..progress import progress_bar

Ood = Annotated[
    list[str] | None,
    typer.Option(
        "--ood", metavar="FILE", help="Rows from outside the model's domain, read as INPUT is. May be repeated."
    ),
]
Report = Annotated[
    Path | None, typer.Option("--report", metavar="FILE", help="Also write an HTML page. Needs the extra `plot`.")
]


@with_input_options
def command(
    model: options.Model,
    inputs: InputPaths,
    *,
    labels: Labels,
    calibration: CalibrationFile = None,
    ood: Ood = None,
    report: Report = None,
    coverage: Coverage = None,
    risk: Risk = None,
    max_error: MaxError = None,
    sets: Sets = None,
    head: Head = None,
    by: Annotated[str | None, typer.Option("--by", metavar="COLUMN", help="Also give figures for each group.")] = None,
    samples: FittedSamples = None,
    sites: options.Sites = None,
    rate: options.Rate = None,
    task: Task = "auto",
    output_name: OutputName = None,
    tolerance: Tolerance = None,
    min_samples: MinSamples = None,
    class_names: ClassNames = None,
    ignore_index: IgnoreIndex = None,
    seed: SplitSeed = 0,
    rows: options.Rows = None,
    row_keys: options.RowKeys = None,
    shared_masks: options.SharedMasks = False,
    sure: options.Sure = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
    device: options.Device = "cpu",
    json: JsonFlag = False,
    reading: InputOptions,
) -> None:
    """Judge MC dropout against one plain pass, on labelled rows."""
    from onnxdrop.calibration.places import ROWS
    from onnxdrop.data import read_class_names
    from onnxdrop.evaluation.charts import require_matplotlib
    from onnxdrop.evaluation.evaluate import evaluate
    from onnxdrop.evaluation.evaluation import heading, tables

    if report is not None:
        check_output(report)
        require_matplotlib()
    with progress_bar(100, "evaluating") as advance:
        evaluation = evaluate(
            model,
            inputs or [],
            labels,
            calibration=calibration,
            ood=ood or None,
            coverage=coverage,
            risk=risk,
            max_error=max_error,
            sets=sets,
            head=head,
            by=by,
            samples=samples,
            sites=sites,
            rate=rate,
            task=options.tasks(task),
            output=output_name,
            tolerance=tolerance,
            min_samples=min_samples,
            class_names=None if class_names is None else read_class_names(class_names),
            ignore_index=ignore_index,
            read_options=reading.read_options(),
            seed=seed,
            rows=options.axis(rows),
            row_keys=row_keys,
            shared_masks=shared_masks,
            sure=sure,
            precision=precision,
            threads=threads,
            device=device,
            progress=lambda share: advance(100 * share),
        )
    for text in evaluation.notices:
        notice(text)
    for text in evaluation.warnings:
        notice(text, "warning")
    if json:
        say_json(evaluation.to_dict())
    else:
        say(heading(evaluation))
        for header, *lines in tables(evaluation):
            say()
            say_table(header, lines)
        if evaluation.over != ROWS:
            say(f"\nguarantee: {evaluation.guarantee}")
        say(f"\nverdict: {evaluation.summary}")
    if report is not None:
        evaluation.save_report(report)
        notice(f"wrote {report}")
