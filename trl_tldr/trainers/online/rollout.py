"""The record of one rollout."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import add

import torch
from accelerate.utils import gather_object
from torch import Tensor

from trl_tldr.models.sequences import Sequences
from trl_tldr.objectives.advantages import value_mask
from trl_tldr.rewards.episodes import RewardLog


@dataclass(frozen=True)
class Rollout:
    """Scored episodes. The tensors are on the CPU, and time runs over `response_length` slots."""

    sequences: Sequences
    mask: Tensor  # (episodes, time) True on response tokens
    logprobs: Tensor  # (episodes, time) under the policy that sampled them
    ref_logprobs: Tensor | None  # (episodes, time), if there is a reference
    kl: Tensor | None  # (episodes, time) estimated against it
    scores: Tensor  # (episodes,) after a missing EOS has been treated. NaN where no reward applied
    ended: Tensor  # (episodes,)
    sampler_logprobs: Tensor | None = None  # (episodes, time) by a sampler in another engine
    is_correct: Tensor | None = None  # (episodes,) for the positive-example loss
    log: RewardLog = field(default_factory=RewardLog)

    # The update fills in these (episodes, time) tensors, the last two only with a critic.
    rewards: Tensor | None = None
    advantages: Tensor | None = None
    values: Tensor | None = None
    returns: Tensor | None = None

    @property
    def value_mask(self) -> Tensor:
        return value_mask(self.mask)

    @property
    def sampler_gap(self) -> Tensor | None:
        """(episodes, time) the policy's log-probabilities minus another engine's, and zero where that gave none."""
        return None if self.sampler_logprobs is None else (self.logprobs - self.sampler_logprobs).nan_to_num(0.0)

    @property
    def mean_score(self) -> float:
        return self.scores.nanmean().nan_to_num().item()

    @property
    def mean_kl(self) -> float:
        """In nats a response, and 0 without a reference."""
        return 0.0 if self.kl is None else self.kl.sum(1).mean().item()

    @classmethod
    def join(cls, parts: list["Rollout"]) -> "Rollout":
        tensors = {
            name: None if first is None else torch.cat([getattr(part, name) for part in parts])
            for name, first in vars(parts[0]).items()
            if name not in ("sequences", "log")
        }
        sequences = reduce(add, (part.sequences for part in parts))
        return cls(sequences, log=RewardLog.join([part.log for part in parts]), **tensors)  # type: ignore[arg-type]


def by_time(rows: Sequence[Sequence[float]], mask: Tensor) -> Tensor:
    """(episodes, time) from one number for each token that the mask holds."""
    return torch.zeros(mask.shape).masked_scatter(mask, torch.tensor([value for row in rows for value in row]))


def pooled(episodes: Tensor, own: Tensor, mask: Tensor) -> Tensor:
    """(episodes, time) for the whole rollout, of which each process brings some rows. The rest is zero."""
    whole = torch.zeros(mask.shape)
    for rows, theirs in gather_object([(episodes, own.cpu())]):
        whole[rows] = theirs
    return torch.where(mask, whole, 0.0)
