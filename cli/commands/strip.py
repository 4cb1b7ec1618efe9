"""`onnxdrop strip`."""

import contextlib
import os
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnxdrop.atomic import check_output, note_read
from onnxdrop.errors import OnnxdropError, OptionError

from ..console import JsonFlag, notice, say, say_json
from ..dropouts import counted, say_dropouts

if TYPE_CHECKING:
    from onnxdrop.model_io import Model
    from onnxdrop.passes.strip import StripReport
    from onnxdrop.verify import Verification

# Enough rows of --input to show a difference, and few enough for one batch.
_VERIFIED_ROWS = 32


@dataclass(frozen=True)
class _Outcome:
    model: str
    output: Path | None
    report: "StripReport"
    verification: "Verification | None"


def command(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="Files, folders or Hugging Face names.", show_default=False)
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            metavar="FILE|FOLDER",
            readable=False,
            help="By default NAME.stripped.onnx, beside each MODEL. In a folder, each keeps its name.",
        ),
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Write nothing, and exit with 1 if any model holds dropout.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Also remove live dropout, and freeze BatchNormalization.")
    ] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Run the model before and after, and write nothing if they differ.")
    ] = False,
    inputs: Annotated[
        list[str] | None,
        typer.Option("--input", metavar="[NAME=]FILE", help="Data for --verify, instead of made-up data. Repeatable."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Remove dead dropout, and change nothing else."""
    if inputs and not verify:
        raise OptionError("--input gives the data for --verify. Add --verify, or leave out --input.")
    if check and (output or verify):
        raise OptionError(f"--check writes nothing, so {'-o' if output else '--verify'} has no effect. Leave one out.")
    several = len(models) > 1
    outputs = dict.fromkeys(models) if check else _outputs(models, output)
    printed: list[object] = []
    is_failure = False
    for model, target in outputs.items():
        try:
            outcome = _strip(model, target, force, verify, inputs)
        except OnnxdropError as error:
            if not several:
                raise
            notice(f"{model}: {error}", "error")
            printed.append({"model": str(model), "error": str(error)})
            is_failure = True
            continue
        is_failure |= check and bool(outcome.report.removed or outcome.report.kept)
        if json:
            printed.append(_as_json(outcome))
        elif check:
            _say_found(outcome)
        else:
            _say_done(outcome, f"{model}: " if several else "")
    if json:
        say_json(printed if several else printed[0])
    if is_failure:
        raise typer.Exit(1)


def _outputs(models: list[str], given: Path | None) -> dict[str, Path | None]:
    """Each model's output. All are checked before any is written."""
    from onnxdrop import model_io

    is_folder = given is not None and given.is_dir()
    if given and not is_folder and len(models) > 1:
        raise OptionError(f"for several models, -o must be a folder, but {given} is none. Create it, or leave out -o.")
    files = {}
    for model in models:
        # A model that is missing gets an error of its own.
        with contextlib.suppress(OnnxdropError):
            files[model], _ = model_io.locate(model)
    note_read(*files.values())
    outputs: dict[str, Path | None] = dict.fromkeys(models)
    sources: dict[str, str] = {}
    for model, file in files.items():
        if given is None:
            output = model_io.default_output(file, ".stripped.onnx")
        else:
            output = given / file.name if is_folder else given
        if files[other := sources.setdefault(os.path.realpath(output), model)] != file:
            raise OptionError(f"both {other} and {model} would be written to {output}. Strip them one by one.")
        if file.exists():
            check_output(output, in_place=None if is_folder else file)
        outputs[model] = output
    return outputs


def _strip(model: str, output: Path | None, force: bool, verify: bool, inputs: list[str] | None) -> _Outcome:
    from onnxdrop import model_io
    from onnxdrop.passes.strip import strip

    source = model_io.load(model)
    result = strip(source, force=force)
    verification = _verified(source, result.loaded, force, inputs) if verify else None
    if output:
        result.save(output)
        for remark in result.report.notices:
            notice(remark)
    return _Outcome(model, output, result.report, verification)


def _verified(source: "Model", stripped: "Model", force: bool, inputs: list[str] | None) -> "Verification":
    from onnxdrop import verify

    feeds = None
    if inputs:
        from onnxdrop.data.source import Source

        data = Source(inputs, verify.input_specs(source))
        feeds = next(data.batches(_VERIFIED_ROWS)).inputs
        for text in data.notices:
            notice(text)
    return verify.verify(source, stripped, force=force, inputs=feeds)


def _as_json(outcome: _Outcome) -> dict[str, object]:
    names = {"model": str(outcome.model), "output": outcome.output and str(outcome.output)}
    return names | asdict(outcome.report) | {"verified": outcome.verification and asdict(outcome.verification)}


def _say_found(outcome: _Outcome) -> None:
    found = (*outcome.report.removed, *outcome.report.kept)
    states = ", ".join(f"{count} {state}" for state, count in Counter(each.state for each in found).items())
    say(f"{outcome.model}: {counted(len(found), 'dropout')} ({states})" if found else f"{outcome.model}: no dropout")


def _say_done(outcome: _Outcome, heading: str) -> None:
    report, verification = outcome.report, outcome.verification
    say(f"{heading}removed {counted(len(report.removed), 'dropout')}")
    for reason, count in Counter(f"{each.state}: {each.reason}" for each in report.removed).items():
        say(f"  {count} {reason}")
    if report.kept:
        say(f"kept {len(report.kept)} that can be active, and that --force would remove")
        say_dropouts(report.kept)
    if verification:
        agreement = f"within {verification.tolerance:g}" if verification.tolerance else "identical"
        runs = counted(verification.runs, "run")
        say(f"verified: {counted(verification.outputs, 'output')} {agreement} in {runs} on {verification.runtime}")
    say(f"wrote {outcome.output}")
