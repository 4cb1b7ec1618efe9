"""What `mc-infer` and `select` print and record."""

import json
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnxdrop

from .console import say, say_table

if TYPE_CHECKING:
    from onnxdrop.engine.monte_carlo import MonteCarlo
    from onnxdrop.pipeline.job import Totals
    from onnxdrop.pipeline.listing import Shortlist

_CELL_WIDTH = 48
_BOUNDED = ("confidence", "probability", "entropy", "mutual_information", "angular_spread", "novelty", "score")
_RECORDS = {"entities": 20, "answers": 3, "objects": 10}


def metadata_of(model: Path, sampler: "MonteCarlo", settings: dict[str, Any]) -> dict[str, Any]:
    """What every result records of its run."""
    return {
        "onnxdrop": onnxdrop.__version__,
        "model": model.name,
        "model_hash": sampler.model_hash,
        "seed": sampler.seed,
        "samples": sampler.samples,
        "tasks": dict(sampler.tasks),
        "settings": settings,
    }


def print_json(head: dict[str, Any], rows: list[dict[str, Any]] | Path) -> None:
    """One object, with a row on each line. `rows` may be a .json result file, whose rows are then copied."""
    print(json.dumps(head | {"rows": []}, indent=2, allow_nan=False).removesuffix("]\n}"))
    if isinstance(rows, Path):
        with rows.open(encoding="ascii") as file:
            file.readline()
            shutil.copyfileobj(file, sys.stdout)
    else:
        print(",\n".join(json.dumps(row, allow_nan=False) for row in rows) + "\n]}")


def print_rows(shortlist: "Shortlist", outputs: list[str]) -> None:
    rows = shortlist.rows()
    prefix = f"{outputs[0]}." if len(outputs) == 1 else ""
    names = [name for name in rows[0] if name != "text"] + ["text"] * ("text" in rows[0])
    if "error" in names and not any(row["error"] for row in rows):
        names.remove("error")
    for output in outputs:
        # The name says what the index does, and a count that never varies is in the last line.
        if f"{output}.label" in names:
            names.remove(f"{output}.prediction")
        if output != outputs[0] or len({row[f"{output}.samples_used"] for row in rows}) == 1:
            names.remove(f"{output}.samples_used")
    if shortlist.column:
        say(f"The most uncertain rows, by {shortlist.column.removeprefix(prefix)}:")
    say_table(
        [name.removeprefix(prefix) for name in names], ([_cell(row[name], name) for name in names] for row in rows)
    )


def print_lists(shortlist: "Shortlist", listing: str) -> None:
    """A line for each of a row's first records."""
    lines: list[dict[str, Any]] = []
    for row in shortlist.rows():
        keys = {name: row[name] for name in ("row", "id") if name in row}
        found = row[listing]
        lines += [keys | record for record in found[: _RECORDS[listing]]] or [
            keys | {"note": row.get("error") or "none"}
        ]
        if listing != "answers" and len(found) > _RECORDS[listing]:
            lines.append(keys | {"note": f"and {len(found) - _RECORDS[listing]} more"})
    names = dict.fromkeys(name for line in sorted(lines, key=lambda line: "note" in line) for name in line)
    if shortlist.column:
        say(f"The most uncertain rows, by {shortlist.column}:")
    print_records(
        lines, [name for name in names if name != "probs" and not (name == "prediction" and "label" in names)]
    )


def print_records(records: list[dict[str, Any]], names: list[str]) -> None:
    say_table(names, ([_cell(record.get(name, ""), name) for name in names] for record in records))


def print_totals(
    totals: "Totals", sampler: "MonteCarlo", listed: int, output: Path | None, overlays: Path | None
) -> None:
    samples = "one pass each" if sampler.samples == 1 else f"{sampler.samples} samples each"
    if totals.samples_used != sampler.samples:
        samples = f"{totals.samples_used:.1f} samples each on average"
    rows = f"{totals.row_count:,} {'row' if totals.row_count == 1 else 'rows'}"
    say(f"\n{rows}, {samples}, seed {sampler.seed}, on {sampler.report.device}.")
    if totals.skipped:
        say(f"Skipped {totals.skipped:,}: the column `error` gives each one's reason.")
    if totals.abstained is not None:
        say(f"Abstained on {totals.abstained:,} ({totals.abstained / totals.row_count:.1%}).")
    if overlays:
        say(f"Wrote {totals.overlays:,} overlays to {overlays}.")
    if output:
        say(f"Wrote {output}.")
    elif listed < totals.row_count:
        say(f"Listed {listed}. Write them all with -o results.csv.")


def _cell(value: object, name: str) -> str:
    if value is None:
        return "nan"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return " ".join("nan" if each is None else f"{each:.1f}" for each in value)
    if isinstance(value, float):
        return f"{value:.2f}" if name == "share" else f"{value:.4f}" if name.endswith(_BOUNDED) else f"{value:.6g}"
    text = str(value) or "-"
    if len(text) <= _CELL_WIDTH:
        return text
    # The end of a path is what tells it from its neighbours.
    return f"...{text[3 - _CELL_WIDTH :]}" if name == "id" else f"{text[: _CELL_WIDTH - 3]}..."
