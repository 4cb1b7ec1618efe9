"""Importing a package that only an optional extra brings."""

import importlib
from typing import Any

from onnxdrop.errors import SetupError


def require(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or say which extra to install. `purpose` starts the message, such as "reading Parquet"."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SetupError(
            f"{purpose} needs the package {module.partition('.')[0]}, which cannot be imported ({error}). "
            f'Run pip install ".[{extra}]" in the onnxdrop checkout.'
        ) from error
