"""onnxdrop calibrate"""

from typing import TYPE_CHECKING

from onnxdrop.atomic import check_output
from onnxdrop.options import FOR_CALIBRATE

from .. import options
from ..console import JsonFlag, notice, say, say_json, say_table
from ..progress import progress_bar

if TYPE_CHECKING:
    from onnxdrop.fits.fit import Fit
    from onnxdrop.fits.stored import Record


@options.with_flags(FOR_CALIBRATE)
def command(
    model: options.Model,
    inputs: options.InputPaths,
    *,
    labels: options.Labels,
    output: options.Output,
    output_name: options.OutputName = None,
    json: JsonFlag = False,
    asked: options.Asked,
) -> None:
    """Fit the uncertainty to labelled rows, for `mc-infer --calibration`."""
    from onnxdrop.calibration.calibrate import calibrate
    from onnxdrop.fits.dense import guarantee

    check_output(output)
    with progress_bar(100, "calibrating") as advance:
        calibration = calibrate(
            model, inputs or [], labels, output=output_name, progress=lambda share: advance(100 * share), **asked
        )
    calibration.save(output)
    for text in calibration.notices:
        notice(text)
    record = calibration.record
    if json:
        promised = {"guarantee": guarantee(record.over, record.coverage)} if record.over else {}
        say_json({"file": str(output), **record.summary(), "notices": calibration.notices, **promised})
    else:
        _describe(record)
        say(f"wrote {output}")


def _describe(record: "Record[Fit]") -> None:
    from onnxdrop.fits.classifier import ClassifierFit
    from onnxdrop.fits.dense import guarantee
    from onnxdrop.fits.regressor import RegressorFit
    from onnxdrop.fits.risk import CONFIDENCE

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
    rate = "" if sampling.get("rate") is None else f" at rate {sampling['rate']:g}"
    extras = "".join(f"; {name} {value}" for name in ("sure", "precision") if (value := sampling.get(name)))
    drawn = "one pass" if record.method else f"{sampling['samples']} samples; sites {sampling['sites']}{rate}"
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
        held = f"{bank.rows} {'means over rows' if bank.pooled else 'rows'}"
        say(f"novelty: a bank of {held} of {bank.tensor}, at a false-alarm rate of {bank.false_alarm:g}")
    if record.risk and fit.risk and (step := fit.risk.step(record.risk)) is not None:
        answered, wrong = fit.risk.answered[step], fit.risk.wrong[step]
        share = f"{answered / fit.risk.rows:.0%} of the held-out rows are answered, {wrong} of them wrongly"
        say(f"risk {record.risk:g}, with {CONFIDENCE:.0%} confidence: {share}")
