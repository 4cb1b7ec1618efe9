"""`onnxdrop mc-export`."""

from dataclasses import asdict
from typing import Annotated, Any

import typer

from onnxdrop.atomic import check_output

from .. import options
from ..calibrating import CalibrationFile, Coverage, FittedSamples, Risk
from ..console import JsonFlag, notice, say, say_json
from ..dropouts import counted
from ..inputs import Task


def command(
    model: options.Model,
    output: options.Output,
    samples: FittedSamples = None,
    seed: Annotated[int, typer.Option("--seed", metavar="N", help="The default of the input onnxdrop.seed.")] = 0,
    sites: options.Sites = None,
    rate: options.Rate = None,
    task: Task = "auto",
    outputs: options.Outputs = None,
    rows: options.Rows = None,
    row_keys: options.RowKeys = None,
    shared_masks: options.SharedMasks = False,
    precision: options.Precision = None,
    calibration: CalibrationFile = None,
    coverage: Coverage = None,
    risk: Risk = None,
    portable: options.Portable = False,
    inline: options.Inline = False,
    seed_input: Annotated[
        bool, typer.Option("--seed-input", help="Make onnxdrop.seed a required input, as a browser needs to feed it.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Write one model whose outputs are the Monte Carlo statistics."""
    from onnxdrop import model_io
    from onnxdrop.calibration.calibration import Calibration
    from onnxdrop.engine.export import Form, build_export
    from onnxdrop.engine.settings import Settings

    options.check_needed("--coverage", coverage, "--calibration", calibration)
    options.check_needed("--risk", risk, "--calibration", calibration)
    check_output(output)
    loaded = model_io.load(model)
    asked: dict[str, Any] = {
        "samples": samples,
        "sites": sites,
        "rate": rate,
        "task": options.tasks(task),
        "outputs": options.output_names(outputs, [value.name for value in loaded.proto.graph.output]),
        "rows": options.axis(rows),
        "shared_masks": shared_masks,
        "precision": precision,
    }
    form = Form(portable, inline, seed_input)
    if calibration is None:
        result = build_export(loaded, Settings.of(seed=seed, row_keys=row_keys, **asked), form)
    else:
        fitted = Calibration.load(calibration)
        fitted.settings(**asked)
        result = fitted.mc_export(loaded, coverage=coverage, risk=risk, seed=seed, row_keys=row_keys, **form._asdict())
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
