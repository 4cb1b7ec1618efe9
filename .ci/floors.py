"""Print the package's requirements and those of the given extras, each pinned to the oldest version that it allows."""

import sys
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
extras = [line for name in sys.argv[1:] for line in project["optional-dependencies"][name]]
for line in project["dependencies"] + extras:
    if ">=" not in line.partition(";")[0]:
        sys.exit(f"{line} declares no floor.")
    print(line.replace(">=", "==", 1))
