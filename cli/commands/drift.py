"""onnxdrop drift"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnxdrop.options import FOR_DRIFT

from .. import options
from ..console import JsonFlag, notice, say, say_json, say_table
from ..progress import progress_bar

if TYPE_CHECKING:
    from onnxdrop.evaluation.drift import Shift

_LISTED = 20


@options.with_flags(FOR_DRIFT)
def command(
    model: options.Model,
    inputs: options.InputPaths,
    *,
    calibration: Annotated[Path, typer.Option("--calibration", metavar="FILE", help="The rows to compare with.")],
    top: Annotated[int, typer.Option("--top", metavar="K", min=0, help="List the K rows that differ most.")] = 10,
    json: JsonFlag = False,
    asked: options.Asked,
) -> None:
    """Test, with no labels, whether new rows are still like the calibration's."""
    from onnxdrop.evaluation.drift import drift

    with progress_bar(100, "comparing") as advance:
        found = drift(model, inputs or [], calibration, top=top, progress=lambda share: advance(100 * share), **asked)
    for text in found.notices:
        notice(text)
    if json:
        say_json(found.to_dict())
        return
    lines = [
        (name if test.of is None else f"{name}: {test.of}", *_figures(test), "yes" if test.drifted else "no")
        for name, test in found.tests.items()
    ]
    say_table(("signal", "before", "now", "p-value", "drifted"), lines)
    if moved := list(found.columns.items()):
        say("\nThe columns that moved:")
        say_table(("column", "before", "now", "p-value"), [(name, *_figures(test)) for name, test in moved[:_LISTED]])
        if len(moved) > _LISTED:
            say(f"and {len(moved) - _LISTED:,} more, which --json lists.")
    if found.unusual:
        names = [name for name, value in found.unusual[0].items() if value is not None]
        say("\nThe rows that differ most:")
        cells = (
            [f"{row[name]:.4f}" if isinstance(row[name], float) else row[name] for name in names]
            for row in found.unusual
        )
        say_table(names, cells)
    verdict = "drifted" if found.drifted else "no drift found"
    sizes = f"{found.rows:,} rows against {found.reference_rows:,} of the calibration's"
    say(f"\n{verdict}: {sizes}, at a false-alarm rate of {found.false_alarm:g}.")


def _figures(test: "Shift") -> list[str]:
    return [*("-" if value is None else f"{value:.3g}" for value in (test.before, test.now)), f"{test.p_value:.2g}"]
