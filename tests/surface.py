"""The public surface as lines of text. Programs depend on each line, so the pin only grows.

In public_surface/, a release's folder is frozen by a checksum. `python -m tests.surface` appends what is new to added/.
"""

import dataclasses
import functools
import importlib
import inspect
import sys
from pathlib import Path

import numpy as np
import typer.main

import onnxdrop

PINNED = Path(__file__).parent / "public_surface"
DIGITS = Path(__file__).parents[1] / "models" / "digits.onnx"
NOT_BUILT_BY_CALLERS = ("Batch", "Calibration", "Estimate", "Evaluation", "Fragment")


def parameters(name, function):
    """A line for each, so that a new optional one changes no other line."""
    yield f"{name}()"
    given = [
        each for each in inspect.signature(function).parameters.values() if each.name != "self" and each.name[0] != "_"
    ]
    for position, each in enumerate(given):
        place = "keyword" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else position
        yield f"{name}({place}: {each.replace(annotation=each.empty)})"


def members(name, kind):
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind) if not field.name.startswith("_"))
    # A member may move to a base class of ours. Those of other packages' classes are not ours to keep.
    ours = [each for each in reversed(kind.__mro__) if each.__module__.partition(".")[0] == "onnxdrop"]
    for key, value in {key: value for each in ours for key, value in vars(each).items()}.items():
        if key.startswith("_"):
            continue
        if isinstance(value, property | functools.cached_property):
            yield f"{name}.{key}"
        elif inspect.isroutine(value):
            yield from parameters(f"{name}.{key}", getattr(kind, key))


def module(name):
    loaded = importlib.import_module(name)
    for key in sorted(loaded.__all__):
        value, full = getattr(loaded, key), f"{name}.{key}"
        if not inspect.isclass(value):
            yield from parameters(full, value)
        elif issubclass(value, Exception):
            yield from (f"{full} is a {base.__name__}" for base in value.__bases__)
        else:
            if key not in NOT_BUILT_BY_CALLERS:
                yield from parameters(full, value)
            yield from members(full, value)


def results():
    """An example of each thing that callers get and never name or build, wherever its class lives."""
    x = np.loadtxt(DIGITS.with_suffix(".csv"), np.float32, delimiter=",")[:60]
    labels = np.loadtxt(DIGITS.with_name("digits-labels.csv"), np.int64)[:60]
    mc, stripped, enabled = onnxdrop.MonteCarlo(DIGITS), onnxdrop.strip(DIGITS), onnxdrop.enable(DIGITS)
    estimate = mc.run({"x": x})["logits"]
    evaluation = onnxdrop.evaluate(DIGITS, {"x": x}, labels, ood={"x": 1 - x}, by=labels % 2)
    comparison, calibration = evaluation.metrics["log_loss"], onnxdrop.calibrate(DIGITS, {"x": x}, labels)
    drift = onnxdrop.drift(DIGITS, {"x": x}, calibration)
    return {
        "CalibratedEstimate": calibration.apply(estimate),
        "Detection": evaluation.ood_scores["one_pass.entropy"],
        "Drift": drift,
        "Group": evaluation.groups["0"],
        "Shift": drift.tests["doubt"],
        "Comparison": comparison,
        "Figure": comparison.difference,
        "ExportReport": onnxdrop.mc_export(DIGITS).report,
        "RunReport": mc.report,
        "EnabledSite": enabled.report.sites[0],
        "EnableReport": enabled.report,
        "DropoutInfo": stripped.report.removed[0],
        "Result": stripped,
        "StripReport": stripped.report,
        "InputSpec": mc.inputs[0],
        "Results": onnxdrop.infer(mc, {"x": x[:1]}),
    }


def commands():
    from onnxdrop.cli.app import app

    for name, command in sorted(typer.main.get_command(app).commands.items()):
        for each in command.params:
            default = "required" if each.required else repr(each.default)
            yield from (f"onnxdrop {name} {flag} {default}" for flag in (*each.opts, *each.secondary_opts))


def base():
    """All that needs no extra."""
    for name in ("onnxdrop", "onnxdrop.errors", "onnxdrop.data", "onnxdrop.ops"):
        yield from module(name)
    for name, example in results().items():
        yield from members(name, type(example))
    yield from commands()


def extras():
    for name in ("onnxdrop.ray", "onnxdrop.torch"):
        yield from module(name)


def pinned(part, folder=PINNED):
    """The lines of every release, and those added since."""
    return {line for path in folder.glob(f"*/{part.__name__}.txt") for line in path.read_text().splitlines()}


def pin(part, folder=PINNED):
    """Append the new lines, and return the pinned ones that the code has lost."""
    known, found = pinned(part, folder), dict.fromkeys(part())
    with (folder / "added" / f"{part.__name__}.txt").open("a") as file:
        file.writelines(f"{line}\n" for line in found if line not in known)
    return sorted(known - found.keys())


if __name__ == "__main__":
    if lost := pin(base) + pin(extras):
        sys.exit("\n".join(["These are pinned, and must be restored in the code:", *lost]))
