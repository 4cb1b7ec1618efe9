"""Arguments and options that several commands share. The library checks their values, once for every caller."""

from pathlib import Path
from typing import Annotated

import typer

from onnxdrop.errors import OptionError

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An .onnx file.", show_default=False, readable=False)]

Output = Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.", readable=False)]

Sites = Annotated[
    str | None,
    typer.Option(
        "--sites",
        metavar="SPEC",
        help="Where dropout goes: a comma list of auto (the default), existing, a kind (embedding, attention, "
        "attention-out, ffn, hidden, conv, head) or a tensor's name or glob, each with an optional =RATE, and last=N "
        "for the last N blocks. `onnxdrop inspect` lists the sites.",
    ),
]


def _rate(text: str) -> float | str:
    return text if text == "auto" else float(text)


Rate = Annotated[
    float | None,
    typer.Option(
        "--rate",
        metavar="P",
        parser=_rate,
        help="The share of elements to drop, from 0 to below 1. By default each node keeps its own; new ones get 0.1. "
        "In a command that reads rows, auto lowers that until the model's answers stand.",
    ),
]

Samples = Annotated[int, typer.Option("--samples", metavar="N", help="The number of samples for each row, at least 2.")]

Seed = Annotated[
    int | None, typer.Option("--seed", metavar="N", help="Fixes the masks. By default one is drawn, and reported.")
]

Threads = Annotated[
    int | None, typer.Option("--threads", metavar="N", help="The threads to compute on. By default, one for each core.")
]

Device = Annotated[str, typer.Option("--device", metavar="cpu|cuda|cuda:N|auto", help="Where the model runs.")]

Outputs = Annotated[
    list[str] | None,
    typer.Option(
        "--outputs", metavar="NAMES", help="A comma list of outputs or inner tensors. By default, all floats."
    ),
]

Rows = Annotated[
    str | None,
    typer.Option(
        "--rows",
        metavar="AXIS|none",
        help="The input's axis of rows, from 0, or none if the whole input is one row. By default it is found.",
    ),
]

RowKeys = Annotated[
    str | None,
    typer.Option(
        "--row-keys",
        metavar="position|content",
        help="What a row's masks follow from. By default its position, or with a calibration its content.",
    ),
]

SharedMasks = Annotated[bool, typer.Option("--shared-masks", help="Give all rows of a sample one mask.")]

Sure = Annotated[
    float | None, typer.Option("--sure", metavar="P", help="Do not sample a row whose plain pass is at least P sure.")
]

Precision = Annotated[
    str | None,
    typer.Option(
        "--precision",
        metavar="NAME",
        help="The arithmetic: exact (the default), int8 on the CPU, tf32 or float16 on a GPU, or fast for the best.",
    ),
]

MinScore = Annotated[
    float | None,
    typer.Option(
        "--min-score", metavar="P", help="For boxes, the least score of a detection. By default the usual one."
    ),
]

BoxFormat = Annotated[
    str | None,
    typer.Option("--box-format", metavar="xyxy|yxyx|cxcywh", help="For boxes, what the model's four numbers mean."),
]

OnError = Annotated[
    str,
    typer.Option(
        "--on-error",
        metavar="stop|skip",
        help="With skip, go on past a row that is unreadable or gives NaN, and say why.",
    ),
]

Portable = Annotated[
    bool,
    typer.Option(
        "--portable", help="Also define the custom operators in standard ONNX, so that any runtime runs them."
    ),
]

Inline = Annotated[
    bool, typer.Option("--inline", help="With --portable: write standard operators alone, as OpenVINO needs.")
]


def check_needed(flag: str, given: object, needed: str, present: object) -> None:
    """Refuse a flag that was given without the one that it needs."""
    if given is not None and present is None:
        raise OptionError(f"{flag} has no effect without {needed}. Add that, or leave it out.")


def tasks(text: str) -> str | dict[str, str]:
    """One task for all outputs, or OUTPUT=TASK for each."""
    if "=" not in text:
        return text
    return {name.strip(): task.strip() for name, _, task in (item.rpartition("=") for item in text.split(","))}


def axis(text: str | None) -> int | str | None:
    return int(text) if text and text.isascii() and text.isdigit() and len(text) < 9 else text


def output_names(lists: list[str] | None, known: list[str]) -> list[str] | None:
    """An output's own name may hold a comma."""
    return lists and [name for text in lists for name in ([text] if text in known else map(str.strip, text.split(",")))]
