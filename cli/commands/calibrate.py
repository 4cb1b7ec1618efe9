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
    from onnxdrop.fits.guarantees import guarantee
    from onnxdrop.tasks.common.task import ROWS

    check_output(output)
    with progress_bar(100, "calibrating") as advance:
        calibration = calibrate(
            model, inputs or [], labels, output=output_name, progress=lambda share: advance(100 * share), **asked
        )
    calibration.save(output)
    for text in calibration.notices:
        notice(text)
    record = calibration.record
    promised = guarantee(record.monte_carlo, record.over or ROWS, record.coverage)
    if json:
        say_json({"file": str(output), **record.summary(), "notices": calibration.notices, "guarantee": promised})
    else:
        _describe(record, promised)
        say(f"wrote {output}")


def _describe(record: "Record[Fit]", promised: str) -> None:
    from onnxdrop.fits.guarantees import thresholds
    from onnxdrop.fits.risk import CONFIDENCE

    if record.search:
        trials = [
            (
                trial.sites,
                "-" if trial.rate is None else f"{trial.rate:g}",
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
    say(f"{record.rows // 2} tuning rows: {fit.describe()}")
    held_out = f"{record.rows - record.rows // 2} held-out rows: {thresholds(fit, record.coverage, record.class_names)}"
    say(f"{held_out}, for a coverage of {record.coverage:g} by default")
    say(f"guarantee: {promised}")
    if novelty := record.novelty:
        say(f"novelty: statistics of {' and '.join(novelty.taps)}, at a false-alarm rate of {novelty.false_alarm:g}")
    if record.risk and fit.risk and (step := fit.risk.step(record.risk)) is not None:
        answered, wrong = fit.risk.answered[step], fit.risk.wrong[step]
        share = f"{answered / fit.risk.rows:.0%} of the held-out rows are answered, {wrong} of them wrongly"
        say(f"risk {record.risk:g}, with {CONFIDENCE:.0%} confidence: {share}")
