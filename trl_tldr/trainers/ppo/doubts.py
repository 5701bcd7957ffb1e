"""Warnings that a rollout shows a fault in how PPO was set up."""

import logging
import math
from typing import Any

from trl_tldr.trainers.ppo.batch import Batch

logger = logging.getLogger(__name__)

LASTING_NEGATIVE_KL = 10  # rollouts
LASTING_FLAT_REWARD = 5
ROUNDING = 1e-3  # nats, between the sampler and the reference


def follow_flat_rewards(scores: dict[str, list[float]], group: int, memory: dict[str, Any], is_last: bool) -> None:
    """For each reward, `memory` has the rollouts in a row in which it was flat, and its best score if it ever varied.

    It is flat if it sets no response apart within any `group` of them. One that stays at its best has been learned.
    """
    for name, own in ((name, own) for name, own in scores.items() if len(own) > 1):
        (count, best), known = memory.get(name, (0, None)), [score for score in own if score == score]
        size = group if group > 1 and len(own) % group == 0 else len(own)
        if any(len({s for s in own[at : at + size] if s == s}) > 1 for at in range(0, len(own), size)):
            count, best = 0, max(known if best is None else [*known, best])
        else:
            count = 0 if best is not None and min(known, default=-math.inf) >= best else count + 1
        memory[name] = [count, best]
        if count == LASTING_FLAT_REWARD or (is_last and best is None and count < LASTING_FLAT_REWARD):
            logger.warning(
                "The reward `%s` has set no response above another for %d rollouts, in which it has taught nothing. "
                "Read the samples: the task may be too hard, or the reward may misread them.",
                *(name, count),
            )


def flat_rewards_in(memory: dict[str, Any]) -> list[str]:
    """Those that never varied, or that have not for a good while."""
    return [name for name, (count, best) in memory.items() if best is None or count >= LASTING_FLAT_REWARD]


class Doubts:
    def __init__(self) -> None:
        self._negative_kl_streak, self._has_met_unscored = 0, False

    def check(self, rollout: Batch) -> None:
        self._negative_kl_streak = self._negative_kl_streak + 1 if rollout.mean_kl < -ROUNDING else 0
        if self._negative_kl_streak == LASTING_NEGATIVE_KL:
            logger.warning(
                "KL has been negative for %d rollouts, which samples from the policy almost never give. Check that "
                "nothing alters the responses, and that the policy and the reference have the same precision.",
                LASTING_NEGATIVE_KL,
            )
        if (unscored := int(rollout.scores.isnan().sum())) and not self._has_met_unscored:
            self._has_met_unscored = True
            logger.warning(
                "Every reward returned None for %d of %d responses, which teach nothing. See `rewards/unscored_rate`.",
                *(unscored, len(rollout.scores)),
            )
