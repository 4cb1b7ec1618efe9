"""`onnxdrop mc-export`."""

from dataclasses import asdict
from typing import Annotated

import typer

from onnxdrop.atomic import check_output
from onnxdrop.options import FOR_EXPORT

from .. import options
from ..console import JsonFlag, notice, say, say_json
from ..dropouts import counted


@options.with_flags(FOR_EXPORT)
def command(
    model: options.Model,
    output: options.Output,
    *,
    calibration: options.CalibrationFile = None,
    portable: options.Portable = False,
    inline: options.Inline = False,
    seed_input: Annotated[
        bool, typer.Option("--seed-input", help="Take the seed from each request, as the input onnxdrop.seed.")
    ] = False,
    with_preprocessing: Annotated[
        bool,
        typer.Option("--with-preprocessing", help="Take a photo's own pixels: `image`, uint8 [n, height, width, 3]."),
    ] = False,
    as_json: JsonFlag = False,
    asked: options.Asked,
) -> None:
    """Write one model whose outputs are the Monte Carlo statistics."""
    from onnxdrop.predict.exporting import mc_export

    options.check_needed(asked, ["coverage", "risk"], "--calibration", calibration)
    check_output(output)
    form = {"portable": portable, "inline": inline, "seed_input": seed_input, "with_preprocessing": with_preprocessing}
    result = mc_export(model, calibration=calibration, **form, **asked)
    result.save(output)
    report = result.report
    for text in report.notices:
        notice(text)
    if as_json:
        say_json({"model": str(model), "output": str(output), **asdict(report)})
        return
    say(f"outputs: {', '.join(report.outputs)}")
    sites_text = counted(len(report.sites), "site")
    calibrated = "" if report.coverage is None else f", calibrated for a coverage of {report.coverage:g}"
    calibrated += "" if report.risk is None else f" and a risk of {report.risk:g}"
    drawn = "one pass" if report.samples == 1 else f"{report.samples} samples of {sites_text}, {report.plan}"
    say(f"wrote {output}: {drawn}{calibrated}")
