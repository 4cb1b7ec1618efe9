"""The public surface as lines of text. `python -m tests.surface` writes them.

Programs depend on each line of a release, so the files in public_surface/ may gain lines, and never lose one.
"""

import dataclasses
import functools
import importlib
import inspect
from pathlib import Path

import typer.main

PINNED = Path(__file__).parent / "public_surface"
# Callers get these as results, and never name or build them.
RESULTS = {
    "onnxdrop.calibration.calibration": ["CalibratedEstimate"],
    "onnxdrop.calibration.comparison": ["Comparison", "Figure"],
    "onnxdrop.mc.export": ["ExportReport"],
    "onnxdrop.mc.monte_carlo": ["RunReport"],
    "onnxdrop.passes.conversion": ["EnabledSite"],
    "onnxdrop.passes.enable": ["EnableReport"],
    "onnxdrop.passes.found": ["DropoutInfo"],
    "onnxdrop.passes.result": ["Result"],
    "onnxdrop.passes.strip": ["StripReport"],
    "onnxdrop.signature": ["InputSpec"],
}
NOT_BUILT_BY_CALLERS = ("Batch", "Calibration", "Estimate", "Evaluation", "Fragment")


def parameters(name, function):
    """A line for each, so that a new optional one changes no other line."""
    yield f"{name}()"
    given = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    for position, each in enumerate(given):
        place = "keyword" if each.kind in (each.KEYWORD_ONLY, each.VAR_KEYWORD) else position
        yield f"{name}({place}: {each.replace(annotation=each.empty)})"


def members(name, kind):
    if dataclasses.is_dataclass(kind):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(kind) if not field.name.startswith("_"))
    for key, value in vars(kind).items():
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
    for home, names in RESULTS.items():
        for name in names:
            yield from members(name, getattr(importlib.import_module(home), name))
    yield from commands()


def extras():
    for name in ("onnxdrop.ray", "onnxdrop.torch"):
        yield from module(name)


if __name__ == "__main__":
    for part in (base, extras):
        (PINNED / f"{part.__name__}.txt").write_text("".join(f"{line}\n" for line in part()))
