"""`onnxdrop mc-infer`."""

import contextlib
import dataclasses
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from onnxdrop.atomic import check_output, files_read
from onnxdrop.errors import OptionError

from .. import options
from ..calibrating import CalibrationFile, Coverage, Risk
from ..console import JsonFlag, notice
from ..inputs import BatchSize, ClassNames, InputOptions, InputPaths, Task, naming_the_way_out, with_input_options
from ..progress import progress_bar
from ..results import metadata_of, print_json, print_lists, print_rows, print_totals

_LISTED = 10

Output = Annotated[
    Path | None,
    typer.Option(
        "--output",
        "-o",
        metavar="FILE",
        help="Write every row's results: .csv, .tsv, .npz, .parquet, .jsonl or .json.",
        readable=False,
    ),
]
Samples = Annotated[
    int | None, typer.Option("--samples", metavar="N", help="The samples for each row, at least 2.  [default: 30]")
]
Tolerance = Annotated[
    float | None,
    typer.Option("--tolerance", metavar="E", help="Stop sampling a row once its standard error is under E."),
]
MinSamples = Annotated[
    int | None, typer.Option("--min-samples", metavar="N", help="With --tolerance, the fewest samples.  [default: 6]")
]
KeepSamples = Annotated[bool, typer.Option("--keep-samples", help="Also write each sample, not only the statistics.")]
Top = Annotated[int | None, typer.Option("--top", metavar="K", min=1, help="List the K most uncertain rows.")]
TopBy = Annotated[
    str | None,
    typer.Option("--top-by", metavar="COLUMN", help="What ranks them, such as mutual_information. By default entropy."),
]
Overlays = Annotated[
    Path | None,
    typer.Option("--overlays", metavar="FOLDER", help="Draw masks and their doubt, or boxes, over the images, as PNG."),
]
RandomInput = Annotated[bool, typer.Option("--random-input", help="Run on made-up rows, for a first look.")]
Resume = Annotated[bool, typer.Option("--resume", help="Go on where the same command was stopped.")]


