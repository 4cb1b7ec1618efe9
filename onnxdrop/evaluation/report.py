"""The evaluation as one HTML page, with no script and nothing to fetch."""

import base64
import html
import os
import re
from collections.abc import Sequence

from onnxdrop.atomic import replacing
from onnxdrop.evaluation import charts
from onnxdrop.evaluation.evidence import ChartData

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
img { width: 100%; }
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
        "<h2>The most uncertain rows</h2>",
        '<p class="quiet">After calibration. Rows count from 0.</p>',
        _table(evidence.doubtful, "rows"),
        *(f'<p class="quiet">Notice: {_text(notice)}</p>' for notice in notices),
        "</main>\n</html>\n",
    ]
    with replacing(path) as temporary:
        temporary.write_bytes("\n".join(parts).encode())


def _text(text: str) -> str:
    return html.escape(_INVISIBLE.sub(lambda match: match.group().encode("unicode_escape").decode(), text))


def _table(lines: Sequence[Sequence[str]], style: str) -> str:
    rows = [
        "<tr>" + "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in line) + "</tr>"
        for tag, group in (("th", lines[:1]), ("td", lines[1:]))
        for line in group
    ]
    return f'<div class="scroll"><table class="{style}">\n' + "\n".join(rows) + "\n</table></div>"


def _section(chart: charts.Chart) -> str:
    source = "data:image/svg+xml;base64," + base64.b64encode(chart.svg).decode()
    image = f'<img alt="{_text(chart.title)}" src="{source}">'
    return f'<section><h2>{_text(chart.title)}</h2>{image}<p class="quiet">{_text(chart.caption)}</p></section>'
