"""Watching the rollouts of training for the signs of a faulty set-up. `guard.py` adds those of reward hacking."""

import logging
import math
from typing import Any

from transformers import TrainerCallback

from trl_tldr.trainers.common import memory_of
from trl_tldr.trainers.ppo.batch import Batch

logger = logging.getLogger(__name__)

LASTING_NEGATIVE_KL = 10  # rollouts
LASTING_FLAT_REWARD = 5
ROUNDING = 1e-3  # nats, between the sampler and the reference


class RolloutWatch(TrainerCallback):
    """What it has seen is in the trainer's state, so that a resumed run goes on watching as an unbroken one does."""

    def on_rollout(self, args: Any, state: Any, control: Any, rollout: Batch, tokenizer: Any) -> dict[str, float]:
        """Take in a rollout, and return metrics to log."""
        _follow_negative_kl(rollout.mean_kl, memory_of(state, "watch"))
        _note_unscored(rollout, memory_of(state, "watch"))
        group = args.num_generations if "groups" in args.algorithm.needs else 1
        is_last = state.global_step + 1 >= state.max_steps
        follow_flat_rewards(rollout.log.scores, group, memory_of(state, "flat"), is_last)
        return {}


def _follow_negative_kl(kl: float, memory: dict[str, Any]) -> None:
    memory["negative_kl"] = memory.get("negative_kl", 0) + 1 if kl < -ROUNDING else 0
    if memory["negative_kl"] == LASTING_NEGATIVE_KL:
        logger.warning(
            "KL has been negative for %d rollouts, which samples from the policy almost never give. Check that "
            "nothing alters the responses, and that the policy and the reference have the same precision.",
            LASTING_NEGATIVE_KL,
        )


def _note_unscored(rollout: Batch, memory: dict[str, Any]) -> None:
    unscored = int(rollout.scores.isnan().sum())
    if unscored and not memory.get("has_met_unscored"):
        memory["has_met_unscored"] = True
        logger.warning(
            "Every reward returned None for %d of %d responses, which teach nothing. See `rewards/unscored_rate`.",
            *(unscored, len(rollout.scores)),
        )


def follow_flat_rewards(scores: dict[str, list[float]], group: int, memory: dict[str, Any], is_last: bool) -> None:
    """For each reward, `memory` has the rollouts in a row in which it was flat, and its best score if it ever varied.

    It is flat if it sets no response apart within any `group` of them. One that stays at its best has been learned.
    """
    for name, own in scores.items():
        if len(own) < 2:
            continue
        (count, best), known = memory.get(name, (0, None)), _known(own)
        size = group if group > 1 and len(own) % group == 0 else len(own)
        if any(len(set(_known(own[at : at + size]))) > 1 for at in range(0, len(own), size)):
            count, best = 0, max(known if best is None else [*known, best])
        elif best is not None and min(known, default=-math.inf) >= best:
            count = 0
        else:
            count += 1
        memory[name] = [count, best]
        if count == LASTING_FLAT_REWARD or (is_last and best is None and count < LASTING_FLAT_REWARD):
            logger.warning(
                "The reward `%s` has set no response above another for %d rollouts, in which it has taught nothing. "
                "Read the samples: the task may be too hard, or the reward may misread them.",
                *(name, count),
            )


def _known(scores: list[float]) -> list[float]:
    return [score for score in scores if not math.isnan(score)]


def flat_rewards_in(memory: dict[str, Any]) -> list[str]:
    """Those that never varied, or that have not for a good while."""
    return [name for name, (count, best) in memory.items() if best is None or count >= LASTING_FLAT_REWARD]
