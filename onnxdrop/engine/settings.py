"""What an engine is built for."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Final

from onnxdrop.errors import OptionError
from onnxdrop.graph.detectors import DetectorFacts
from onnxdrop.options.declaring import store
from onnxdrop.options.sampling import Sampling
from onnxdrop.schema import PREFIX
from onnxdrop.tasks.common.choosing import tasks_taking, whole_task
from onnxdrop.tasks.common.task import OWN_OPTIONS, Task

TAP: Final = f"{PREFIX}tap."


@dataclass(frozen=True, kw_only=True)
class Settings(Sampling):
    """The sampling options, with a rate that is a number or None.

    Attributes:
        problem_type: what the model's config says of its task.
        detector: what its card says of its boxes, and `classes` the number of their names.
        fixed_noise: the model's own random numbers are the same in every engine, so that two can be compared.
        tiled: a row is a tile of an image, and its id tells both.
    """

    threads: int | None = None
    device: str = "cpu"
    problem_type: str | None = None
    detector: DetectorFacts | None = None
    classes: int | None = None
    fixed_noise: bool = False
    tiled: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        listed = self.listed
        if listed and isinstance(self.task, Mapping):
            store(self, "outputs", self.outputs or list(self.task))
            store(self, "task", listed.name)
        if listed and not listed.is_classifier and self.is_adaptive:
            raise OptionError(f"the task {listed.name} draws every sample. Leave out tolerance and sure.")
        for name in OWN_OPTIONS:
            if getattr(self, name) is not None and not hasattr(listed, name):
                takers = " or ".join(tasks_taking(name))
                raise OptionError(f"{name} is for the task {takers}. Give --task {takers}, or leave it out.")

    @property
    def listed(self) -> type[Task] | None:
        """The task, if it is that of the whole model."""
        return whole_task(self.task)

    @property
    def tapped(self) -> list[str]:
        """The names under which the graph returns the taps."""
        return [f"{TAP}{at}" for at in range(len(self.taps))]

    def plans_like(self, other: "Settings") -> bool:
        """Whether `other` differs only in what neither the prepared model nor its plans depend on."""
        unplanned = {name: getattr(other, name) for name in ("precision", "seed", "samples", "tolerance")}
        return all(value == getattr(other, name) for name, value in (vars(self) | unplanned).items())

    def stages(self) -> Iterator[range]:
        """The samples between two looks at the error. The looks are fixed, so that no batching can change a result."""
        start, stop = 0, self.samples if self.tolerance is None else min(self.min_samples, self.samples)
        while start < self.samples:
            yield range(start, stop)
            start, stop = stop, min(stop + max(2, stop // 4), self.samples)
