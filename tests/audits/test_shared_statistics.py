"""The pieces that several audits share, each against a closed form."""

import math

import numpy as np
import pytest
from scipy import sparse

from trl_tldr.audits.intervals import bootstrap, sign_of
from trl_tldr.audits.logistic import fit_logistic
from trl_tldr.data.winners import winner_of


@pytest.mark.parametrize("layout", [np.asarray, sparse.csr_array])
def test_the_logistic_fit_of_two_groups_gives_their_log_odds_and_woolfs_variance(layout):
    wins = np.array([1.0] * 3 + [0.0] * 9 + [1.0] * 8 + [0.0] * 2)
    design = np.array([[1.0, 0.0]] * 12 + [[1.0, 1.0]] * 10)

    weights, covariance = fit_logistic(layout(design), wins, range(22))

    assert weights == pytest.approx([math.log(3 / 9), math.log(8 / 2) - math.log(3 / 9)])
    assert covariance[1, 1] == pytest.approx(1 / 3 + 1 / 9 + 1 / 8 + 1 / 2)


def test_the_bootstrap_finds_the_standard_error_of_a_difference_of_means():
    ours, theirs = np.arange(50.0), np.arange(20.0)

    gaps = bootstrap(lambda first, second: ours[first].mean() - theirs[second].mean(), 50, 20)

    assert np.std(gaps) == pytest.approx(math.sqrt(ours.var() / 50 + theirs.var() / 20), rel=0.07)


@pytest.mark.parametrize(
    ("interval", "sign"), [([0.6, 0.9], 1), ([0.1, 0.4], -1), ([0.5, 0.9], 0), ([0.1, 0.5], 0), (None, 0)]
)
def test_an_interval_that_touches_the_neutral_value_has_no_sign(interval, sign):
    assert sign_of(interval, 0.5) == sign


@pytest.mark.parametrize(
    ("a", "b", "margin", "winner"),
    [
        ([2.0], [1.0], 0, "a"),
        ([1.0], [1.5], 0.5, "tie"),
        ([1.0], [1.75], 0.5, "b"),
        ([False, 9.0], [True, 1.0], 0, "b"),
        ([True, 1.0], [True, -math.inf], 0, "a"),
        ([True, -math.inf], [True, -math.inf], 0, "tie"),
    ],
)
def test_the_first_scores_that_differ_by_more_than_the_margin_decide(a, b, margin, winner):
    assert winner_of(a, b, margin) == winner
