"""The length-controlled win rate of Dubois et al. 2024, in its minimal form and without a penalty."""

from collections.abc import Hashable, Sequence

import numpy as np
from scipy.special import expit

from trl_tldr.audits.intervals import MANY, around
from trl_tldr.audits.logistic import fit_logistic
from trl_tldr.records import Metrics

NEAR_EQUAL = 0.25  # standard deviations of the length difference
FEW_NEAR_EQUAL = 0.1


def length_controlled(
    wins: Sequence[float], differences: Sequence[float], groups: Sequence[Hashable] | None = None
) -> Metrics:
    """Fit P(win) = σ(θ + φ·tanh(d / sd(d))) to wins from 0 to 1, and give σ(θ): the rate at equal length."""
    y, d = np.asarray(wins, dtype=float), np.asarray(differences, dtype=float)
    result = {"lc_win_rate": None, "lc_interval": None, "length_coefficient": None, "lc_note": None}
    if len(y) == 0:
        return result
    if not d.any() or np.ptp(y) == 0:
        return result | {
            "lc_win_rate": float(y.mean()),
            "lc_note": "Lengths or verdicts never differ: this is the raw rate.",
        }
    if np.ptp(d) == 0:
        return result | {
            "lc_note": "Every pair differs by the same length, so length and quality cannot be told apart."
        }
    if (limit := _limit_if_separated(y, d)) is not None:
        return result | {
            "lc_win_rate": limit,
            "lc_note": "Length alone predicts every verdict, so this is the fit's limit.",
        }

    z = d / d.std(ddof=1)
    slope = np.tanh(z)
    if slope.std() < 1e-6:
        return result | {"lc_note": "One side is always far longer, so nothing shows what equal length would give."}
    # Fitted on a standardised column, which stays well conditioned when every difference has one sign.
    design = np.stack([np.ones_like(z), (slope - slope.mean()) / slope.std()], 1)
    at_equal = np.array([1, -slope.mean() / slope.std()])
    groups = range(len(y)) if groups is None else groups
    weights, covariance = fit_logistic(design, y, groups)
    draws = len(set(groups))
    theta, error = at_equal @ weights, np.sqrt(at_equal @ covariance @ at_equal)
    interval = around(theta, error, draws) if draws >= MANY else None
    is_far = np.mean(np.abs(z) < NEAR_EQUAL) < FEW_NEAR_EQUAL
    return {
        "lc_win_rate": float(expit(theta)),
        "lc_interval": interval and expit(interval).tolist(),
        "length_coefficient": float(weights[1] / slope.std()),
        "lc_note": "Few pairs are of like length, so this is an extrapolation." if is_far else None,
    }


def _limit_if_separated(y: np.ndarray, d: np.ndarray) -> float | None:
    """If some length difference divides wins from losses, the fit has no optimum, but a step that it tends to."""
    for signed in (d, -d):
        low, high = signed[y < 1].max(), signed[y > 0].min()
        if low <= high:
            if (signed == 0).any():
                return float(y[signed == 0].mean())
            return 0.5 if low < 0 < high else float(high < 0)
    return None
