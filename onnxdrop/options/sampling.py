"""The options that decide which samples are drawn, and those that only decide where and how fast."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Final

from onnxdrop import tasks
from onnxdrop.errors import OptionError
from onnxdrop.options.declaring import check_integer, check_number, option, store

POSITION, CONTENT, NO_ROWS, AUTO = "position", "content", "none", "auto"
# The sampling options that still matter to a single pass with no dropout.
FOR_ONE_PASS: Final = ("seed", "task", "outputs", "rows", "row_keys", "precision", "min_score", "box_format")
_MOST_THREADS: Final = 1024
_CHEAPER, _ROWS, _OUTPUTS = "Sampling for less", "Rows", "What the outputs mean"


def _rate(text: str) -> float | str:
    try:
        return text if text == AUTO else float(text)
    except ValueError:
        raise OptionError(f"--rate must be a number from 0 to below 1, or {AUTO}, but is {text!r}.") from None


def _tasks(text: str) -> str | dict[str, str]:
    """One task for all outputs, or OUTPUT=TASK for each."""
    if "=" not in text:
        return text
    return {name.strip(): task.strip() for name, _, task in (item.rpartition("=") for item in text.split(","))}


def _axis(text: str) -> int | str:
    return int(text) if text.isascii() and text.isdigit() and len(text) < 9 else text


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Those that only the model can judge are checked when it is read. Those with no flag are set by a calibration.

    Attributes:
        calibrated: the samples are for a calibration, which fits whatever the rate and the precision do to them.
        one_pass: the model runs once, with no dropout. That counts as one sample, with a spread of 0.
        taps: further tensors to read. Each estimate carries their means, and they are no outputs.
        coarse_keys: content ids are those of calibrations 2, which drop the small digits of a value.
        keep_clipped: a site stays even if a quantiser clips what it keeps, as in calibrations 1 and 2.
        rounds_input: int8 takes the products that read the raw input too, and no convolution, as in calibrations 2.
    """

    samples: int = option(30, int, "N", "The number of samples for each row, at least 2.")
    seed: int = option(
        0,
        int,
        "N",
        "Fixes the masks. By default a calibration's own; otherwise mc-infer and select draw one, and the rest take 0.",
        free=True,
    )
    sites: str | Sequence[str] | None = option(
        None,
        str,
        "SPEC",
        "Where dropout goes: a comma list of auto (the default), trained (as the model's config says), usual, "
        "existing, a kind (embedding, attention, attention-out, ffn, hidden, conv, head) or a tensor's name or glob, "
        "each with an optional =RATE, and last=N for the last N blocks. `onnxdrop inspect` lists the sites.",
    )
    rate: float | str | None = option(
        None,
        str,
        "P",
        "The share of elements to drop, from 0 to below 1. By default each node keeps its own, and new ones get the "
        "config's, or 0.1. Where rows are read, auto lowers that until the model's answers stand, as it does for the "
        "usual sites anyway.",
        parse=_rate,
    )
    task: str | Mapping[str, str] = option(
        AUTO,
        str,
        "TASK",
        f"{', '.join(tasks.NAMES)} or {AUTO}. Write OUTPUT=TASK,... for several.",
        parse=_tasks,
        section=_OUTPUTS,
    )
    outputs: Sequence[str] | None = option(
        None,
        list[str],
        "NAMES",
        "The outputs or inner tensors to compute. By default, all floats but attention maps, caches and inner states.",
        section=_OUTPUTS,
    )
    min_score: float | None = option(
        None, float, "P", "The least score of a detection. By default the usual one.", section=_OUTPUTS
    )
    box_format: str | None = option(
        None, str, "xyxy|yxyx|cxcywh", "What a detector's four numbers mean.", section=_OUTPUTS
    )
    tolerance: float | None = option(
        None, float, "E", "Stop sampling a row once its standard error is under E.", section=_CHEAPER
    )
    min_samples: int = option(6, int, "N", "With a tolerance, the fewest samples.", section=_CHEAPER)
    sure: float | None = option(
        None, float, "P", "Do not sample a row whose plain pass is at least P sure.", section=_CHEAPER
    )
    precision: str = option(
        "exact",
        str,
        "NAME",
        "The arithmetic: exact, int8 on the CPU, tf32 or float16 on a GPU, or fast for the device's best.",
        section=_CHEAPER,
    )
    rows: int | str | None = option(
        None,
        str,
        "AXIS|none",
        "The input's axis of rows, from 0, or none if the whole input is one row. By default it is found.",
        parse=_axis,
        section=_ROWS,
    )
    row_keys: str | None = option(
        None,
        str,
        "position|content",
        "What a row's masks follow from. By default its position, or with a calibration its content.",
        free=True,
        section=_ROWS,
    )
    shared_masks: bool = option(False, bool, None, "Give all rows of a sample one mask.", section=_ROWS)
    calibrated: bool = False
    one_pass: bool = False
    taps: tuple[str, ...] = ()
    coarse_keys: bool = False
    keep_clipped: bool = False
    rounds_input: bool = False

    def __post_init__(self) -> None:
        if self.outputs is not None:
            store(self, "outputs", [self.outputs] if isinstance(self.outputs, str) else list(self.outputs))
        check_integer(self, "seed", -(2**63), 2**63 - 1)
        if self.one_pass:
            store(self, "samples", 1)
        else:
            check_integer(self, "samples", 2, 2**31 - 1, " A spread needs two samples; 30 is usual.")
        check_integer(self, "min_samples", 2, 2**31 - 1)
        if self.rows not in (None, NO_ROWS):
            check_integer(self, "rows", 0, 63, f" Give the axis of the rows, counted from 0, or {NO_ROWS}.")
        if self.rate != AUTO and self.rate is not False:
            check_number(self, "rate", lambda rate: 0 <= rate < 1, "a number that is at least 0 and below 1")
        check_number(self, "tolerance", lambda error: error > 0, "a number above 0, such as 0.005")
        check_number(self, "sure", lambda chance: 0 < chance <= 1, "a probability above 0, such as 0.995")
        check_number(self, "min_score", lambda score: 0 <= score <= 1, "from 0 to 1, such as 0.25")
        if self.row_keys not in (None, POSITION, CONTENT):
            raise OptionError(f"row_keys must be {POSITION} or {CONTENT}, but is {self.row_keys!r}.")
        if self.shared_masks not in (False, True):
            raise OptionError(f"shared_masks must be True or False, but is {self.shared_masks!r}.")
        store(self, "shared_masks", bool(self.shared_masks))
        if self.shared_masks and self.row_keys:
            raise OptionError("shared_masks gives all rows one key, so row_keys has no effect. Leave one of them out.")

    @property
    def is_adaptive(self) -> bool:
        """Some rows may get fewer samples than others."""
        return self.tolerance is not None or self.sure is not None

    def keys_by_content(self, *, numbered: bool) -> bool:
        """Whether a row's values key its masks, and not its number. Rows that come with no numbers need that."""
        if self.shared_masks or self.one_pass:
            return False
        return self.row_keys == CONTENT if self.row_keys else not numbered


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """These change results only by rounding."""

    device: str = option("cpu", str, "cpu|cuda|cuda:N|auto", "Where the model runs.")
    threads: int | None = option(None, int, "N", "The threads to compute on. By default, one for each core.")
    batch_size: int | None = option(None, int, "N", "Rows to run at once. By default, as many as fit a few megabytes.")

    def __post_init__(self) -> None:
        if self.threads is not None:
            check_integer(self, "threads", 1, _MOST_THREADS)
        if self.batch_size is not None and self.batch_size < 1:
            raise OptionError(f"--batch-size must be at least 1, but is {self.batch_size}.")
