from dataclasses import asdict
from typing import Annotated

import typer

from onnxdrop.atomic import check_output

from .. import options
from ..console import JsonFlag, notice, say, say_json, say_table
from ..dropouts import counted, rate_text


@options.with_flags(["sites", "rate"])
def command(
    model: options.Model,
    output: options.Output,
    mode: Annotated[
        str,
        typer.Option(
            metavar="mc|train",
            help="mc keeps dropout on and freezes BatchNormalization; train keeps the model's own switches.",
        ),
    ] = "mc",
    variant: Annotated[
        str | None, typer.Option(metavar="inverted|classic|alpha", help="By default each node keeps its own.")
    ] = None,
    inputs: Annotated[
        str,
        typer.Option(
            metavar="keys,ratio,active", show_default=False, help="Which of these become inputs of the model."
        ),
    ] = "",
    portable: options.Portable = False,
    inline: options.Inline = False,
    json: JsonFlag = False,
    *,
    asked: options.Asked,
) -> None:
    """Switch dropout on, with operators that runtimes keep."""
    from onnxdrop import model_io
    from onnxdrop.passes.enable import enable

    source = model_io.load(model)
    check_output(output, in_place=source.path)
    names = [name.strip() for name in inputs.split(",") if name.strip()]
    result = enable(source, mode, variant=variant, inputs=names, portable=portable, inline=inline, **asked)
    result.save(output)
    report = result.report
    for text in report.notices:
        notice(text)
    if json:
        say_json({"model": str(model), "output": str(output), **asdict(report)})
        return
    say_table(
        ("site", "tensor", "place", "kind", "rate"),
        ((each.site, each.name, each.place or "main", each.kind, rate_text(each.rate)) for each in report.sites),
    )
    if report.inputs:
        say(f"new inputs: {', '.join(report.inputs)}")
    say(f"wrote {output} with {counted(len(report.sites), 'site')}")
