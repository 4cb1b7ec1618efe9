"""`mc-infer` for Python."""

from pathlib import Path
from typing import Any

from onnxdrop import model_io
from onnxdrop.atomic import guarding
from onnxdrop.data.opening import Inputs, PathLike
from onnxdrop.options import FOR_INFER
from onnxdrop.options.keywords import with_keywords
from onnxdrop.predict.coco import Annotated
from onnxdrop.predict.delivery import Delivery
from onnxdrop.predict.job import Job
from onnxdrop.predict.monte_carlo import MonteCarlo, predictor_for, remember
from onnxdrop.predict.resolving import CalibrationSource
from onnxdrop.predict.results import Results
from onnxdrop.progress import Progress, no_progress


@with_keywords(FOR_INFER)
def infer(
    monte_carlo: MonteCarlo | model_io.Source,
    inputs: Inputs,
    *,
    calibration: CalibrationSource = None,
    output: PathLike | None = None,
    labels: Annotated | None = None,
    resume: bool = False,
    keep_samples: bool = False,
    overlays: PathLike | None = None,
    top: int | None = None,
    top_by: str | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Results:
    """Each row's results in the user's terms, such as its entities, answers or objects.

    Args:
        monte_carlo: a sampler, whose options hold unless others are given here, or a model.
        inputs: files and folders, a data frame, or by name the model's arrays or, with a tokenizer, lists of texts.
        calibration: a Calibration or its file. It also brings its options, its columns and its class names.
        output: the file that the command would write. `rows` then holds only the `top` rows.
        labels: for an output NAME.coco.json, COCO's annotations, which give the ids of images and categories.
        progress: called with the number of rows done since its last call.
    """
    delivery = Delivery(
        output=Path(output) if output else None,
        labels=labels,
        resume=resume,
        keep_samples=keep_samples,
        overlays=Path(overlays) if overlays else None,
        top=top,
        top_by=top_by,
    )
    with guarding():
        job = Job(predictor_for(monte_carlo, options, calibration), inputs, delivery)
        results = job.run(progress or no_progress)
    remember(monte_carlo, job.predictor)
    return results
