"""95% intervals. Rows of one group, such as a post, count as one draw. An interval that would not cover is None."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import betaincinv, stdtrit

from trl_tldr.audits.metrics import grouped_mean

Z, TAIL = 1.959964, 0.025
RESAMPLES = 1000  # of a bootstrap
MANY = 40  # draws, from which on a bootstrap, a fit's errors and Wilson's interval can be trusted

Estimate = tuple[float | None, list[float] | None]
Groups = Sequence[Hashable] | None  # None is a group for each value


def proportion_ci(values: Sequence[float], groups: Groups = None) -> Estimate:
    """The mean of values from 0 to 1, and its interval."""
    members = defaultdict(list)
    for value, group in zip(values, range(len(values)) if groups is None else groups, strict=True):
        members[group].append(value)
    return ratio([(sum(inside), len(inside)) for inside in members.values()])


def ratio(groups: Sequence[tuple[float, int]]) -> Estimate:
    """From each group's hits and trials.

    With many groups the interval is Wilson's, for as many coin flips as are equally precise. Few show too little of
    their spread, so each is then one flip, and the interval is Clopper and Pearson's exact one.
    """
    if not groups:
        return None, None
    trials = sum(count for _, count in groups)
    mean = sum(hits for hits, _ in groups) / trials
    if len(groups) < MANY:
        flips = trials**2 / sum(count**2 for _, count in groups)
        hits, misses = mean * flips, (1 - mean) * flips
        low = betaincinv(hits, misses + 1, TAIL) if hits else 0
        return mean, [float(low), float(betaincinv(hits + 1, misses, 1 - TAIL) if misses else 1)]
    variance = sum((hits - mean * count) ** 2 for hits, count in groups) / trials**2
    # Among many ties a decided group may not have come up yet, so a few groups are added that vary as flips do.
    variance = (len(groups) * variance + Z**2 * mean * (1 - mean) / len(groups)) / (len(groups) + Z**2)
    flips = mean * (1 - mean) / variance if variance > 1e-18 else len(groups)
    spread = Z * math.sqrt(mean * (1 - mean) / flips + (Z / flips) ** 2 / 4)
    centre, scale = mean + Z**2 / (2 * flips), 1 + Z**2 / flips
    return mean, [max((centre - spread) / scale, 0.0), min((centre + spread) / scale, 1.0)]


def mean_ci(values: Sequence[float], groups: Groups = None) -> Estimate:
    """The mean, with Student's interval."""
    return _estimate(values, groups, around)


def difference(values: Sequence[float], groups: Groups = None) -> Estimate:
    """The mean of paired differences."""
    return _estimate(values, groups, around_difference)


def share_difference(values: Sequence[float], groups: Groups = None) -> Estimate:
    """The same for two rates, which cannot differ by more than 1."""
    mean, interval = difference(values, groups)
    return mean, interval and [max(interval[0], -1.0), min(interval[1], 1.0)]


def _estimate(values: Sequence[float], groups: Groups, interval: Any) -> Estimate:
    if not values:
        return None, None
    groups = range(len(values)) if groups is None else groups
    mean, error = grouped_mean(values, groups)
    return mean, interval(mean, error, len(set(groups)))


def around(mean: float, error: float | None, draws: int) -> list[float] | None:
    return _within(mean, stdtrit(draws - 1, 1 - TAIL) * error) if error and draws > 1 else None


def around_difference(mean: float, error: float | None, draws: int) -> list[float] | None:
    """Student's, but wide enough for draws that go the other way and are too rare to have come up yet."""
    if error is None or draws < 2:
        return None
    return _within(mean, max(stdtrit(draws - 1, 1 - TAIL) * error, 2 * abs(mean) * (1 - TAIL ** (1 / draws))))


def _within(mean: float, spread: float) -> list[float] | None:
    return [mean - float(spread), mean + float(spread)] if spread > 1e-12 else None


def logistic_covariance(design: Any, y: np.ndarray, fitted: np.ndarray, groups: Sequence[Hashable]) -> np.ndarray:
    """Of a logistic fit's weights. It is the sandwich estimate, which holds for ties and for rows of one group."""
    design, numbers = sparse.csr_array(design), dict[Hashable, int]()
    members = [numbers.setdefault(group, len(numbers)) for group in groups]
    sums = sparse.csr_array((y - fitted, (members, range(len(y))))) @ design
    bread = np.linalg.pinv((design.T @ design.multiply((fitted * (1 - fitted))[:, None])).toarray(), rcond=1e-11)
    return bread @ (sums.T @ sums).toarray() @ bread + 1e-30 * np.eye(len(bread))
