"""Every option, in four groups. It imports nothing heavy, so that `--help` starts at once."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Final, Self

from onnxdrop.options.decision import Decision
from onnxdrop.options.declaring import Flag, names_in
from onnxdrop.options.reading import IMAGE, ReadOptions
from onnxdrop.options.sampling import Runtime, Sampling

# With the heading of each in `--help`.
GROUPS: Final[dict[type, str]] = {
    Sampling: "Sampling",
    Runtime: "Where it runs",
    ReadOptions: "Reading tables",
    Decision: "When to answer",
}
FIELDS: Final = {each.name: each for group in GROUPS for each in dataclasses.fields(group)}
FLAGS: Final[dict[str, Flag]] = {
    name: FIELDS[name].metadata["flag"]._replace(section=FIELDS[name].metadata["flag"].section or heading)
    for group, heading in GROUPS.items()
    for name in names_in(group)
}

# What each kind of command takes.
DEVICE: Final = names_in(Runtime, without=["batch_size"])
READING: Final = names_in(ReadOptions, without=["on_error"])
ANSWERING: Final = ("class_names", "output_covers", "coverage", "risk")
FOR_SAMPLERS: Final = (*names_in(Sampling), *DEVICE)
FOR_SELECT: Final = (*names_in(Sampling), *names_in(Runtime), *names_in(ReadOptions), "class_names")
FOR_INFER: Final = tuple(dict.fromkeys((*FOR_SELECT, *ANSWERING, "fields")))
PREPROCESSING: Final = tuple(name for name in READING if name in IMAGE and name not in ("image_white", "tile"))
FOR_EXPORT: Final = (
    *names_in(Sampling, without=["tolerance", "min_samples", "sure"]),
    *PREPROCESSING,
    *("class_names", "coverage", "risk"),
)
_FOR_LABELLED: Final = (*names_in(Sampling, without=["outputs"]), *DEVICE, *READING)
FOR_CALIBRATE: Final = (*_FOR_LABELLED, *names_in(Decision, without=["fields"]))
FOR_EVALUATE: Final = (
    *_FOR_LABELLED,
    *names_in(Decision, without=["fields", "method", "novelty", "false_alarm", "max_cost"]),
)
FOR_DRIFT: Final = ("seed", *DEVICE, *READING, "false_alarm")


@dataclass(frozen=True)
class Options:
    sampling: Sampling
    runtime: Runtime
    reading: ReadOptions
    decision: Decision

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """From options by name. The others get their defaults."""
        names = ({each.name for each in dataclasses.fields(group)} for group in GROUPS)
        given = ({name: value for name, value in values.items() if name in own} for own in names)
        return cls(*(group(**own) for group, own in zip(GROUPS, given, strict=True)))
