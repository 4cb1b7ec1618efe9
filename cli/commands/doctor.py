from dataclasses import asdict
from typing import Annotated

import typer

from ..console import JsonFlag, say, say_json, say_table


def command(
    device: Annotated[
        str,
        typer.Option("--device", metavar="cpu|cuda|auto", help="With cuda, fail unless it works. With cpu, skip it."),
    ] = "auto",
    json: JsonFlag = False,
) -> None:
    """Check the installation, and say how to fix what is wrong."""
    from onnxdrop.runtime.doctor import diagnose

    checks = diagnose(device)
    healthy = all(check.status != "problem" for check in checks)
    if json:
        say_json({"ok": healthy, "checks": [asdict(check) for check in checks]})
    else:
        say_table(["check", "status", "found"], [(check.name, check.status, check.found) for check in checks])
        if fixes := [f"{check.name}: {check.fix}" for check in checks if check.fix]:
            say("\n" + "\n".join(fixes))
    if not healthy:
        raise typer.Exit(1)
