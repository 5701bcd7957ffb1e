"""95% intervals. Rows of one group, such as a prompt, count as one draw. An interval that would not cover is None."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from scipy.special import betaincinv, stdtrit

from trl_tldr.audits.metrics import grouped_mean

Z, TAIL = 1.959964, 0.025
RESAMPLES = 1000  # of a bootstrap
MANY = 40  # draws, from which on a bootstrap, a fit's errors and Wilson's interval can be trusted

Interval = list[float]  # its two ends
Groups = Sequence[Hashable] | None  # None is a group for each value
Statistic = TypeVar("Statistic")


class Estimate(NamedTuple):
    value: float | None  # None if there is nothing to measure
    interval: Interval | None = None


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
        return Estimate(None)
    trials = sum(count for _, count in groups)
    mean = sum(hits for hits, _ in groups) / trials
    if len(groups) < MANY:
        flips = trials**2 / sum(count**2 for _, count in groups)
        hits, misses = mean * flips, (1 - mean) * flips
        low = betaincinv(hits, misses + 1, TAIL) if hits else 0
        high = betaincinv(hits + 1, misses, 1 - TAIL) if misses else 1
        return Estimate(mean, [float(low), float(high)])
    variance = sum((hits - mean * count) ** 2 for hits, count in groups) / trials**2
    # Among many ties a decided group may not have come up yet, so a few groups are added that vary as flips do.
    variance = (len(groups) * variance + Z**2 * mean * (1 - mean) / len(groups)) / (len(groups) + Z**2)
    flips = mean * (1 - mean) / variance if variance > 1e-18 else len(groups)
    spread = Z * math.sqrt(mean * (1 - mean) / flips + (Z / flips) ** 2 / 4)
    centre, scale = mean + Z**2 / (2 * flips), 1 + Z**2 / flips
    return Estimate(mean, [max((centre - spread) / scale, 0.0), min((centre + spread) / scale, 1.0)])


def mean_ci(values: Sequence[float], groups: Groups = None) -> Estimate:
    """The mean, with Student's interval."""
    return _estimate(values, groups, around)


def difference(values: Sequence[float], groups: Groups = None) -> Estimate:
    """The mean of paired differences."""
    return _estimate(values, groups, around_difference)


def proportion_difference(values: Sequence[float], groups: Groups = None) -> Estimate:
    """The same for two rates, which cannot differ by more than 1."""
    mean, interval = difference(values, groups)
    return Estimate(mean, interval and [max(interval[0], -1.0), min(interval[1], 1.0)])


def paired_gain(ours: Sequence[float], theirs: Sequence[float], groups: Groups = None) -> Estimate:
    """The mean of ours minus theirs. Values that are all 0 or 1 count as rates."""
    gains = [one - other for one, other in zip(ours, theirs, strict=True)]
    are_rates = {*ours, *theirs} <= {0, 1}
    return proportion_difference(gains, groups) if are_rates else difference(gains, groups)


def _estimate(values: Sequence[float], groups: Groups, interval: Callable[..., Interval | None]) -> Estimate:
    if not values:
        return Estimate(None)
    groups = range(len(values)) if groups is None else groups
    mean, error = grouped_mean(values, groups)
    return Estimate(mean, interval(mean, error, len(set(groups))))


def around(mean: float, error: float | None, draws: int) -> Interval | None:
    return _within(mean, stdtrit(draws - 1, 1 - TAIL) * error) if error and draws > 1 else None


def around_difference(mean: float, error: float | None, draws: int) -> Interval | None:
    """Student's, but wide enough for draws that go the other way and are too rare to have come up yet."""
    if error is None or draws < 2:
        return None
    return _within(mean, max(stdtrit(draws - 1, 1 - TAIL) * error, 2 * abs(mean) * (1 - TAIL ** (1 / draws))))


def _within(mean: float, spread: float) -> Interval | None:
    return [mean - float(spread), mean + float(spread)] if spread > 1e-12 else None


def bootstrap(statistic: Callable[..., Statistic], *sizes: int) -> list[Statistic]:
    """The statistic of each resample. For each of `sizes` it gets that many indices, drawn with replacement."""
    random = np.random.default_rng(0)  # so that the same rows give the same interval
    return [statistic(*(random.integers(size, size=size) for size in sizes)) for _ in range(RESAMPLES)]


def sign_of(interval: Interval | None, neutral: float = 0.0) -> int:
    """1 if the whole interval lies above `neutral`, -1 if it lies below, and otherwise 0."""
    if interval is None or interval[0] <= neutral <= interval[1]:
        return 0
    return 1 if interval[0] > neutral else -1


def favoured(interval: Interval | None, above: str, below: str) -> str | None:
    """The side that a rate surely leans to, where a half is neutral."""
    return {1: above, 0: None, -1: below}[sign_of(interval, 0.5)]