@with_input_options
@naming_the_way_out()
def command(
    model: options.Model,
    inputs: InputPaths = None,
    *,
    reading: InputOptions,
    output: Output = None,
    samples: Samples = None,
    seed: options.Seed = None,
    task: Task = "auto",
    sites: options.Sites = None,
    rate: options.Rate = None,
    tolerance: Tolerance = None,
    min_samples: MinSamples = None,
    outputs: options.Outputs = None,
    rows: options.Rows = None,
    row_keys: options.RowKeys = None,
    shared_masks: options.SharedMasks = False,
    sure: options.Sure = None,
    precision: options.Precision = None,
    min_score: options.MinScore = None,
    box_format: options.BoxFormat = None,
    calibration: CalibrationFile = None,
    coverage: Coverage = None,
    risk: Risk = None,
    class_names: ClassNames = None,
    top: Top = None,
    top_by: TopBy = None,
    keep_samples: KeepSamples = False,
    overlays: Overlays = None,
    random_input: RandomInput = False,
    batch_size: BatchSize = None,
    threads: options.Threads = None,
    device: options.Device = "cpu",
    on_error: options.OnError = "stop",
    resume: Resume = False,
    as_json: JsonFlag = False,
) -> None:
    """Predict with dropout on, many times over, and report each row's uncertainty."""
    if random_input == bool(inputs):
        raise OptionError("give either INPUT, such as a .csv or .npy file, or --random-input for a first look.")
    options.check_needed("--coverage", coverage, "--calibration", calibration)
    options.check_needed("--risk", risk, "--calibration", calibration)
    options.check_needed("--resume", resume or None, "-o", output)
    options.check_needed("--top-by", top_by, "--top", top)
    options.check_needed("--min-samples", min_samples, "--tolerance", calibration if tolerance is None else tolerance)
    if batch_size is not None and batch_size < 1:
        raise OptionError(f"--batch-size must be at least 1, but is {batch_size}.")

    from onnxdrop import model_io
    from onnxdrop.calibration.calibration import Calibration, record_of, settle
    from onnxdrop.data import Source, read_class_names
    from onnxdrop.engine.monte_carlo import device_of, sampler_for, settings_of
    from onnxdrop.pipeline.answers import WHOLE
    from onnxdrop.pipeline.infer import notices_of
    from onnxdrop.pipeline.job import run_job
    from onnxdrop.pipeline.journal import Header, Journal, digest
    from onnxdrop.pipeline.listing import Shortlist
    from onnxdrop.pipeline.opening import with_names
    from onnxdrop.pipeline.rate import settle_rate
    from onnxdrop.pipeline.stream import Runner
    from onnxdrop.writers.results import DELIMITERS, FORMAT, check_suffix

    suffix = output and check_suffix(output)
    if keep_samples and (suffix in DELIMITERS or not (output or as_json)):
        raise OptionError("--keep-samples needs a place for them: --json, or -o with .npz, .parquet, .jsonl or .json.")
    check_output(output)
    journal = Journal(output, resume) if output else None
    if journal and journal.earlier and seed is None:
        seed = journal.earlier.seed

    loaded = model_io.load(model)
    of_model = len(files_read())
    asked: dict[str, Any] = {
        "sites": sites,
        "rate": rate,
        "task": options.tasks(task),
        "tolerance": tolerance,
        "min_samples": min_samples,
        "outputs": options.output_names(outputs, [value.name for value in loaded.proto.graph.output]),
    }
    fitted = Calibration.load(calibration) if calibration else None
    if fitted:
        fitted.check(loaded.sha256(), coverage, risk)
    names = read_class_names(class_names) if class_names else None
    settings = settle(
        fitted, numbered=True, samples=samples, seed=seed, threads=threads, device=device, rows=options.axis(rows),
        row_keys=row_keys, shared_masks=shared_masks, sure=sure, precision=precision, min_score=min_score,
        box_format=box_format, **asked,
    )  # fmt: skip
    how = dataclasses.replace(reading.read_options(), on_error=on_error)
    sampler = sampler_for(loaded, with_names(settings, names, how))
    runner = Runner(
        sampler, how, class_names=names, keep_samples=keep_samples, calibration=fitted, coverage=coverage, risk=risk
    )
    source = runner.opener.open(inputs) if inputs else Source.random(sampler.inputs, seed=sampler.seed)
    settle_rate(sampler, source)
    answering = [WHOLE] if settings.listed else list(sampler.outputs)
    recorded = (
        {
            name: getattr(settings_of(sampler), name)
            for name in asked
            if (fitted.settings() if fitted else asked)[name] is not None
        }
        | settings_of(sampler).extras()
        | {"device": str(device_of(sampler))}
        | ({"batch_size": batch_size} if batch_size else {})
        | ({"on_error": on_error} if runner.skips else {})
        | reading.given()
    )
    metadata = metadata_of(model, sampler, recorded)
    if fitted and calibration:
        record = record_of(fitted)
        goal = {"coverage": coverage or record.coverage, "risk": risk or record.risk}
        metadata["calibration"] = {"file": calibration.name} | {name: value for name, value in goal.items() if value}
        top_by = top_by or ("novelty" if record.novelty and record.monte_carlo.is_blind else None)

    told: list[str] = []

    def tell() -> None:
        for text in notices_of(runner, source.notices):
            if text not in told:
                told.append(text)
                notice(text)

    if random_input and reading.given():
        source.notices.append("options for reading files have no effect with --random-input.")
    if resume and journal and not journal.earlier:
        source.notices.append(f"no stopped run of {output} was found, so this one starts at the first row.")
    tell()
    # JSON for every row waits in a file, so that it streams and an error leaves no half of it on stdout.
    spooled = as_json and not output and not top
    shortlist = Shortlist(top or (0 if as_json else _LISTED), answering, ranked=bool(top), by=top_by)
    with tempfile.TemporaryDirectory() if spooled else contextlib.nullcontext() as folder:
        target = Path(folder, "rows.json") if folder else output
        with contextlib.ExitStack() as stack:
            # What was skipped or assumed often explains an error, so it is told then too.
            stack.callback(tell)
            if journal and output:
                facts = {
                    "the model": sampler.model_hash,
                    "an input": digest(files_read()[of_model:], inputs),
                    "a setting": digest((), metadata, names, keep_samples, top, top_by, overlays, as_json),
                }
                folders = [output.resolve().parent, *filter(None, [overlays])]
                stack.enter_context(journal.open(Header(sampler.seed, facts), folders))
            totals = run_job(
                runner,
                source,
                output=target,
                metadata=metadata,
                shortlist=shortlist,
                list_in_full=as_json,
                model=loaded.proto,
                overlays=overlays,
                batch_size=batch_size,
                progress=stack.enter_context(progress_bar(source.total, "sampling")),
                journal=journal,
            )
        if as_json:
            run = {"report": dataclasses.asdict(sampler.report), "notices": told, "output": output and str(output)}
            head = {**FORMAT, **metadata, **run, **dataclasses.asdict(totals), "ranked_by": shortlist.column}
            print_json(head, target if spooled and target else shortlist.rows())
            return
    if settings.listed:
        print_lists(shortlist, str(settings.listed.listing))
    else:
        print_rows(shortlist, answering)
    print_totals(totals, sampler, len(shortlist.rows()), output, overlays)
