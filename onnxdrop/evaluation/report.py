"""The evaluation as one HTML page, with no script and nothing to fetch."""

import base64
import html
import io
import math
import os
import re
from collections.abc import Sequence

from onnxdrop.atomic import replacing
from onnxdrop.evaluation import charts
from onnxdrop.evaluation.evidence import ChartData
from onnxdrop.extras import require
from onnxdrop.signature import Array

# Control characters, overrides of the text's direction, and halves of surrogate pairs.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>onnxdrop evaluation</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; }
main { max-width: 1120px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.6em; margin-bottom: 0; }
h2 { font-size: 1.1em; margin: 1.6em 0 0.3em; }
p { overflow-wrap: anywhere; }
.quiet { color: #555; margin-top: 0.3em; }
.verdict, .warning { padding: 0.7em 1em; border-left: 4px solid #0072b2; background: #eef5fa; }
.warning { border-color: #d55e00; background: #fdf1e7; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; width: 100%; font-size: 0.88em; font-variant-numeric: tabular-nums; }
th, td { text-align: left; vertical-align: top; padding: 0.3em 0.7em; border-bottom: 1px solid #ddd; }
th, .figures td { white-space: nowrap; }
.rows td:not(:first-child) { overflow-wrap: anywhere; min-width: 7em; }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); gap: 0 2em; }
section img { width: 100%; }
td img { height: 72px; max-width: 144px; object-fit: contain; image-rendering: pixelated; }
.matrix table { width: auto; }
.matrix td:not(:first-child) { text-align: right; }
</style>
<main>
<h1>Does MC dropout beat one pass?</h1>
"""


def write_report(
    path: str | os.PathLike[str],
    evidence: ChartData,
    heading: str,
    summary: str,
    guarantee: str,
    tables: Sequence[Sequence[Sequence[str]]],
    warnings: Sequence[str],
    notices: Sequence[str],
) -> None:
    parts = [
        _HEAD,
        f'<p class="quiet">{_text(heading)}</p>',
        f'<p class="verdict"><b>Verdict:</b> {_text(summary)}</p>',
        *(f'<p class="warning"><b>Warning:</b> {_text(warning)}</p>' for warning in warnings),
        "<br>".join(_table(table, "figures") for table in tables),
        '<p class="quiet">Brackets hold 95% bootstrap intervals over the rows, with the fits held fixed.</p>',
        f'<p class="quiet"><b>Guarantee:</b> {_text(guarantee)}</p>',
        '<div class="charts">',
        *map(_section, charts.draw(evidence)),
        "</div>",
        *(_confusion(evidence.confusion, evidence.over) if evidence.confusion else ()),
        "<h2>The most uncertain rows</h2>",
        '<p class="quiet">After calibration. Rows count from 0.</p>',
        _table(evidence.doubtful, "rows", evidence.thumbnails),
        *(f'<p class="quiet">Notice: {_text(notice)}</p>' for notice in notices),
        "</main>\n</html>\n",
    ]
    with replacing(path) as temporary:
        temporary.write_bytes("\n".join(parts).encode())


def _text(text: str) -> str:
    return html.escape(_INVISIBLE.sub(lambda match: match.group().encode("unicode_escape").decode(), text))


def _table(lines: Sequence[Sequence[str]], style: str, pictures: Sequence[Array] = ()) -> str:
    """`pictures` has one for each line after the header."""
    rows = [[f"<th>{_text(cell)}</th>" for cell in lines[0]]]
    rows += [[f"<td>{_text(cell)}</td>" for cell in line] for line in lines[1:]]
    if pictures:
        for row, cell in zip(rows, ["<th>image</th>", *map(_thumbnail, pictures)], strict=True):
            row.insert(1, cell)
    return _framed(rows, style)


def _framed(rows: Sequence[Sequence[str]], style: str) -> str:
    body = "\n".join(f"<tr>{''.join(row)}</tr>" for row in rows)
    return f'<div class="scroll {style}"><table>\n{body}\n</table></div>'


def _thumbnail(picture: Array) -> str:
    buffer = io.BytesIO()
    require("PIL.Image", "plot", "the report").fromarray(picture).save(buffer, "PNG")
    source = "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()
    return f'<td><img alt="the image" src="{source}"></td>'


def _confusion(lines: Sequence[Sequence[str]], over: str) -> list[str]:
    """Each count is shaded by its share of its line."""
    rows = [[f"<th>{_text(cell)}</th>" for cell in lines[0]]]
    for name, *counts in lines[1:]:
        total = sum(map(int, counts)) or 1
        shaded = (
            f'<td style="background: rgba(0, 114, 178, {0.6 * math.sqrt(int(each) / total):.2f})">{each}</td>'
            for each in counts
        )
        rows.append([f"<th>{_text(name)}</th>", *shaded])
    caption = f'<p class="quiet">The {over} by their truth, down, and their calibrated prediction, across.</p>'
    return ["<h2>Confusion matrix</h2>", caption, _framed(rows, "matrix")]


def _section(chart: charts.Chart) -> str:
    source = "data:image/svg+xml;base64," + base64.b64encode(chart.svg).decode()
    image = f'<img alt="{_text(chart.title)}" src="{source}">'
    return f'<section><h2>{_text(chart.title)}</h2>{image}<p class="quiet">{_text(chart.caption)}</p></section>'
