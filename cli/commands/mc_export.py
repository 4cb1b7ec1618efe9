"""`onnxdrop mc-export`."""

from dataclasses import asdict
from typing import Annotated

import typer

from .. import options
from ..console import JsonFlag, notice, say, say_json
from ..dropouts import counted
from ..inputs import Task


def command(
    model: options.Model,
    output: options.Output,
    samples: options.Samples = 30,
    seed: Annotated[int, typer.Option("--seed", metavar="N", help="The default of the input onnxdrop.seed.")] = 0,
    sites: options.Sites = None,
    rate: options.Rate = None,
    task: Task = "auto",
    outputs: options.Outputs = None,
    portable: options.Portable = False,
    as_json: JsonFlag = False,
) -> None:
    """Write one model whose outputs are the Monte Carlo statistics."""
    from onnxdrop import model_io
    from onnxdrop.mc.export import mc_export

    loaded = model_io.load(model)
    result = mc_export(
        loaded,
        samples=samples,
        seed=seed,
        sites=sites,
        rate=rate,
        task=options.tasks(task),
        outputs=options.output_names(outputs, [value.name for value in loaded.proto.graph.output]),
        portable=portable,
    )
    result.save(output)
    report = result.report
    for text in report.notices:
        notice(text)
    if as_json:
        say_json({"model": str(model), "output": str(output), **asdict(report)})
        return
    say(f"outputs: {', '.join(report.outputs)}")
    say(f"wrote {output}: {report.samples} samples of {counted(len(report.sites), 'site')}, {report.plan}")
