"""A task's rewards together: each one's scores, their weighted sum, and the rule for a response that does not end."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from trl_tldr.models.sequences import Sequences
from trl_tldr.objectives.advantages import treat_missing_eos
from trl_tldr.rewards.episodes import Episodes, RewardLog
from trl_tldr.rewards.scorers import Reward, is_centred, score_episodes
from trl_tldr.rollouts.episode import Episode, sequences_of


@dataclass(frozen=True)
class WeightedRewards:
    """
    Args:
        tokenizer: The policy's.
        run_model: Gives a reward model's scores, in the caller's precision and passes.
        trainer_state: For the functions that ask for it.
        log: Receives what the functions log, and the scores of the latest episodes.
    """

    members: list[Reward]
    tokenizer: Any
    run_model: Callable[[nn.Module, Sequences], list[float]]
    missing_eos_penalty: float | None = None
    missing_eos_score: float | None = None
    trainer_state: Any = None
    log: RewardLog = field(default_factory=RewardLog)

    def score(self, episodes: Sequence[Episode]) -> list[Episode]:
        examples = [episode.example for episode in episodes]
        responses = Episodes(sequences_of(episodes), examples, self.tokenizer, self.trainer_state, self.log)
        score_episodes(self.members, responses, self.run_model)
        scored = []
        for number, episode in enumerate(episodes):
            values = {reward.name: self.log.scores[reward.name][number] for reward in self.members}
            rewards = {name: None if math.isnan(value) else value for name, value in values.items()}
            scored.append(replace(episode, rewards=rewards))
        return scored

    def totals(self, episodes: Sequence[Episode]) -> Tensor:
        """(episodes,) the weighted sum. A reward that does not apply adds nothing; if none does, the sum is NaN."""
        parts = []
        for reward in self.members:
            if reward.weight:
                values = [episode.rewards[reward.name] for episode in episodes]
                parts.append(reward.weight * torch.tensor([math.nan if value is None else value for value in values]))
        weighted = torch.stack(parts)
        return torch.where(weighted.isnan().all(0), torch.nan, weighted.nansum(0))

    def with_missing_eos(self, totals: Tensor, ended: Tensor) -> Tensor:
        """Of a whole rollout, since a response that does not end must stay below those that do."""
        penalty, replacement = self.missing_eos_penalty, self.missing_eos_score
        return treat_missing_eos(totals, ended, penalty, replacement, is_centred(self.members))
