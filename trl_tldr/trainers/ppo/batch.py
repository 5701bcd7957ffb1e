"""A rollout's episodes as tensors, with the log-probabilities that the update compares against."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from trl_tldr.models.sequences import Sequences, Tokens, pad_right
from trl_tldr.objectives.advantages import kl_estimate, value_mask
from trl_tldr.records import Row
from trl_tldr.rewards.checks import require_known_tokens
from trl_tldr.rewards.inputs import RewardLog
from trl_tldr.rewards.weighted import Rewards
from trl_tldr.rollouts.episode import Episode, sequences_of
from trl_tldr.trainers.ppo.models import Models


@dataclass(frozen=True)
class Batch:
    """The tensors are on the CPU, and time runs over the completions' slots. Callbacks see it as `rollout`."""

    sequences: Sequences
    mask: Tensor  # (episodes, time) True where the policy wrote
    logprobs: Tensor  # (episodes, time) under the policy that sampled them
    ref_logprobs: Tensor | None  # (episodes, time), if there is a reference
    kl: Tensor | None  # (episodes, time) estimated against it
    scores: Tensor  # (episodes,) the rewards' weighted sum. NaN where no reward applied
    ended: Tensor  # (episodes,)
    sampler_logprobs: Tensor | None = None  # (episodes, time) by a sampler in another engine
    teacher_logprobs: Tensor | None = None  # (episodes, time)
    is_correct: Tensor | None = None  # (episodes,) for the positive-example loss
    log: RewardLog = field(default_factory=RewardLog)
    activity: list[Row] = field(default_factory=list)  # each episode's turns and calls, if the task has several turns
    first_round: "Batch | None" = None  # of dynamic sampling, before any group was replaced
    unscored: Tensor | None = None  # (episodes,) those without a score that a teacher or KL still teaches
    weights: Tensor | None = None  # (episodes, time) in the policy's loss, if they are not each minibatch's average

    # The update fills in these (episodes, time) tensors, the last two only with a critic.
    rewards: Tensor | None = None
    advantages: Tensor | None = None
    values: Tensor | None = None
    returns: Tensor | None = None

    @property
    def as_sampled(self) -> "Batch":
        """Episodes that show how the policy answers. Those that dynamic sampling keeps are no fair sample of that."""
        return self.first_round or self

    @property
    def scored_mask(self) -> Tensor:
        """(episodes, time) the tokens that learn from a score."""
        return self.mask if self.unscored is None else self.mask & ~self.unscored[:, None]

    @property
    def value_mask(self) -> Tensor:
        return value_mask(self.scored_mask)

    @property
    def lengths(self) -> Tensor:
        """(episodes,) the tokens that the policy wrote."""
        return self.mask.sum(1)

    @property
    def written(self) -> list[Tokens]:
        """Those tokens themselves."""
        rows = zip(self.sequences.completions, self.mask.tolist(), strict=True)
        return [tuple(compress(completion, mask)) for completion, mask in rows]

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


def collate(
    episodes: Sequence[Episode],
    rewards: Rewards,
    policy: nn.Module,
    models: Models,
    off_policy: bool = False,
) -> Batch:
    """This process's episodes.

    Args:
        policy: The unsharded one that sampled.
        off_policy: Another engine sampled, whose log-probabilities are not quite the policy's.
    """
    args, sequences = models.args, sequences_of(episodes)
    mask = _mask_of(episodes, args.least_width)
    sampled = _sampler_logprobs(episodes, mask)
    if sampled is not None and args.updates_once and not off_policy:
        logprobs = sampled  # no ratio will need them, so they need not be rounded as in training
    else:
        logprobs = models.logprobs(policy, sequences, mask)

    ref_logprobs, kl = None, None
    if models.reference is not None:
        ref_logprobs = models.frozen_logprobs(models.reference, sequences, mask)
        kl = kl_estimate(logprobs, ref_logprobs, mask, args.kl_estimator)
    teacher_logprobs = None
    if models.teacher is not None:
        require_known_tokens(models.teacher, "The teacher", sequences)
        teacher_logprobs = models.frozen_logprobs(models.teacher, sequences, mask)
    return Batch(
        sequences=sequences,
        mask=mask,
        logprobs=logprobs,
        ref_logprobs=ref_logprobs,
        kl=kl,
        scores=torch.from_numpy(rewards.scoring.totals([episode.rewards for episode in episodes], np.float32)),
        ended=torch.tensor([episode.ended for episode in episodes]),
        sampler_logprobs=sampled if off_policy else None,
        teacher_logprobs=teacher_logprobs,
        log=rewards.log,
        activity=[episode.activity for episode in episodes],
    )


