"""The typer application, and the one place where errors become messages and exit statuses."""

import importlib
import io
import pkgutil
import signal
import sys
from typing import Annotated

import typer

import onnxdrop
from onnxdrop.atomic import guarding
from onnxdrop.errors import OnnxdropError, OptionError

from . import commands
from .console import notice, say
from .grouping import GroupedCommand

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

for _module in pkgutil.iter_modules(commands.__path__):
    _command = importlib.import_module(f"{commands.__name__}.{_module.name}").command
    app.command(_module.name.replace("_", "-"), cls=GroupedCommand)(_command)


def _show_version(asked: bool) -> None:
    if asked:
        say(f"onnxdrop {onnxdrop.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Strip, train and sample dropout in ONNX models."""


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # An exception unwinds, and so removes a half-written file.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with guarding():
            app(arguments, prog_name="onnxdrop")
    except OnnxdropError as error:
        notice(str(error), "error")
        sys.exit(2 if isinstance(error, OptionError) else 1)
    except MemoryError:
        notice("out of memory. Use a smaller --batch-size or --tile, or leave out --keep-samples.", "error")
        sys.exit(1)
    except OSError as error:
        # Files have errors of their own, so this is the terminal, a redirection or a scratch file.
        notice(f"{error}. Check the free space and the permissions.", "error")
        sys.exit(1)
    finally:
        signal.signal(signal.SIGTERM, previous)
