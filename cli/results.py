"""What `mc-infer` and `select` print."""

import json
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .console import say, say_table

if TYPE_CHECKING:
    from onnxdrop.predict.results import Results
    from onnxdrop.tasks.common.task import Task

_CELL_WIDTH = 48
_BOUNDED = ("confidence", "probability", "entropy", "mutual_information", "angular_spread", "novelty", "score")


def print_json(results: "Results", output: Path | None, spool: Path | None = None, **more: Any) -> None:
    """One object, with a row on each line. With a `spool`, a .json result file, its rows are copied."""
    from onnxdrop.writers.results import FORMAT

    notices = {"notices": results.notices, "notice_codes": [notice.code for notice in results.notices]}
    head = {**FORMAT, **results.metadata, **more, **notices, "output": output and str(output), **results.totals}
    print(json.dumps(head | {"rows": []}, indent=2, allow_nan=False).removesuffix("]\n}"))
    if spool:
        with spool.open(encoding="ascii") as file:
            file.readline()
            shutil.copyfileobj(file, sys.stdout)
    else:
        print(",\n".join(json.dumps(row, allow_nan=False) for row in results.rows) + "\n]}")


def without_idle_columns(rows: list[dict[str, Any]]) -> list[str]:
    """The names of the others, with the text last."""
    idle = [name for name in ("error", "truncated") if not any(row.get(name) for row in rows)]
    return sorted((name for name in rows[0] if name not in idle), key=lambda name: name == "text")


def print_rows(results: "Results") -> None:
    rows, outputs = results.rows, list(results.metadata["tasks"])
    prefix = f"{outputs[0]}." if len(outputs) == 1 else ""
    names = without_idle_columns(rows)
    for output in outputs:
        # The name says what the index does, and a count that never varies is in the last line.
        idle = [f"{output}.prediction"] * (f"{output}.label" in names)
        if output != outputs[0] or len({row.get(f"{output}.samples_used") for row in rows}) == 1:
            idle.append(f"{output}.samples_used")
        names = [name for name in names if name not in idle]
    if ranked_by := results.totals["ranked_by"]:
        say(f"The most uncertain rows, by {ranked_by.removeprefix(prefix)}:")
    say_table(
        [name.removeprefix(prefix) for name in names], ([_cell(row[name], name) for name in names] for row in rows)
    )


def print_lists(results: "Results", task: "Task") -> None:
    """A line for each of a row's first records."""
    if task.listing not in results.rows[0]:
        print_records(results.rows, without_idle_columns(results.rows))
        return
    lines: list[dict[str, Any]] = []
    for row in results.rows:
        keys = {name: row[name] for name in ("row", "id") if name in row}
        found = row[str(task.listing)]
        lines += [keys | record for record in found[: task.shown]] or [keys | {"note": row.get("error") or "none"}]
        if len(found) > task.shown and not task.is_ranking:
            lines.append(keys | {"note": f"and {len(found) - task.shown} more"})
    names = dict.fromkeys(name for line in sorted(lines, key=lambda line: "note" in line) for name in line)
    if ranked_by := results.totals["ranked_by"]:
        say(f"The most uncertain rows, by {ranked_by}:")
    print_records(
        lines,
        [name for name in names if name not in ("probs", "score") and not (name == "prediction" and "label" in names)],
    )


def print_records(records: list[dict[str, Any]], names: list[str]) -> None:
    say_table(names, ([_cell(record.get(name, ""), name) for name in names] for record in records))


def print_totals(results: "Results", device: str, output: Path | None, overlays: Path | None) -> None:
    totals, asked, count = results.totals, results.metadata["samples"], results.totals["row_count"]
    samples = "one pass each" if asked == 1 else f"{asked} samples each"
    if totals["samples_used"] != asked:
        samples = f"{totals['samples_used']:.1f} samples each on average"
    if (had_dropout := results.metadata.get("trained_with_dropout")) is not None:
        rate = results.metadata["settings"].get("rate")
        samples += " at the trained sites" * had_dropout + (
            f" at a rate of {rate:g}" if isinstance(rate, float) else ""
        )
    say(f"\n{count:,} {'row' if count == 1 else 'rows'}, {samples}, seed {results.metadata['seed']}, on {device}.")
    if totals["skipped"]:
        is_coco = str(output).lower().endswith(".coco.json")
        where = "they have no objects in COCO's results" if is_coco else "the column `error` gives each one's reason"
        say(f"Skipped {totals['skipped']:,}: {where}.")
    if totals["abstained"] is not None:
        say(f"Abstained on {totals['abstained']:,} ({totals['abstained'] / count:.1%}).")
    if overlays:
        say(f"Wrote {totals['overlays']:,} overlays to {overlays}.")
    if output:
        say(f"Wrote {output}.")
    elif len(results.rows) < count:
        say(f"Listed {len(results.rows)}. Write them all with -o results.csv.")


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
