"""`mc-infer` for Python."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from onnxdrop.data import ReadOptions
from onnxdrop.engine.monte_carlo import MonteCarlo
from onnxdrop.pipeline.opening import Inputs
from onnxdrop.pipeline.rate import settle_rate
from onnxdrop.pipeline.stream import Calibration, Runner
from onnxdrop.writers.text import records


@dataclass(frozen=True)
class Results:
    """`rows` holds plain Python values, as the lines of a .jsonl result file do."""

    rows: list[dict[str, Any]]
    notices: tuple[str, ...]


def infer(
    monte_carlo: MonteCarlo,
    inputs: Inputs,
    *,
    read_options: ReadOptions | None = None,
    class_names: Sequence[str] | None = None,
    calibration: Calibration | None = None,
    coverage: float | None = None,
    risk: float | None = None,
) -> Results:
    """Each row's results in the user's terms, such as its entities, answers or objects.

    Args:
        inputs: files and folders; or by name, the arrays of the model's inputs or, with a tokenizer, lists of texts.
        calibration: as `--calibration`, it also brings its columns, reading options and class names.
    """
    runner = Runner(
        monte_carlo, read_options, class_names=class_names, calibration=calibration, coverage=coverage, risk=risk,
        numbered=False,
    )  # fmt: skip
    source = runner.opener.open(inputs)
    settle_rate(runner.sampler, source)
    steps = runner.steps(source, None, lambda _: None, {}, 0)
    rows = [row for step in steps for each in step.blocks for row in records(each.columns)]
    return Results(rows, notices_of(runner, source.notices))


def notices_of(runner: Runner, reading: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys((*runner.sampler.notices, *reading, *runner.notices)))
