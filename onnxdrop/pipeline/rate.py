"""`--rate auto` for a file: the same first rows decide it, whatever the batches that follow."""

from onnxdrop.data import Source
from onnxdrop.engine.monte_carlo import MonteCarlo, choose_rate, settings_of
from onnxdrop.engine.settings import AUTO
from onnxdrop.engine.standing import FIRST_ROWS
from onnxdrop.pipeline.rows import Rows


def settle_rate(sampler: MonteCarlo, source: Source) -> None:
    """After this, `settings_of(sampler).rate` is a number, or None for each site's own or usual rate."""
    if settings_of(sampler).rate == AUTO:
        windows = Rows(sampler, []).windows(source, FIRST_ROWS)
        window = next(each for each in windows if any(batch.inputs for batch in each))
        choose_rate(sampler, [(batch.inputs, batch.rows) for batch in window if batch.inputs])