def concatenate(parts: Sequence[Batch]) -> Batch:
    """One after another. They may differ in width."""
    width = max(part.mask.shape[1] for part in parts)
    tensors: dict[str, Any] = {}
    for name, value in vars(parts[0]).items():
        if isinstance(value, Tensor):
            rows = [getattr(part, name) for part in parts]
            if value.dim() == 2:
                rows = [nn.functional.pad(own, (0, width - own.shape[1])) for own in rows]
            tensors[name] = torch.cat(rows)
    sequences = sum((part.sequences for part in parts), Sequences([], []))
    log, activity = RewardLog.join([part.log for part in parts]), [row for part in parts for row in part.activity]
    return replace(parts[0], sequences=sequences, log=log, activity=activity, **tensors)


def join(parts: Sequence[Batch], rewards: Rewards, positive_score: float) -> Batch:
    """All processes' episodes, so that a group's statistics do not depend on how they were shared out."""
    batch = concatenate(parts)
    log = batch.log
    by_name = [dict(zip(log.scores, values, strict=True)) for values in zip(*log.scores.values(), strict=True)]
    scores = torch.zeros(len(batch.mask))  # with a teacher alone
    if any(rewards.scoring.weights.values()):
        scores = torch.from_numpy(rewards.scoring.for_training(by_name, batch.ended.numpy()))
    return replace(batch, scores=scores, is_correct=scores >= positive_score)


def as_drawn(episodes: Sequence[Episode], scores: Tensor, log: RewardLog, response_length: int) -> Batch:
    """Scored episodes that no model reads. Their log-probabilities are the sampler's, or NaN if it gave none."""
    mask = _mask_of(episodes, response_length)
    sampled = _sampler_logprobs(episodes, mask)
    return Batch(
        sequences=sequences_of(episodes),
        mask=mask,
        logprobs=torch.full(mask.shape, torch.nan) if sampled is None else sampled,
        ref_logprobs=None,
        kl=None,
        scores=scores,
        ended=torch.tensor([episode.ended for episode in episodes]),
        log=log,
    )


def gather_rows(indices: Tensor, own: Tensor, mask: Tensor) -> Tensor:
    """(episodes, time) for the whole batch, of which each process brings some rows. The rest is zero."""
    whole = torch.zeros(mask.shape)
    for their_indices, their_rows in gather_object([(indices, own.cpu())]):
        whole[their_indices] = their_rows
    return torch.where(mask, whole, 0.0)


def _mask_of(episodes: Sequence[Episode], least_width: int) -> Tensor:
    masks = [episode.loss_mask for episode in episodes]
    return pad_right(masks, max(least_width, *map(len, masks))).bool()


def _sampler_logprobs(episodes: Sequence[Episode], mask: Tensor) -> Tensor | None:
    if not all(episode.sampler_logprobs for episode in episodes):
        return None
    flat = torch.tensor([logprob for episode in episodes for logprob in episode.sampler_logprobs])
    padded = torch.zeros(mask.shape).masked_scatter(sequences_of(episodes).mask(mask.shape[1]), flat)
    return torch.where(mask, padded, 0.0)
