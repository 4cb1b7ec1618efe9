"""How a calibration's rows were read, so that later rows reach the model in the same way."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Callable, Collection
from typing import Any

from onnxdrop.data.feed import Context
from onnxdrop.errors import InputError
from onnxdrop.options.declaring import flag_of
from onnxdrop.options.reading import IMAGE, PATH_OPTIONS, SCALING, TEXT, ReadOptions, Remembered


def how_read(context: Context) -> Remembered:
    """After every row was read. A path is absolute here, and relative in a calibration's file."""
    options = context.options
    given = {name: getattr(options, name) for name in vars(options) if name in context.used}
    given = {name: value for name, value in given.items() if value != getattr(ReadOptions, name)} | context.decided
    for name in PATH_OPTIONS:
        if os.path.exists(given.get(name, "")):
            given[name] = os.path.abspath(given[name])
    plain = {name: list(value) if isinstance(value, tuple) else value for name, value in given.items()}
    return Remembered(
        plain, context.features, context.width, context.steps and context.steps(), resized=context.resized
    )


def inherited(options: ReadOptions) -> dict[str, Any]:
    """The remembered options that shape what the model sees. The others are about one file, and only hints."""
    before = options.remembered.options if options.remembered else {}
    return {name: value for name, value in before.items() if name in TEXT | IMAGE and _is_unset(options, name)}


def _is_unset(options: ReadOptions, name: str) -> bool:
    return getattr(options, name) is None or getattr(options, name) is False


def check_steps(context: Context, names: Collection[str], describe: Callable[[ReadOptions], list[object]]) -> None:
    """Refuse to tokenise or preprocess otherwise than the calibration did. Another way to say the same is fine.

    Args:
        names: the options that set the steps.
        describe: gives what some options do to a row, in parts. An array skips the last steps of an image file.
    """

    def digest(options: ReadOptions) -> str:
        return "-".join(hashlib.sha256(ascii(part).encode()).hexdigest()[:16] for part in describe(options))

    options, before = context.options, context.options.remembered
    context.steps = lambda: digest(options)
    if before is None:
        return
    place = next(filter(None, (getattr(options, name) for name in PATH_OPTIONS if name in names)), "onnxdrop")
    if before.steps and before.options.keys().isdisjoint((*PATH_OPTIONS, *SCALING)):
        # Its steps were those of the files beside the model.
        names = [name for name in names if name not in PATH_OPTIONS]
    then = dataclasses.replace(
        options, **{name: before.options.get(name, getattr(ReadOptions, name)) for name in names}
    )
    changed = sorted(name for name in names if getattr(options, name) != getattr(then, name))
    expected = before.steps
    if expected is None and changed:
        # An older calibration has no digest, and its files may be gone. Or its rows came as arrays.
        with contextlib.suppress(InputError):
            expected = digest(then)
    is_other_white = "image_white" in changed and then.image_white is not None
    parts = zip(expected.split("-"), digest(options).split("-"), strict=False) if expected else ()
    if is_other_white or any(old != new for old, new in parts):
        if not changed:
            raise InputError(
                f"the calibration was made on rows that were read otherwise than {place} reads these. Give the "
                "--tokenizer or --preprocessor that it was made with, or calibrate again."
            )
        made = (
            f"{flag_of(name)} {value}" if (value := getattr(then, name)) else f"no {flag_of(name)}" for name in changed
        )
        raise InputError(
            f"the calibration was made with {' and '.join(made)}, and does not hold for rows that are read otherwise. "
            "Leave that option out, or calibrate again with it."
        )
