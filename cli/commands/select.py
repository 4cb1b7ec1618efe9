"""`onnxdrop select`."""

from pathlib import Path
from typing import Annotated

import typer

from onnxdrop.options import FOR_SELECT

from .. import options
from ..console import JsonFlag, NoticePrinter, say
from ..progress import progress_bar
from ..results import print_json, print_records, without_idle_columns

_LISTED = 10

Count = Annotated[int, typer.Option("-n", "--count", metavar="N", min=1, help="The number of rows to pick.")]
Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE", help="Write the picks, in any result format.", readable=False),
]
Method = Annotated[str, typer.Option("--method", metavar="NAME", help="power, bald, batchbald, entropy or margin.")]
Skip = Annotated[
    list[str] | None,
    typer.Option(
        "--skip",
        metavar="FILE",
        help="Rows that have labels already: earlier picks, or numbers or ids. May be repeated.",
    ),
]


@options.with_flags(FOR_SELECT)
def command(
    model: options.Model,
    inputs: options.InputPaths,
    *,
    count: Count,
    output: Output = None,
    method: Method = "power",
    skip: Skip = None,
    as_json: JsonFlag = False,
    calibration: options.CalibrationFile = None,
    asked: options.Asked,
) -> None:
    """Pick the rows of a pool to label next."""
    from onnxdrop.predict.select import open_picker, selecting

    predictor = selecting(model, options.drawing_a_seed(asked, calibration), calibration, method)
    picker, printer = open_picker(predictor, count, method, list(map(Path, skip or ())), output), NoticePrinter()
    picker.predictor, source = predictor.opened(inputs or [])
    try:
        with progress_bar(source.total, "sampling") as progress:
            picker.scan(source, progress)
        results = picker.finish(source.notices, source.opened.context.decided, output)
    finally:
        printer.tell([*picker.predictor.notices, *source.notices, *picker.notices])
    if as_json:
        print_json(results, output)
        return
    picks, totals = results.rows, results.totals
    print_records(picks[:_LISTED] if output else picks, without_idle_columns(picks))
    say(f"\nPicked {len(picks):,} of {totals['row_count']:,} rows by {method}, seed {results.metadata['seed']}.")
    if totals["skipped"]:
        say(f"Left out {totals['skipped']:,} that cannot be read, or that give NaN.")
    if output:
        say(f"Wrote {output}.")
