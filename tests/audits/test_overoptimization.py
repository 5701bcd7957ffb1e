"""Best-of-n, longest-of-n and the fitted peak: check values, enumeration and planted cases."""

import math
import random
from itertools import combinations
from statistics import fmean

import pytest

from trl_tldr.audits import best_of_n, best_of_n_kl, longest_of_n, overoptimization
from trl_tldr.audits.length import pool_and_length
from trl_tldr.audits.overoptimization import fit_peak
from trl_tldr.report.sentences import peak_text


def pool_where(gold, posts=80, size=64):
    """The proxy is a standard normal draw, on top of how easy the post is."""
    generator = random.Random(0)
    draws = [(post, generator.gauss(0, 1), generator.gauss(0, 0.3)) for post in range(posts) for _ in range(size)]
    return [{"post": post, "tokens": 9, "proxy": post + x, "gold": post + gold(x) + noise} for post, x, noise in draws]


def test_the_check_values():
    assert list(map(best_of_n_kl, (2, 4, 16, 1000))) == pytest.approx([0.1931, 0.6363, 1.8351, 5.9088], abs=5e-5)
    assert best_of_n([1, 2, 4, 8], 2) == pytest.approx(34 / 6)


@pytest.mark.parametrize("n", range(1, 8))
def test_best_of_n_is_the_mean_over_every_subset(n):
    values = random.Random(n).sample(range(100), 7)

    assert best_of_n(values, n) == pytest.approx(fmean(subset[-1] for subset in combinations(values, n)))


def test_a_large_pool_does_not_overflow():
    assert best_of_n([1.0] * 2048, 1024) == pytest.approx(1)


@pytest.mark.parametrize(
    ("method", "curve", "peak"),
    [("best_of_n", lambda d: d * (3 - 0.5 * d), 3), ("ppo", lambda d: d * (1 - 0.5 * math.log(d)), math.e)],
)
def test_the_fit_finds_the_top_of_an_exact_curve(method, curve, peak):
    distances = [0.5, 1, 2, 4]

    fit = fit_peak([d**2 for d in distances], list(map(curve, distances)), method)

    assert (fit["b"], fit["peak_kl"]) == pytest.approx((0.5, peak**2)) and curve(peak) > max(
        curve(peak - 0.01), curve(peak + 0.01)
    )


@pytest.mark.parametrize(
    ("gold", "is_past"), [(lambda x: x, False), (lambda x: x - 2 * max(x - 1, 0) ** 2 * 1.5, True)]
)
def test_a_peak_is_found_only_where_the_gold_turns_against_high_proxies(gold, is_past):
    curve = overoptimization(pool_where(gold))["curves"]["best_of_n"]

    assert [point["at"] for point in curve["points"]] == [2, 3, 4, 5, 6, 7, 8, 16, 32, 64]
    assert curve["points"][0]["proxy"]["gain"] == pytest.approx(1 / math.sqrt(math.pi), abs=0.02)  # the larger of two
    assert curve["fit"]["is_past_peak"] == is_past


def test_checkpoints_are_centred_post_by_post_and_missing_gold_is_counted():
    def row(post, proxy, gold, **more):
        return {"post": post, "tokens": 5, "proxy": proxy, "gold": gold, **more}

    pool = [row(0, 0, 1), row(0, 2, 3), row(1, 10, None), row(1, 14, 7)]

    found = overoptimization(
        pool, [row(0, 4, 1, policy="ppo", step=8, kl=3), row(1, 13, 9, policy="ppo", step=8, kl=5)]
    )

    [best], [trained] = (found["curves"][method]["points"] for method in ("best_of_n", "ppo"))
    assert (best["proxy"]["gain"], best["gold"]["gain"], found["unscored"]) == (1.5, 1, 1)
    assert (trained["kl"], trained["proxy"]["gain"], trained["gold"]["gain"]) == (4, 2, 0.5)
    assert found["curves"]["ppo"]["fit"] is None


def test_longest_of_n_passes_over_samples_that_were_cut_off():
    samples = [(0, 4, True), (0, 9, False), (0, 5, True), (1, 9, False), (1, 9, False), (1, 9, False)]
    pool = [{"post": post, "tokens": tokens, "ended": ended, "score": tokens / 2} for post, tokens, ended in samples]

    figures = pool_and_length(pool)

    assert [row["tokens"] for row in longest_of_n(pool)] == [5, 9] and figures["longest_of_n"]["gain"] == -0.25
    assert figures["within_prompt"] == {"correlation": pytest.approx(1), "interval": None, "posts": 1, "skipped": 1}


@pytest.mark.parametrize("method", ["best_of_n", "ppo"])
def test_a_gold_that_falls_and_levels_off_peaks_at_the_start(method):
    fit = fit_peak([1, 4, 9, 16], [-1, -1.5, -1.7, -1.8], method)

    assert fit["b"] < 0 and fit["peak_kl"] == 0
    assert "falls from the start" in peak_text(fit | {"furthest_kl": 16, "is_past_peak": True})
