"""`onnxdrop select`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from onnxdrop.atomic import check_output
from onnxdrop.errors import OptionError

from .. import options
from ..console import JsonFlag, notice, say
from ..inputs import BatchSize, ClassNames, InputOptions, InputPaths, Task, naming_the_way_out, with_input_options
from ..progress import progress_bar
from ..results import metadata_of, print_json, print_records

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


@with_input_options
@naming_the_way_out()
def command(
    model: options.Model,
    inputs: InputPaths,
    *,
    reading: InputOptions,
    count: Count,
    output: Output = None,
    method: Method = "power",
    skip: Skip = None,
    samples: options.Samples = 30,
    seed: options.Seed = None,
    task: Task = "auto",
    sites: options.Sites = None,
    rate: options.Rate = None,
    outputs: options.Outputs = None,
    rows: options.Rows = None,
    row_keys: options.RowKeys = None,
    shared_masks: options.SharedMasks = False,
    sure: options.Sure = None,
    precision: options.Precision = None,
    min_score: options.MinScore = None,
    box_format: options.BoxFormat = None,
    class_names: ClassNames = None,
    batch_size: BatchSize = None,
    threads: options.Threads = None,
    device: options.Device = "cpu",
    on_error: options.OnError = "stop",
    as_json: JsonFlag = False,
) -> None:
    """Pick the rows of a pool to label next."""
    import numpy as np

    from onnxdrop import model_io
    from onnxdrop.cells import objects
    from onnxdrop.data import read_class_names, write_results
    from onnxdrop.data.listed import Listed
    from onnxdrop.engine.monte_carlo import sampler_for, settings_of
    from onnxdrop.engine.settings import Settings
    from onnxdrop.pipeline.infer import notices_of
    from onnxdrop.pipeline.opening import with_names
    from onnxdrop.pipeline.select import Picker, needed_by
    from onnxdrop.writers.results import FORMAT, check_suffix

    if (needed := needed_by(method)) and (sure is not None or row_keys):
        raise OptionError(f"--method {method} draws every sample, with shared masks. Leave out --sure and --row-keys.")
    if output:
        check_suffix(output)
    check_output(output)
    how = dataclasses.replace(reading.read_options(), on_error=on_error)
    listed, loaded = Listed(map(Path, skip or ()), how), model_io.load(model)
    names = read_class_names(class_names) if class_names else None
    asked = {
        "sites": sites,
        "rate": rate,
        "task": options.tasks(task),
        "outputs": options.output_names(outputs, [value.name for value in loaded.proto.graph.output]),
    }
    settings = Settings.of(
        samples=samples, seed=seed, threads=threads, device=device, rows=options.axis(rows), row_keys=row_keys,
        shared_masks=shared_masks, sure=sure, precision=precision, min_score=min_score, box_format=box_format, **asked,
    )  # fmt: skip
    sampler = sampler_for(loaded, dataclasses.replace(with_names(settings, names, how), **needed))
    picker = Picker(sampler, count, method, listed, how, names)
    source = picker.runner.opener.open(inputs or [])
    try:
        with progress_bar(source.total, "sampling") as progress:
            picker.scan(source, batch_size, progress)
        picks = picker.picks()
    finally:
        for text in notices_of(picker.runner, source.notices):
            notice(text)
    recorded = (
        {"method": method}
        | {name: getattr(settings_of(sampler), name) for name, value in asked.items() if value is not None}
        | settings_of(sampler).extras()
        | reading.given()
    )
    metadata = metadata_of(model, sampler, recorded)
    if output:
        columns = {name: [pick[name] for pick in picks] for name in picks[0]}
        with write_results(output, metadata) as write:
            write({name: objects(v) if isinstance(v[0], str) else np.array(v) for name, v in columns.items()})
    if as_json:
        run = {
            "notices": notices_of(picker.runner, source.notices),
            "output": output and str(output),
            "row_count": picker.found.rows,
        }
        print_json({**FORMAT, **metadata, **run, "skipped": picker.found.unusable}, picks)
        return
    print_records(picks[:_LISTED] if output else picks, sorted(picks[0], key=lambda name: name == "text"))
    say(f"\nPicked {len(picks):,} of {picker.found.rows:,} rows by {method}, seed {sampler.seed}.")
    if picker.found.unusable:
        say(f"Left out {picker.found.unusable:,} that cannot be read, or that give NaN.")
    if output:
        say(f"Wrote {output}.")
