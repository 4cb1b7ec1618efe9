"""`onnxdrop mc-infer`."""

import contextlib
import dataclasses
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from onnxdrop.errors import OptionError
from onnxdrop.options import FOR_INFER

from .. import options
from ..console import JsonFlag, NoticePrinter
from ..progress import progress_bar
from ..results import print_json, print_lists, print_rows, print_totals

_LISTED = 10

Output = Annotated[
    Path | None,
    typer.Option(
        "--output",
        "-o",
        metavar="FILE",
        help="Write every row's results: .csv, .tsv, .npz, .parquet, .jsonl, .json, or for boxes .coco.json.",
        readable=False,
    ),
]
Annotations = Annotated[
    Path | None,
    typer.Option("--labels", metavar="FILE", help="COCO's annotations, which give the ids for -o NAME.coco.json."),
]
KeepSamples = Annotated[bool, typer.Option("--keep-samples", help="Also write each sample, not only the statistics.")]
Top = Annotated[int | None, typer.Option("--top", metavar="K", min=1, help="List the K most uncertain rows.")]
TopBy = Annotated[
    str | None,
    typer.Option("--top-by", metavar="COLUMN", help="What ranks them, such as mutual_information. By default entropy."),
]
Overlays = Annotated[
    Path | None,
    typer.Option("--overlays", metavar="FOLDER", help="Draw maps and their doubt, or boxes, over the images, as PNG."),
]
RandomInput = Annotated[bool, typer.Option("--random-input", help="Run on made-up rows, for a first look.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on where the same command was stopped.")]


@options.with_flags(FOR_INFER)
def command(
    model: options.Model,
    inputs: options.InputPaths = None,
    *,
    output: Output = None,
    labels: Annotations = None,
    top: Top = None,
    top_by: TopBy = None,
    keep_samples: KeepSamples = False,
    overlays: Overlays = None,
    resume: Resume = False,
    random_input: RandomInput = False,
    as_json: JsonFlag = False,
    calibration: options.CalibrationFile = None,
    asked: options.Asked,
) -> None:
    """Predict with dropout on, many times over, and report each row's uncertainty."""
    if random_input == bool(inputs):
        raise OptionError("give either INPUT, such as a .csv or .npy file, or --random-input for a first look.")
    options.check_needed(asked, ["coverage", "risk"], "--calibration", calibration)
    options.check_needed(asked, ["min_samples"], "--tolerance", asked.get("tolerance", calibration))

    from onnxdrop.data.opening import RandomRows
    from onnxdrop.predict.delivery import Delivery
    from onnxdrop.predict.job import Job
    from onnxdrop.predict.monte_carlo import predictor_for

    delivery = Delivery(
        output=output,
        labels=labels,
        resume=resume,
        keep_samples=keep_samples,
        overlays=overlays,
        top=top,
        top_by=top_by,
        first=0 if as_json else _LISTED,
        for_terminal=not as_json,
    )
    predictor, printer = predictor_for(model, options.drawing_a_seed(asked, calibration), calibration), NoticePrinter()
    with contextlib.ExitStack() as stack:
        # JSON for every row waits in a file, so that it streams and an error leaves no half of it on stdout.
        spool = (
            Path(stack.enter_context(tempfile.TemporaryDirectory()), "rows.json")
            if as_json and not (output or top)
            else None
        )
        rows = inputs or RandomRows(predictor.options.sampling.seed)
        job = Job(predictor, rows, dataclasses.replace(delivery, output=spool or output))
        try:
            with progress_bar(job.total, "sampling") as progress:
                results = job.run(progress, on_start=lambda: printer.tell(job.notices))
        finally:
            printer.tell(job.notices)
        report = job.predictor.engine.report
        if as_json:
            print_json(results, output, spool, report=dataclasses.asdict(report))
            return
    if task := job.predictor.whole_task:
        print_lists(results, task)
    else:
        print_rows(results)
    print_totals(results, report.device, output, overlays)
