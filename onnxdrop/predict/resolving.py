"""The one place where a caller's options, a calibration's and the defaults become the options of a run."""

import os
import secrets
from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from onnxdrop import model_io
from onnxdrop.card import stated_card, training_config
from onnxdrop.engine.outputs import declared_outputs
from onnxdrop.errors import ModelError, OptionError
from onnxdrop.fits import stored
from onnxdrop.fits.applying import check_goal
from onnxdrop.fits.classifier import ClassifierFit
from onnxdrop.fits.detector import DetectorFit
from onnxdrop.fits.fit import Fit
from onnxdrop.fits.stored import FIXED, Record
from onnxdrop.graph.protos import subgraphs
from onnxdrop.notices import Notices
from onnxdrop.options import FIELDS, Options
from onnxdrop.options.decision import EACH_CLASS, ONE_PASS, OVER_ROWS, SMALLEST_SETS
from onnxdrop.options.declaring import flag_of, names_in
from onnxdrop.options.sampling import AUTO, FOR_ONE_PASS, Sampling
from onnxdrop.passes.find import has_dropout
from onnxdrop.passes.sites import choose_sites
from onnxdrop.passes.sites.spec import MAIN_ONLY
from onnxdrop.runtime.providers import FAST, FLOAT16, INT8
from onnxdrop.tasks import NAMES, task_named
from onnxdrop.tasks.common.choosing import plainest_task
from onnxdrop.tasks.common.task import PIXELS, TOKENS, VALUES

Asked = Mapping[str, Any]


@runtime_checkable
class HoldsRecord(Protocol):
    """As `onnxdrop.Calibration` does."""

    record: Record[Fit]


CalibrationSource = HoldsRecord | str | os.PathLike[str] | None


def record_of(calibration: CalibrationSource) -> Record[Fit] | None:
    if calibration is None:
        return None
    if isinstance(calibration, str | os.PathLike):
        return stored.load(calibration)
    if not isinstance(calibration, HoldsRecord):
        raise OptionError(f"calibration must be a Calibration or its file's path, but is {calibration!r:.60}.")
    return calibration.record


def with_drawn_seed(asked: Asked) -> dict[str, Any]:
    return {**asked, "seed": secrets.randbits(32)} if asked.get("seed", 0) is None else dict(asked)


def resolve(
    model: model_io.Model, asked: Asked, calibration: Record[Fit] | None, notices: Notices, *, reads_texts: bool = False
) -> Options:
    """`asked` holds what the caller gave. A calibration fills in the rest, and refuses what it does not hold for.

    Only with `reads_texts` can the model's own task be one that answers in a text's words.
    """
    values = {name: value for name, value in asked.items() if value is not None}
    if "outputs" in values:
        values["outputs"] = _output_names(model, values["outputs"])
    if values.get("method") == ONE_PASS:
        given = (name for name in names_in(Sampling, without=FOR_ONE_PASS) if name in values)
        for name in (name for name in (*given, "max_cost") if values.get(name) not in (None, FIELDS[name].default)):
            raise OptionError(
                f"--method {ONE_PASS} draws no samples, so {flag_of(name)} has no effect. Leave one of them out."
            )
        values["one_pass"] = True
    for name in (name for name in ("image_size", "image_resize") if name in values and "tile" in values):
        raise OptionError(f"--tile keeps each image's size, so {flag_of(name)} has no effect. Leave one of them out.")
    if values.get("head") and values.get("task", AUTO) == AUTO:
        values["task"] = plainest_task(VALUES)
    if calibration is not None:
        values = _completed(model, values, calibration)
    elif values.get("task", AUTO) == AUTO and "outputs" not in values:
        values["task"] = _stated_task(model, reads_texts)
    if isinstance(values.get("sites"), str) and not any(any(subgraphs(n.attribute)) for n in model.proto.graph.node):
        values["sites"] = values["sites"].removesuffix(f",{MAIN_ONLY}")
    options = Options.of(values)
    if calibration is not None:
        check_goal(calibration, options.decision.coverage, options.decision.risk)
    elif options.sampling.tolerance is None and options.sampling.min_samples != FIELDS["min_samples"].default:
        notices.add("no-effect", "--min-samples has no effect without --tolerance.")
    return options


def calibrated_sampling(record: Record[Fit]) -> dict[str, Any]:
    """All the sampling options under which a calibration gives its results."""
    keys = {"row_keys": record.row_keys} if record.row_keys else {}
    taps = {"taps": record.novelty.taps} if record.novelty else {}
    return record.fixed | {"seed": record.seed, "calibrated": True} | keys | taps


