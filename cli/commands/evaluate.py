"""onnxdrop evaluate"""

from pathlib import Path
from typing import Annotated

import typer

from onnxdrop.atomic import check_output
from onnxdrop.options import FOR_EVALUATE

from .. import options
from ..console import JsonFlag, notice, say, say_json, say_table
from ..progress import progress_bar

_MOST_CLASSES = 20

Ood = Annotated[
    list[str] | None,
    typer.Option(
        "--ood", metavar="FILE", help="Rows from outside the model's domain, read as INPUT is. May be repeated."
    ),
]
Report = Annotated[
    Path | None, typer.Option("--report", metavar="FILE", help="Also write an HTML page. Needs the extra `plot`.")
]


@options.with_flags(FOR_EVALUATE)
def command(
    model: options.Model,
    inputs: options.InputPaths,
    *,
    labels: options.Labels,
    output_name: options.OutputName = None,
    calibration: options.CalibrationFile = None,
    ood: Ood = None,
    by: Annotated[str | None, typer.Option("--by", metavar="COLUMN", help="Also give figures for each group.")] = None,
    report: Report = None,
    json: JsonFlag = False,
    asked: options.Asked,
) -> None:
    """Judge MC dropout against one plain pass, on labelled rows."""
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
            by=by,
            output=output_name,
            progress=lambda share: advance(100 * share),
            **asked,
        )
    for text in evaluation.notices:
        notice(text)
    for text in evaluation.warnings:
        notice(text, "warning")
    if json:
        say_json(evaluation.to_dict())
    else:
        say(heading(evaluation))
        for header, *lines in tables(evaluation, _MOST_CLASSES):
            say()
            say_table(header, lines)
        say(f"\nguarantee: {evaluation.guarantee}")
        say(f"\nverdict: {evaluation.summary}")
    if report is not None:
        evaluation.save_report(report)
        notice(f"wrote {report}")
