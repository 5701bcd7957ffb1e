"""Logistic regression without a penalty, for the length-controlled win rate and for Bradley-Terry ratings."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse
from scipy.special import expit

NEWTON_STEPS = 100
TOLERANCE = 1e-9  # of a step

Design: TypeAlias = np.ndarray | sparse.csr_array  # (rows, features)


class LogisticFit(NamedTuple):
    weights: np.ndarray  # (features,)
    covariance: np.ndarray  # (features, features)


def fit_logistic(design: Design, wins: np.ndarray, groups: Sequence[Hashable]) -> LogisticFit:
    """Fit P(win) = σ(design @ weights) by Newton's method, to (rows,) wins from 0 to 1.

    The covariance is the sandwich estimate, which holds for ties and for rows of one group. If the features separate
    wins from losses there is no optimum, and the logits come out huge.
    """

    def loss(weights: np.ndarray) -> float:
        logits = design @ weights
        return float(np.mean(np.logaddexp(0, logits) - wins * logits))

    weights = np.zeros(design.shape[1])
    for _ in range(NEWTON_STEPS):
        fitted = expit(design @ weights)
        step = _inverse_curvature(design, fitted) @ (design.T @ (wins - fitted))
        while loss(weights + step) > loss(weights) + TOLERANCE:  # a whole step can overshoot
            step /= 2
        weights += step
        if np.abs(step).max() < TOLERANCE:
            break

    fitted = expit(design @ weights)
    numbers = {group: number for number, group in enumerate(dict.fromkeys(groups))}
    residuals = sparse.csr_array((wins - fitted, ([numbers[group] for group in groups], range(len(wins)))))
    gradients = residuals @ design  # (groups, features)
    bread = _inverse_curvature(design, fitted)
    covariance = bread @ _dense(gradients.T @ gradients) @ bread
    return LogisticFit(weights, covariance + 1e-30 * np.eye(len(weights)))


def _inverse_curvature(design: Design, fitted: np.ndarray) -> np.ndarray:
    """A pseudo-inverse, so that weights of which only the differences count stay centred on 0."""
    curvature = design.T @ (design * (fitted * (1 - fitted))[:, None])
    return np.linalg.pinv(_dense(curvature), rcond=1e-11)


def _dense(matrix: Design) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()
