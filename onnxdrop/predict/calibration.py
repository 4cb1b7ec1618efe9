"""The public form of a calibration."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

from onnxdrop import model_io
from onnxdrop.engine.export import ExportReport, Form
from onnxdrop.errors import OptionError
from onnxdrop.fits import applying, stored
from onnxdrop.fits.applying import Calibrated
from onnxdrop.fits.fit import Fit
from onnxdrop.notices import Notice, Notices
from onnxdrop.options import DEVICE, PREPROCESSING
from onnxdrop.options.decision import check_coverage, check_risk
from onnxdrop.options.keywords import with_keywords
from onnxdrop.options.reading import ReadOptions
from onnxdrop.passes.result import Result
from onnxdrop.predict.exporting import export
from onnxdrop.predict.monte_carlo import MonteCarlo
from onnxdrop.predict.resolving import calibrated_sampling, resolve, with_drawn_seed
from onnxdrop.tasks.common.estimate import Estimate
from onnxdrop.tasks.common.task import OBJECTS


class Calibration:
    """What `calibrate` returns and `Calibration.load` reads. It holds for one output of one model.

    Attributes:
        notices: what was worth saying about the fit. Those about the input's files are not saved.
    """

    def __init__(self, record: stored.Record[Fit], notices: Iterable[Notice] = ()) -> None:
        self.record = record
        self.notices = tuple(
            Notices(
                notices, (each if isinstance(each, Notice) else Notice("calibration", each) for each in record.notices)
            )
        )

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        return cls(stored.load(path))

    def save(self, path: str | os.PathLike[str]) -> None:
        stored.save(self.record, path)

    @property
    def output(self) -> str:
        """The name of the calibrated output."""
        return self.record.output

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """Those that `calibrate` was given."""
        return self.record.class_names

    def read_options(self, options: ReadOptions | None = None) -> ReadOptions:
        """`options`, for a `Source` that finds the calibration's columns by name and reads as it did."""
        return replace(options or ReadOptions(), remembered=self.record.reading)

    def settings(self) -> dict[str, Any]:
        """The arguments of MonteCarlo that the calibration holds for. The seed, threads and device are free."""
        return self.record.fixed

    @with_keywords(["seed", "row_keys", *DEVICE])
    def monte_carlo(self, model: model_io.Source, **options: Any) -> MonteCarlo:
        """A sampler with the calibrated settings, and by default its seed. Any other model is refused."""
        loaded, asked = model_io.load(model), with_drawn_seed(options)
        self.check(loaded.sha256())
        resolve(loaded, asked, self.record, Notices())
        names = {"class_names": self.class_names} if self.record.over == OBJECTS else {}
        return MonteCarlo(loaded, **calibrated_sampling(self.record) | names | asked)

    @with_keywords(["coverage", "risk", "seed", "row_keys", "class_names", *PREPROCESSING])
    def mc_export(
        self,
        model: model_io.Source,
        *,
        portable: bool = False,
        inline: bool = False,
        seed_input: bool = False,
        with_preprocessing: bool = False,
        **options: Any,
    ) -> Result[ExportReport]:
        """As `onnxdrop.mc_export`, with the calibrated settings, and with outputs that are what `apply` gives."""
        return export(
            model_io.load(model), options, self.record, Form(portable, inline, seed_input), with_preprocessing
        )

    def check(self, model_hash: str, coverage: float | None = None, risk: float | None = None) -> None:
        """Refuse another model, or a coverage or a risk that the held-out rows cannot support."""
        applying.check_model(self.record, model_hash)
        self._goal(coverage, risk)

    def apply(self, estimate: Estimate, *, coverage: float | None = None, risk: float | None = None) -> Calibrated:
        """Calibrate an estimate of `output`. The coverage and the risk default to those given to `calibrate`."""
        if isinstance(estimate, Calibrated):
            raise OptionError("the estimate is already calibrated. Give the one that MonteCarlo.run returned.")
        if not isinstance(estimate, Estimate):
            raise OptionError(
                f"apply takes one Estimate, but got a {type(estimate).__name__}. "
                f"Give `mc.run(inputs)[{self.output!r}]`."
            )
        return applying.apply(self.record, estimate, *self._goal(coverage, risk))

    def _goal(self, coverage: float | None, risk: float | None) -> tuple[float, float | None]:
        goal = (
            self.record.coverage if coverage is None else check_coverage(coverage),
            check_risk(risk) or self.record.risk,
        )
        applying.check_goal(self.record, *goal)
        return goal
