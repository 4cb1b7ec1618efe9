"""The names that the manual shows, as lines of text. `python -m tests.surface` appends the new ones to the pin.

A line leaves the pin only together with its upgrade step in the changelog.
"""

import dataclasses
import functools
import importlib
import inspect
import re
import sys
from pathlib import Path

import numpy as np
import typer.main

import onnxdrop
from onnxdrop.options import FLAGS

PINNED = Path(__file__).parent / "public_surface"
ROOT = Path(__file__).parents[1]
DIGITS = ROOT / "models" / "digits.onnx"
NOT_BUILT_BY_CALLERS = ("Batch", "Calibration", "Estimate", "Evaluation", "Fragment")


def parameters(name, function):
    """A line for each, so that a new optional one changes no other line."""
    yield f"{name}()"
    given = [
        each for each in inspect.signature(function).parameters.values() if each.name != "self" and each.name[0] != "_"
    ]
    for position, each in enumerate(given):
        if each.kind == each.KEYWORD_ONLY and each.name in FLAGS:
            continue  # Its flag is pinned, and both follow from one declaration.
        place = "keyword" if each.kind == each.KEYWORD_ONLY else position
        yield f"{name}({place}: {each.name}{'=' * (each.default is not each.empty)})"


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
            yield from (f"onnxdrop {name} {flag}" for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-")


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


@functools.cache
def words_of_the_manual():
    """Those that it sets as code. A flag stands for its keyword too."""
    pages = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")))
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", pages, re.S))
    return {word.strip("-").replace("-", "_") for word in re.findall(r"[\w-]+", code)}


def is_shown(line):
    """A parameter that is given by position needs no name."""
    *_, last = re.findall(r"[\w-]+", re.sub(r"\(\d+: \w+=?\)| is a \w+", "", line))
    return last.strip("-").replace("-", "_") in words_of_the_manual()


def shown(part):
    return [line for line in dict.fromkeys(part()) if is_shown(line)]


def pinned(part, folder=PINNED):
    return set((folder / f"{part.__name__}.txt").read_text().splitlines())


def pin(part, folder=PINNED):
    """Append the new lines, and return the pinned ones that the code or the manual has lost."""
    known, found = pinned(part, folder), shown(part)
    with (folder / f"{part.__name__}.txt").open("a") as file:
        file.writelines(f"{line}\n" for line in found if line not in known)
    return sorted(known - set(found))


if __name__ == "__main__":
    if lost := pin(base) + pin(extras):
        sys.exit("\n".join(["These are pinned, and must be restored:", *lost]))
