"""Losses, rewards and advantages: pure functions of tensors, and the two tables that make algorithms of them."""

from trl_tldr.objectives.estimators import ESTIMATORS, Estimator, Outcomes
from trl_tldr.objectives.losses import LOSSES, GroupInputs, GroupLoss, LossInputs, LossOutput, TokenLoss

__all__ = [
    "ESTIMATORS",
    "LOSSES",
    "Estimator",
    "GroupInputs",
    "GroupLoss",
    "LossInputs",
    "LossOutput",
    "Outcomes",
    "TokenLoss",
]
