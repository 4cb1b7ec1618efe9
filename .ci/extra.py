"""Print the requirements of one extra in pyproject.toml, with references to our other extras spelled out."""

import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path


def requirements(extras: dict[str, list[str]], name: str) -> Iterator[str]:
    for line in extras[name]:
        if line.startswith("onnxdrop["):
            for other in line.removeprefix("onnxdrop[").removesuffix("]").split(","):
                yield from requirements(extras, other.strip())
        else:
            yield line


project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
print("\n".join(requirements(project["optional-dependencies"], sys.argv[1])))
