from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from onnxdrop.atomic import check_output
from onnxdrop.errors import OptionError

from .. import options
from ..console import JsonFlag, notice, say, say_json
from ..dropouts import counted, say_dropouts

# Enough rows of --input to show a difference, and few enough for one batch.
_VERIFIED_ROWS = 32


def command(
    model: options.Model,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", readable=False, help="By default NAME.stripped.onnx, beside MODEL."
        ),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Also remove live dropout, and freeze BatchNormalization.")
    ] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Run the model before and after, and write nothing if they differ.")
    ] = False,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="[NAME=]FILE", help="Data for --verify, instead of made-up data. Repeatable."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Remove dead dropout, and change nothing else."""
    from onnxdrop import model_io
    from onnxdrop.passes.strip import strip

    if inputs and not verify:
        raise OptionError("--input gives the data for --verify. Add --verify, or leave out --input.")
    source = model_io.load(model)
    output = output or model.with_name(f"{model.name.removesuffix('.onnx')}.stripped.onnx")
    check_output(output, in_place=model)
    result = strip(source, force=force)
    report, verification = result.report, None
    if verify:
        from onnxdrop import verify as checking

        feeds = None
        if inputs:
            from onnxdrop.data.source import Source

            data = Source(inputs, checking.input_specs(source))
            feeds = next(data.batches(_VERIFIED_ROWS)).inputs
            for text in data.notices:
                notice(text)
        verification = checking.verify(source, result.loaded, force=force, inputs=feeds)
    result.save(output)

    for remark in report.notices:
        notice(remark)
    if json:
        verified = verification and asdict(verification)
        say_json({"model": str(model), "output": str(output), **asdict(report), "verified": verified})
        return
    say(f"removed {counted(len(report.removed), 'dropout')}")
    for reason, count in Counter(f"{each.state}: {each.reason}" for each in report.removed).items():
        say(f"  {count} {reason}")
    if report.kept:
        say(f"kept {len(report.kept)} that can be active, and that --force would remove")
        say_dropouts(report.kept)
    if verification:
        agreement = f"within {verification.tolerance:g}" if verification.tolerance else "identical"
        runs = counted(verification.runs, "run")
        say(f"verified: {counted(verification.outputs, 'output')} {agreement} in {runs} on {verification.runtime}")
    say(f"wrote {output}")
