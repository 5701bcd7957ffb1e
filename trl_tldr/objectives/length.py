"""Formulas that reward length or hold it back. A length is a number of response tokens."""

import torch
from torch import Tensor

MOST_KL_ERROR = 0.2  # as a share of the target


def length_only_reward(lengths: Tensor, target: int) -> Tensor:
    """1 − |length / target − 1|: 1 at the target, 0 at no tokens and at twice the target."""
    return 1 - (lengths / target - 1).abs()


def with_length_penalty(scores: Tensor, lengths: Tensor, limit: int, spread: float) -> Tensor:
    """Add (1 − length / limit) · spread to (batch,) scores, whose usual standard deviation is `spread`."""
    return scores + (1 - lengths / limit) * spread


def scaled_scores(scores: Tensor, mean: float, spread: float) -> Tensor:
    """(score − mean) / spread. Scores that have never varied are only shifted."""
    return (scores - mean) / (spread or 1.0)


def adapted_kl_coef(kl_coef: float, kl: float, target: float, episodes: int, horizon: int) -> float:
    """The controller of Ziegler et al. 2019, after a rollout of this many episodes and this mean KL."""
    error = min(max(kl / target - 1, -MOST_KL_ERROR), MOST_KL_ERROR)
    return kl_coef * (1 + error * episodes / horizon)


def length_margin(chosen_lengths: Tensor, rejected_lengths: Tensor, alpha: float) -> Tensor:
    """(pairs,) the margin of length-regularised DPO. A longer chosen answer has part of its lead granted."""
    return -alpha * (chosen_lengths - rejected_lengths)


def pearson(first: Tensor, second: Tensor) -> Tensor:
    """The correlation of two (rows,) tensors, and 0 if either is constant."""
    first, second = first - first.mean(), second - second.mean()
    scale = first.square().sum() * second.square().sum()
    return torch.where(scale > 0, (first * second).sum() * scale.clamp(min=1e-20).rsqrt(), 0.0)


def odin_length_loss(quality: Tensor, length_reward: Tensor, lengths: Tensor) -> Tensor:
    """|ρ(quality, length)| − ρ(length reward, length) over (rows,) tensors: −1 when one head has all of length."""
    return pearson(quality, lengths).abs() - pearson(length_reward, lengths)
