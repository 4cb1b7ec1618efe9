import numpy as np
import pytest

from onnxdrop.calibration.search import Placement, placements, search
from onnxdrop.errors import ModelError
from onnxdrop.notices import Notices
from onnxdrop.passes.sites import Share

SHARES = [
    Share("auto", 14, 1.0),
    Share("ffn", 6, 0.9),
    Share("head", 1, 0.0),
    Share("auto,last=1", 3, 0.2),
    Share("auto,last=2", 5, 0.4),
    Share("auto,last=4", 14, 1.0),
]
CANDIDATES = [Placement("head", 1.0), Placement("auto", 30.0)]


def test_the_cost_limit_splits_the_placements():
    within, over = placements(SHARES, 31, None, [])
    assert within == [Placement("head", 1), Placement("auto,last=1", 7)]
    assert over == [Placement("auto,last=2", 13), Placement("auto", 31)]
    assert placements(SHARES, 31, 31, [])[1] == []


def test_only_a_limit_that_was_asked_for_can_rule_out_every_placement():
    notices = Notices()
    assert placements([Share("auto", 2, None)], 30, None, notices) == ([Placement("auto", 30)], [])
    assert "30.0 plain passes" in notices[0]
    with pytest.raises(ModelError, match=r"limit is 10\. Raise --max-cost"):
        placements([Share("auto", 2, None)], 30, 10, [])


@pytest.mark.parametrize(("gain", "winner"), [(0.05, "head"), (0.2, "auto")])
def test_dearer_sites_must_win_by_more_than_a_standard_error(gain, winner):
    losses = {"head": np.ones(100), "auto": 1 - gain + (-1.0) ** np.arange(100)}
    best, trials = search(CANDIDATES, 0.3, False, lambda sites, rate: losses[sites])
    assert (best.sites, best.rate, len(trials)) == (winner, 0.3, 2)


@pytest.mark.parametrize(
    ("ideal", "tried"), [(0.5, [0.2, 0.35, 0.5]), (0.2, [0.2, 0.35]), (0.1, [0.2, 0.05]), (0.02, [0.2, 0.05, 0.02])]
)
def test_the_rate_moves_while_the_loss_falls(ideal, tried):
    best, trials = search(CANDIDATES, 0.1, True, lambda sites, rate: np.full(10, abs(rate - ideal)))
    assert best.rate == ideal
    assert [trial.rate for trial in trials] == [0.1, 0.1, *tried]


def test_a_search_that_starts_low_climbs_through_the_low_rates():
    best, trials = search(CANDIDATES, 0.002, True, lambda sites, rate: np.full(10, abs(rate - 0.01)))
    assert (best.rate, [trial.rate for trial in trials]) == (0.01, [0.002, 0.002, 0.005, 0.01, 0.02])
