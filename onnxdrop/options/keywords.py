"""Options as the keywords of a public function."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from onnxdrop.errors import OptionError
from onnxdrop.options import FIELDS, FLAGS
from onnxdrop.options.reading import ReadOptions

_F = TypeVar("_F", bound=Callable[..., Any])


def with_keywords(names: Sequence[str], positional: Sequence[str] = ()) -> Callable[[_F], _F]:
    """Show these options in the signature and the help of a function that takes `**options`, and refuse others.

    The function gets only those that were given, and with them the options of `read_options`.
    """

    def decorate(function: _F) -> _F:
        own = [each for each in inspect.signature(function).parameters.values() if each.kind != each.VAR_KEYWORD]
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=FIELDS[name].default) for name in names
        ]
        if "tokenizer" in names:
            added.append(inspect.Parameter("read_options", inspect.Parameter.KEYWORD_ONLY, default=None))
        by_name = {each.name: each for each in added}
        leading = [by_name.pop(name).replace(kind=inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in positional]
        signature = inspect.Signature([*own, *leading, *by_name.values()])

        @functools.wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            # `Calibration.settings` may hand on options that have no flag.
            unflagged = {name: keywords.pop(name) for name in list(keywords) if name in FIELDS and name not in FLAGS}
            given = dict(signature.bind(*arguments, **keywords).arguments)
            reading = given.pop("read_options", None)
            given = {name: value for name, value in given.items() if is_given(name, value)}
            return function(**spread(reading) | given | unflagged)

        call.__signature__ = signature  # type: ignore[attr-defined]
        described = "".join(f"\n    {name}: {FLAGS[name].help}" for name in names)
        call.__doc__ = f"{inspect.getdoc(function) or ''}\n\nOptions:{described}"
        return cast(_F, call)

    return decorate


def is_given(name: str, value: object) -> bool:
    """None stands for an option's default, except that it asks for a fresh seed."""
    return value is not None or name == "seed" or name not in FIELDS


def spread(reading: ReadOptions | None) -> dict[str, Any]:
    """Those of the options that are set, by name."""
    if reading is None:
        return {}
    if not isinstance(reading, ReadOptions):
        raise OptionError(f"read_options must be an onnxdrop.data.ReadOptions, but is {reading!r:.60}.")
    fields = dataclasses.fields(reading)
    return {each.name: getattr(reading, each.name) for each in fields if getattr(reading, each.name) != each.default}
