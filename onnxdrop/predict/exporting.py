"""A predictor as one ONNX model."""

from dataclasses import replace
from functools import partial
from typing import Any

from onnxdrop import model_io
from onnxdrop.data.feed import Context
from onnxdrop.data.photo_nodes import write_photo_input
from onnxdrop.data.remembering import inherited
from onnxdrop.data.stated import unopposed
from onnxdrop.engine.export import ExportReport, Form, build_export
from onnxdrop.engine.settings import Settings
from onnxdrop.errors import OptionError
from onnxdrop.fits import applying
from onnxdrop.fits.features import is_hidden
from onnxdrop.fits.fit import Fit
from onnxdrop.fits.stored import Record
from onnxdrop.notices import Notices
from onnxdrop.options import FOR_EXPORT
from onnxdrop.options.declaring import flag_of
from onnxdrop.options.keywords import with_keywords
from onnxdrop.options.reading import IMAGE
from onnxdrop.options.sampling import AUTO, CONTENT
from onnxdrop.passes.result import Result
from onnxdrop.predict.card import card_settings, read_card, usable_names
from onnxdrop.predict.resolving import Asked, CalibrationSource, record_of, resolve, with_drawn_seed


@with_keywords(FOR_EXPORT)
def mc_export(
    model: model_io.Source,
    *,
    calibration: CalibrationSource = None,
    portable: bool = False,
    inline: bool = False,
    seed_input: bool = False,
    with_preprocessing: bool = False,
    **options: Any,
) -> Result[ExportReport]:
    """A model with the same inputs, whose outputs `OUTPUT.FIELD` are what `infer` gives for these options.


    Args:
        calibration: a Calibration or its file, to build in at one coverage and risk.
        portable: also define the operators in standard ONNX, so that the model runs without the library.
        inline: with `portable`, write standard operators alone, for a runtime that has no functions.
        seed_input: take the seed from each request, as the int64 scalar `onnxdrop.seed`.
        with_preprocessing: take a photo's own pixels, as `image`, uint8 [n, height, width, 3].
    """
    form = Form(portable, inline, seed_input)
    return export(model_io.load(model), options, record_of(calibration), form, with_preprocessing)


def export(
    model: model_io.Model, asked: Asked, record: Record[Fit] | None, form: Form, with_preprocessing: bool
) -> Result[ExportReport]:
    notices = Notices()
    if record is not None:
        applying.check_model(record, model.sha256())
    options = resolve(model, with_drawn_seed(asked), record, notices)
    sampling, goal = options.sampling, options.decision
    if sampling.rate == AUTO:
        raise OptionError(
            f"rate must be a number from 0 to below 1, but is {AUTO!r}. To find one, run `onnxdrop mc-infer "
            "--rate auto` on some rows."
        )
    if sampling.is_adaptive:
        flag = "--sure" if sampling.tolerance is None else "--tolerance"
        raise OptionError(
            f"the calibration was made with {flag}, but an exported model always draws every sample. "
            f"Calibrate again without {flag}."
        )
    for name in (name for name in asked if name in IMAGE and not with_preprocessing):
        raise OptionError(f"{flag_of(name)} has no effect without --with-preprocessing. Add that, or leave it out.")
    card = read_card(model, options, record)
    reading = replace(options.reading, **unopposed(card.reading, options.reading) | inherited(options.reading))
    preprocess = partial(write_photo_input, Context(reading)) if with_preprocessing else None
    names = partial(usable_names, card, options, record)
    build = partial(build_export, model, form=form, class_names=names, preprocess=preprocess)
    if record is None:
        if asked.keys() & {"coverage", "risk"}:
            raise OptionError("coverage and risk have no effect without a calibration. Give one, or leave them out.")
        return build(Settings(**vars(sampling), **card_settings(card, options)))

    record = _without_rows(model, record, goal.risk, notices)
    # Keyed by position, all requests of one row would share their masks, and so one error.
    row_keys = sampling.row_keys or (CONTENT if sampling.keys_by_content(numbered=False) else None)
    sampling = replace(sampling, row_keys=row_keys, taps=sampling.taps if record.novelty else ())
    settings = Settings(**vars(sampling), **card_settings(card, options))
    built = build(settings, amend=applying.amendment(record, goal.coverage, goal.risk))
    told = tuple(Notices(built.report.notices, notices))
    built.report = replace(built.report, coverage=goal.coverage, risk=goal.risk, notices=told)
    return built


def _without_rows(model: model_io.Model, record: Record[Fit], risk: float | None, notices: Notices) -> Record[Fit]:
    """The bank of a calibration 2 can hold the rows themselves, which must not travel with a model."""
    if record.novelty is None or record.novelty.bank is None or is_hidden(model, record.novelty.tensor):
        return record
    problem = "the model has no hidden layer, so this older calibration's bank for novelty holds its rows"
    if record.monte_carlo.heeds_novelty(risk):
        raise OptionError(
            f"{problem}. They must not go into an export, but its decisions need them. Run `onnxdrop calibrate` again, "
            "which stores none."
        )
    notices.add("bank-left-out", f"{problem}, and the export has no novelty. `onnxdrop calibrate` now stores none.")
    return replace(record, novelty=None)