def _stated_task(model: model_io.Model, reads_texts: bool) -> str:
    """The card's, if the graph has the outputs for it."""
    if (name := stated_card(model).task) is None or ((task := task_named(name)).texts and not reads_texts):
        return AUTO
    try:
        task.pick(list(declared_outputs(model.proto).values()))
    except ModelError:
        return AUTO
    return name


def _output_names(model: model_io.Model, given: Any) -> list[str]:
    """A flag holds a comma list, unless a tensor has that very name."""
    graph = model.proto.graph
    texts = [given] if isinstance(given, str) else list(given)
    if not any(isinstance(text, str) and "," in text for text in texts):
        return texts
    known = {value.name for value in graph.output} | {name for node in graph.node for name in node.output}
    return [name for text in texts for name in ([text] if text in known else map(str.strip, text.split(",")))]


def _completed(model: model_io.Model, asked: Asked, record: Record[Fit]) -> dict[str, Any]:
    fit = record.monte_carlo
    fixed = {name: FIELDS[name].default for name in FIXED} | record.fixed
    fixed |= {
        "sets": getattr(fit, "sets", None) or SMALLEST_SETS,
        "cover": OVER_ROWS if isinstance(fit, ClassifierFit | DetectorFit) and not fit.by_class else EACH_CLASS,
        "recall": getattr(fit, "recall", None),
        "head": record.head,
        "max_error": fit.risk and fit.risk.max_error,
    }
    if reading := _other_reading(record, asked.get("task")):
        fixed["task"] = reading
    same_dropout = _is_same_dropout(model, asked, fixed)
    for name, value in asked.items():
        if (
            name in fixed
            and not (same_dropout and name in ("sites", "rate"))
            and not _agrees(name, value, fixed, record)
        ):
            made = f"without {name}" if fixed[name] in (None, False) else f"with {name} {fixed[name]}"
            raise OptionError(
                f"the calibration was made {made}, and does not hold for {name} {value}. "
                "Leave that option out, or calibrate again with it."
            )
    if fixed["shared_masks"] and asked.get("seed", record.seed) != record.seed:
        raise OptionError(
            f"the calibration was made with shared masks, so it holds only for those of its seed, {record.seed}. "
            "Give that seed, or calibrate again."
        )
    defaults = {
        "coverage": record.coverage,
        "risk": record.risk,
        "ignore_index": record.ignore_index,
        "output_covers": record.output_covers,
        "remembered": record.reading,
    }
    return calibrated_sampling(record) | defaults | dict(asked) | fixed


def _agrees(name: str, asked: Any, fixed: Mapping[str, Any], record: Record[Fit]) -> bool:
    if asked in (AUTO, fixed[name], {record.output: fixed[name]}, {record.output: AUTO}):
        return True
    if name == "precision":
        return asked == FAST and fixed[name] in (INT8, FLOAT16)
    if name == "cover":
        return not isinstance(record.monte_carlo, ClassifierFit | DetectorFit)
    return name == "shared_masks" and asked is False


def _is_same_dropout(model: model_io.Model, asked: Asked, fixed: Mapping[str, Any]) -> bool:
    """The caller may spell the same sites and rates otherwise."""
    given = {name: fixed[name] if asked.get(name, AUTO) == AUTO else asked[name] for name in ("sites", "rate")}
    if given == {name: fixed[name] for name in given}:
        return True
    if fixed.get("one_pass"):
        return False
    own, config = has_dropout(model), training_config(model)
    try:
        wanted, made = (choose_sites(model.proto, each["sites"], each["rate"], own, config) for each in (given, fixed))
    except ModelError:
        return False
    return (wanted.existing, wanted.existing_rate, wanted.sites) == (made.existing, made.existing_rate, made.sites)


def _other_reading(record: Record[Fit], task: Any) -> str | None:
    """The task that a caller asks for, if it only decodes the calibrated probabilities in another way."""
    task = task.get(record.output) if isinstance(task, Mapping) and len(task) == 1 else task
    if not record.over or task not in NAMES:
        return None
    asked, made = task_named(task), task_named(record.task)
    is_alike = (asked.calibrator, asked.holds_probabilities) == (made.calibrator, made.holds_probabilities)
    return task if is_alike and asked.labelled_by in (None, PIXELS if record.over == PIXELS else TOKENS) else None
