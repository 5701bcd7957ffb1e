"""Warnings that a rollout shows a fault in how PPO was set up."""

import logging

from trl_tldr.trainers.online.rollout import Rollout

logger = logging.getLogger(__name__)

LASTING_NEGATIVE_KL = 10  # rollouts
ROUNDING = 1e-3  # nats, between the sampler and the reference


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
