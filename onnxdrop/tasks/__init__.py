"""What an output means. Each file in this folder is one task, and gives its class as `TASK`.

The files are imported when they are first asked for, so that `--help` can list them at once.
"""

import functools
import importlib
import pkgutil
from typing import TYPE_CHECKING, Final

from onnxdrop.errors import OptionError

if TYPE_CHECKING:
    from onnxdrop.tasks.common.task import Task

NAMES: Final = tuple(module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg)


def task_named(name: object) -> "type[Task]":
    if name not in NAMES:
        raise OptionError(f"task must be one of auto, {', '.join(NAMES)}, but is {name!r}.")
    return _imported(name)


@functools.cache
def _imported(name: str) -> "type[Task]":
    task: type[Task] = importlib.import_module(f"{__name__}.{name}").TASK
    return task
