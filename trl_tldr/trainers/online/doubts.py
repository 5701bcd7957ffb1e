"""Warnings that a rollout shows a fault in how PPO was set up."""

import logging
from typing import Any

from trl_tldr.trainers.online.rollout import Rollout

logger = logging.getLogger(__name__)

LASTING_NEGATIVE_KL = 10  # rollouts
LASTING_FLAT_REWARD = 5
ROUNDING = 1e-3  # nats, between the sampler and the reference


def follow_flat_rewards(rollout: Rollout, memory: dict[str, Any], is_last: bool) -> None:
    """`memory` counts, for each reward, the rollouts since the start in which it never varied. Then it is None."""
    for name, scores in rollout.log.scores.items():
        if (count := memory.get(name, 0)) is not None and len(scores) > 1:
            memory[name] = count = count + 1 if len({score for score in scores if score == score}) < 2 else None
            if count == LASTING_FLAT_REWARD or (is_last and count and count < LASTING_FLAT_REWARD):
                logger.warning(
                    "The reward `%s` has given every response of a rollout the same score, %d times out of %d, so it "
                    "has taught nothing. Read the samples: the task may be too hard, or the reward may misread them.",
                    *(name, count, count),
                )


class Doubts:
    def __init__(self) -> None:
        self._negative_kl_streak, self._has_met_unscored = 0, False

    def check(self, rollout: Rollout) -> None:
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
