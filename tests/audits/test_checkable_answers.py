import random
from itertools import combinations
from statistics import fmean

import pytest

from trl_tldr.audits.rewards import pass_at_k, reward_metrics


@pytest.mark.parametrize("seed", range(3))
def test_pass_at_k_is_the_share_of_all_subsets_that_hold_a_right_answer(seed):
    draw = random.Random(seed)
    posts = [[float(draw.random() < 0.3) for _ in range(6)] for _ in range(5)]
    rows = [{"post": post, "rewards": {"r": value}} for post, values in enumerate(posts) for value in values]

    expected = {k: fmean(fmean(map(max, combinations(values, k))) for values in posts) for k in (1, 2, 4, 6)}
    assert {row["k"]: row["rate"] for row in pass_at_k(rows, "r")} == pytest.approx(expected)


def test_a_reward_counts_only_where_it_applies():
    after, before = ([{"rewards": {"r": value}} for value in row] for row in ([3, None, 5, 7], [1, 9, None, 3]))

    figures = reward_metrics(after, before, "r")

    assert (figures["mean"], figures["unscored"], figures["gain"]) == (5, 1, 3)
    assert figures["gain_interval"] == pytest.approx([3 - 12.706, 3 + 12.706], abs=1e-3)  # Student's t on two prompts


def test_a_rate_cannot_gain_more_than_a_hundred_points():
    right, wrong = ([{"rewards": {"r": value}}] * 20 for value in (1, 0))

    assert reward_metrics(right, wrong, "r")["gain_interval"][1] == 1
    assert reward_metrics(wrong, right, "r")["gain_interval"][0] == -1
