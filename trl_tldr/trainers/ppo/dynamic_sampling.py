"""Dynamic sampling (DAPO, Yu et al. 2025): a group whose scores are all equal gives its place to another prompt's."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object

from trl_tldr.rewards.inputs import RewardLog
from trl_tldr.rollouts.activity import activity_metrics
from trl_tldr.rollouts.episode import Episode
from trl_tldr.rollouts.scoring import Scoring
from trl_tldr.trainers.ppo.batch import Batch, as_drawn
from trl_tldr.trainers.ppo.config import PPOConfig
from trl_tldr.trainers.ppo.reporting import equal_groups, reward_metrics
from trl_tldr.trainers.samplers import data_seed_of

logger = logging.getLogger(__name__)

Round = tuple[list[Episode], RewardLog]  # one process's episodes, and what their rewards logged


@dataclass(frozen=True)
class Sampled:
    """
    Args:
        kept: This process's share of the batch to train on.
        metrics: Of all that was sampled.
    """

    kept: Round
    first_round: Batch | None = None
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class DynamicSampling:
    """
    Args:
        step: The number of this rollout, from 0.
        rows: In the training set.
        sample: From rows of the training set and the number of the round, to their scored episodes.
        memory: Is saved in checkpoints.
    """

    args: PPOConfig
    scoring: Scoring
    step: int
    rows: int
    sample: Callable[[list[int], int], Round]
    memory: dict[str, Any]

    def fill(self, first: Round) -> Sampled:
        args, size = self.args, self.args.num_generations
        wanted, rounds = args.batch_size // size, 1
        episodes, log = _gathered(first)
        first_round = as_drawn(episodes, self._scores(episodes), log, args.response_length)
        while True:
            scores = self._scores(episodes)
            is_equal = self._equal_groups(scores, log)
            found = int((~is_equal).sum())
            if found >= wanted or rounds == args.max_sampling_rounds:
                break
            further, further_log = _gathered(self.sample(self._further_rows(found, len(is_equal), rounds), rounds))
            episodes, log, rounds = episodes + further, RewardLog.join([log, further_log]), rounds + 1

        # If the rounds ran out, equal groups fill the rest, so that the batch keeps its size.
        groups = sorted(is_equal.int().argsort(stable=True)[:wanted].tolist())
        kept = [group * size + member for group in groups for member in range(size)]
        own = kept[args.process_index * args.local_batch_size :][: args.local_batch_size]
        metrics = reward_metrics(log, scores) | {
            "objective/scores": scores.nanmean().nan_to_num().item(),
            "objective/equal_scores_rate": is_equal.float().mean().item(),
            "response/length": fmean(episode.length for episode in episodes),
            "response/eos_rate": fmean(episode.ended for episode in episodes),
            "sampling/rounds": rounds,
            "sampling/dropped_episodes": len(episodes) - len(kept),
            "sampling/unfilled_rate": max(wanted - found, 0) / wanted,
        }
        metrics |= activity_metrics([episode.activity for episode in episodes])
        if found < wanted:
            self._warn_once(found, wanted)
        return Sampled(([episodes[number] for number in own], log.select(own, len(episodes))), first_round, metrics)

    def _equal_groups(self, scores: torch.Tensor, log: RewardLog) -> torch.Tensor:
        """By the deciding reward. A group to which that does not apply, as one of another task, goes by its scores."""
        size, name = self.args.num_generations, self.args.dynamic_sampling_reward
        if name is None:
            return equal_groups(scores, size)
        deciding = torch.tensor(log.scores[name])
        is_unscored = deciding.view(-1, size).isnan().all(1)
        return torch.where(is_unscored, equal_groups(scores, size), equal_groups(deciding, size))

    def _scores(self, episodes: list[Episode]) -> torch.Tensor:
        ended = np.array([episode.ended for episode in episodes])
        return torch.from_numpy(self.scoring.for_training([episode.rewards for episode in episodes], ended))

    def _further_rows(self, found: int, sampled: int, number: int) -> list[int]:
        """This process's share of as many groups as are likely to fill the batch, and of at most a batch.

        They depend on the seed, the step and the round alone, and leave the order of the first rounds as it is.
        """
        args, size = self.args, self.args.num_generations
        wanted = args.batch_size // size
        groups = min(math.ceil((wanted - found) * sampled / found), wanted) if found else wanted
        groups += -groups % (args.world_size // math.gcd(args.world_size, size))  # so that the shares are equal
        random = np.random.default_rng([data_seed_of(args), self.step, number, 3])
        rows = random.choice(self.rows, groups, replace=groups > self.rows).repeat(size)
        return np.split(rows, args.world_size)[args.process_index].tolist()

    def _warn_once(self, found: int, wanted: int) -> None:
        if not self.memory.get("has_run_out"):
            self.memory["has_run_out"] = True
            logger.warning(
                "In step %d, `max_sampling_rounds` (%d) gave only %d of %d groups whose scores differ, so equal groups "
                "fill the batch. The task may be too hard, or learned. See `sampling/unfilled_rate`.",
                *(self.step + 1, self.args.max_sampling_rounds, found, wanted),
            )


def _gathered(own: Round) -> Round:
    parts = gather_object([own])
    return [episode for episodes, _ in parts for episode in episodes], RewardLog.join([log for _, log in parts])
