"""Warnings that a rollout shows a fault in how PPO was set up."""

import logging

from trl_tldr.trainers.online.config import OnlineConfig
from trl_tldr.trainers.online.rollout import Rollout

logger = logging.getLogger(__name__)

LASTING_NEGATIVE_KL = 10  # rollouts
ROUNDING = 1e-3  # nats, between the sampler and the reference


class Doubts:
    def __init__(self, args: OnlineConfig, has_functions: bool) -> None:
        self._negative_kl_streak = 0
        self._missing_eos_score = args.missing_eos_score if has_functions else None  # models can be centred

    def check(self, rollout: Rollout) -> None:
        self._negative_kl_streak = self._negative_kl_streak + 1 if rollout.mean_kl < -ROUNDING else 0
        if self._negative_kl_streak == LASTING_NEGATIVE_KL:
            logger.warning(
                "KL has been negative for %d rollouts, which samples from the policy almost never give. Check that "
                "nothing alters the responses, and that the policy and the reference have the same precision.",
                LASTING_NEGATIVE_KL,
            )
        if self._missing_eos_score is None:
            return
        usual = rollout.scores[rollout.ended].median().item()  # NaN if none ended
        if usual < self._missing_eos_score:
            logger.warning(
                "Responses that end score about %.3g, so a `missing_eos_score` of %s pays the policy for never ending. "
                "Lower it, or use `missing_eos_penalty`.",
                *(usual, self._missing_eos_score),
            )
            self._missing_eos_score = None
