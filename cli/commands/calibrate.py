"""onnxdrop calibrate"""

from typing import TYPE_CHECKING, Annotated

import typer

from onnxdrop.atomic import check_output

from .. import options
from ..calibrating import (
    Coverage,
    FalseAlarm,
    Head,
    IgnoreIndex,
    Labels,
    MaxError,
    MinSamples,
    OutputName,
    Risk,
    Sets,
    SplitSeed,
    Tolerance,
)
from ..console import JsonFlag, notice, say, say_json, say_table
from ..inputs import ClassNames, InputOptions, InputPaths, Task, with_input_options
from ..progress import progress_bar

if TYPE_CHECKING:
    from onnxdrop.calibration.fits import Fit
    from onnxdrop.calibration.stored import Record

MaxCost = Annotated[
    float | None,
    typer.Option(
        "--max-cost", metavar="PASSES", help="The most that the chosen sites may cost, in plain passes. By default 10."
    ),
]


@with_input_options
def command(
    model: options.Model,
    inputs: InputPaths,
    *,
    labels: Labels,
    output: options.Output,
    coverage: Coverage = None,
    risk: Risk = None,
    max_error: MaxError = None,
    method: Annotated[
        str, typer.Option("--method", metavar="mc|one-pass", help="Sample, or run the model once.")
    ] = "mc",
    sets: Sets = None,
    head: Head = None,
    novelty: Annotated[
        bool, typer.Option("--novelty/--no-novelty", help="Store a bank of the rows' features, to find unusual rows.")
    ] = True,
    false_alarm: FalseAlarm = 0.05,
    max_cost: MaxCost = None,
    samples: options.Samples = 30,
    sites: options.Sites = None,
    rate: options.Rate = None,
    task: Task = "auto",
    output_name: OutputName = None,
    tolerance: Tolerance = None,
    min_samples: MinSamples = None,
    class_names: ClassNames = None,
    ignore_index: IgnoreIndex = None,
    seed: SplitSeed = 0,
    rows: options.Rows = None,
    row_keys: options.RowKeys = None,
    shared_masks: options.SharedMasks = False,
    sure: options.Sure = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
    device: options.Device = "cpu",
    json: JsonFlag = False,
    reading: InputOptions,
) -> None:
    """Fit the uncertainty to labelled rows, for `mc-infer --calibration`."""
    from onnxdrop.calibration.calibrate import calibrate
    from onnxdrop.calibration.calibration import record_of
    from onnxdrop.calibration.conformal import DEFAULT_COVERAGE
    from onnxdrop.calibration.places import guarantee
    from onnxdrop.data import read_class_names

    check_output(output)
    with progress_bar(100, "calibrating") as advance:
        calibration = calibrate(
            model,
            inputs or [],
            labels,
            coverage=DEFAULT_COVERAGE if coverage is None else coverage,
            risk=risk,
            max_error=max_error,
            method=method,
            sets=sets or "lac",
            head=head,
            novelty=novelty,
            false_alarm=false_alarm,
            max_cost=max_cost,
            samples=samples,
            sites=sites,
            rate=rate,
            task=options.tasks(task),
            output=output_name,
            tolerance=tolerance,
            min_samples=min_samples,
            class_names=None if class_names is None else read_class_names(class_names),
            ignore_index=ignore_index,
            read_options=reading.read_options(),
            seed=seed,
            rows=options.axis(rows),
            row_keys=row_keys,
            shared_masks=shared_masks,
            sure=sure,
            precision=precision,
            threads=threads,
            device=device,
            progress=lambda share: advance(100 * share),
        )
    calibration.save(output)
    for text in calibration.notices:
        notice(text)
    record = record_of(calibration)
    if json:
        promised = {"guarantee": guarantee(record.over, record.coverage)} if record.over else {}
        say_json({"file": str(output), **record.summary(), **promised})
    else:
        _describe(record)
        say(f"wrote {output}")


def _describe(record: "Record[Fit]") -> None:
    from onnxdrop.calibration.classifier import ClassifierFit
    from onnxdrop.calibration.places import guarantee
    from onnxdrop.calibration.regressor import RegressorFit
    from onnxdrop.calibration.risk import CONFIDENCE

    if record.search:
        trials = [
            (
                trial.sites,
                f"{trial.rate:g}",
                "-" if trial.passes is None else f"{trial.passes:.1f}",
                "over the cost limit" if trial.log_loss is None else f"{trial.log_loss:.4f}",
            )
            for trial in record.search
        ]
        say_table(("sites", "rate", "passes", "log loss"), trials)
        say()
    sampling, fit = record.sampling, record.monte_carlo
    rate = "" if sampling.rate is None else f" at rate {sampling.rate:g}"
    extras = "".join(f"; {name} {value}" for name in ("sure", "precision") if (value := getattr(sampling, name)))
    drawn = "one pass" if record.method else f"{sampling.samples} samples; sites {sampling.sites}{rate}"
    say(f"{record.output}: {drawn}{extras}")
    if isinstance(fit, ClassifierFit):
        fitted = f"temperature {fit.temperature:.3g}"
    elif record.head:
        fitted = f"a variance model for a head of {record.head}"
    elif isinstance(fit, RegressorFit) and record.columns == 1:
        fitted = f"variance = {fit.scale[0]:.4g} x sampled variance + {fit.noise[0]:.4g}"
    else:
        fitted = f"a variance scale and a noise term for each of {record.columns} targets"
    say(f"{record.rows - fit.conformal.rows} tuning rows: {fitted}")
    say(f"{fit.conformal.rows} held-out rows: conformal thresholds, for a coverage of {record.coverage:g} by default")
    if record.over:
        say(f"guarantee: {guarantee(record.over, record.coverage)}")
    if bank := record.novelty:
        say(f"novelty: a bank of {bank.rows} rows of {bank.tensor}, at a false-alarm rate of {bank.false_alarm:g}")
    if record.risk and fit.risk and (step := fit.risk.step(record.risk)) is not None:
        answered, wrong = fit.risk.answered[step], fit.risk.wrong[step]
        share = f"{answered / fit.risk.rows:.0%} of the held-out rows are answered, {wrong} of them wrongly"
        say(f"risk {record.risk:g}, with {CONFIDENCE:.0%} confidence: {share}")
