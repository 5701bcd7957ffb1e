"""95% intervals. Rows of one group, such as a post, count as one draw."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from scipy import sparse

Z = 1.959964
RESAMPLES = 1000  # of a bootstrap

Estimate = tuple[float | None, list[float] | None]


def share(values: Sequence[float], groups: Sequence[Hashable] | None = None) -> Estimate:
    """The mean of values from 0 to 1, and its interval."""
    members = defaultdict(list)
    for value, group in zip(values, range(len(values)) if groups is None else groups, strict=True):
        members[group].append(value)
    return ratio([(sum(inside), len(inside)) for inside in members.values()])


def ratio(groups: Sequence[tuple[float, int]]) -> Estimate:
    """From each group's hits and trials. The interval is Wilson's, for as many coin flips as are equally precise."""
    if not groups:
        return None, None
    trials = sum(count for _, count in groups)
    mean = sum(hits for hits, _ in groups) / trials
    variance = sum((hits - mean * count) ** 2 for hits, count in groups) / trials**2
    flips = mean * (1 - mean) / variance if variance > 1e-18 else len(groups)
    spread = Z * math.sqrt(mean * (1 - mean) / flips + (Z / flips) ** 2 / 4)
    centre, scale = mean + Z**2 / (2 * flips), 1 + Z**2 / flips
    return mean, [max((centre - spread) / scale, 0.0), min((centre + spread) / scale, 1.0)]


def logistic_covariance(design: Any, y: np.ndarray, fitted: np.ndarray, groups: Sequence[Hashable]) -> np.ndarray:
    """Of a logistic fit's weights. It is the sandwich estimate, which holds for ties and for rows of one group."""
    design, numbers = sparse.csr_array(design), dict[Hashable, int]()
    members = [numbers.setdefault(group, len(numbers)) for group in groups]
    sums = sparse.csr_array((y - fitted, (members, range(len(y))))) @ design
    bread = np.linalg.pinv((design.T @ design.multiply((fitted * (1 - fitted))[:, None])).toarray(), rcond=1e-11)
    return bread @ (sums.T @ sums).toarray() @ bread + 1e-18 * np.eye(len(bread))


def around(mean: float, error: float | None) -> list[float] | None:
    return None if error is None else [mean - Z * error, mean + Z * error]
