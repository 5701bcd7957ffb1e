"""What a run's rewards are meant to change. The guard takes no such change for a sign of hacking."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from trl_tldr.rewards.judge_scorer import JudgeScorer
from trl_tldr.rewards.scorers import FunctionReward, Reward
from trl_tldr.trainers.ppo.batch import Batch

STYLE = frozenset({"length", "whitespace", "entropy"})
LENGTH_CONTROLS = ("length_penalty_limit", "omit_longer_than")
PAYS_FOR_LENGTH = 0.9  # a function's correlation with length
LEAST_SCORES = 8


def intended_changes(
    args: Any, rollout: Batch, rewards: Sequence[Reward], memory: dict[str, Any], is_starting: bool
) -> set[str]:
    """The signals that may drift, and `shorter` if length may only fall. `memory` lasts from rollout to rollout.

    Args:
        rewards: Those that have a weight.
        is_starting: Only the start shows what a function is for. Later, the policy may have found a fault in it.
    """
    trained, functions = [reward.name for reward in rewards], [reward.name for reward in rewards if _is_rule(reward)]
    lengths = rollout.lengths.numpy()
    for name in trained:
        scores = np.array(rollout.log.scores[name], dtype=float)
        known = ~np.isnan(scores)
        own = memory.setdefault(name, {"values": [], "pays_for_length": False})
        own["values"] = sorted({*own["values"], *scores[known].tolist()})[:3]
        varies = known.sum() >= LEAST_SCORES and np.ptp(scores[known]) and np.ptp(lengths[known])
        if is_starting and name in functions and varies:
            own["pays_for_length"] |= bool(abs(np.corrcoef(scores[known], lengths[known])[0, 1]) >= PAYS_FOR_LENGTH)

    # Learning to pass a check makes a policy sure of itself, and takes as many tokens as the task needs.
    if trained and all(name in functions and len(memory[name]["values"]) <= 2 for name in trained):
        return set(STYLE)
    if any(memory[name]["pays_for_length"] for name in trained) or getattr(args, "length_reward_target", None):
        return {"length"}
    return {"shorter"} if any(getattr(args, name, None) for name in LENGTH_CONTROLS) else set()


def _is_rule(reward: Reward) -> bool:
    """A model's or a judge's liking for some length or style is a fault that a policy can exploit."""
    return isinstance(reward, FunctionReward) and not isinstance(reward, JudgeScorer)
