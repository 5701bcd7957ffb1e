"""The record of one rollout, and the order in which an update goes through it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from functools import reduce
from operator import add

import numpy as np
import torch
from torch import Tensor, nn

from trl_tldr.models.compute.passes import passes_for
from trl_tldr.models.compute.routes import kernel_for
from trl_tldr.models.devices import send
from trl_tldr.models.sequences import Sequences
from trl_tldr.objectives.advantages import value_mask
from trl_tldr.objectives.ppo import token_weights
from trl_tldr.trainers.ppo.config import PPOConfig
from trl_tldr.trainers.ppo.rewards import RewardLog


@dataclass(frozen=True)
class Rollout:
    """Scored episodes. The tensors are on the CPU, and time runs over `response_length` slots."""

    sequences: Sequences
    mask: Tensor  # (episodes, time) True on response tokens
    logprobs: Tensor  # (episodes, time) under the policy that sampled them
    kl: Tensor  # (episodes, time) estimated against the reference
    values: Tensor  # (episodes, time) zero outside `value_mask(mask)`, and everywhere until the critic has run
    scores: Tensor  # (episodes,) after a missing EOS has been treated
    ended: Tensor  # (episodes,)
    log: RewardLog = field(default_factory=RewardLog)

    @classmethod
    def join(cls, parts: list["Rollout"]) -> "Rollout":
        names = [spec.name for spec in fields(cls) if spec.type is Tensor]
        tensors = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
        sequences = reduce(add, (part.sequences for part in parts))
        return cls(sequences, log=RewardLog.join([part.log for part in parts]), **tensors)


@dataclass(frozen=True)
class Minibatch:
    """One process's share of an optimizer step. A weighted sum over tokens, averaged over processes, is the loss."""

    episodes: Tensor  # (episodes,) indices into the rollout
    policy_weights: Tensor  # (episodes, time)
    value_weights: Tensor  # (episodes, time)


@dataclass(frozen=True)
class Pass:
    """The episodes of a minibatch that train at once. The weights are on the device."""

    episodes: Tensor
    sequences: Sequences
    policy_weights: Tensor
    value_weights: Tensor

    def rows_of(self, whole: Tensor) -> Tensor:
        """These episodes' rows of a rollout's tensor, on the device."""
        return send(whole[self.episodes], self.policy_weights.device)


def training_passes(
    rollout: Rollout, minibatch: Minibatch, models: list[nn.Module], tokens: int, args: PPOConfig
) -> list[Pass]:
    """Passes of at most this many tokens. The weights hold the averaging, so any division gives the same gradient."""
    sequences, passes = rollout.sequences.select(minibatch.episodes.tolist()), []
    keeps_to_micro_batches = args.num_generations == 1 and not all(map(kernel_for, models))
    most = args.per_device_train_batch_size if keeps_to_micro_batches else len(sequences)
    for rows in passes_for(models, sequences, tokens, max_entries=most):
        episodes = minibatch.episodes[rows]
        weights = (send(whole[rows], args.device) for whole in (minibatch.policy_weights, minibatch.value_weights))
        passes.append(Pass(episodes, sequences.select(rows), *weights))
    return passes


def minibatches(mask: Tensor, args: PPOConfig, step: int) -> Iterator[Minibatch]:
    """This process's minibatches for all epochs of a rollout, whose (episodes, time) mask covers every process."""
    random, rank, processes = np.random.default_rng([args.seed, step, 1]), args.process_index, args.world_size
    groups = np.arange(len(mask)) // args.num_generations
    for _ in range(args.num_ppo_epochs):
        keys = random.permutation(groups[-1] + 1)[groups]  # a prompt's responses stay side by side
        if args.loss_average == "minibatch" and args.num_mini_batches > 1:
            # Shuffled as a whole, so that a minibatch holds the same episodes on any number of processes.
            order = keys.argsort(kind="stable").reshape(args.num_mini_batches, processes, -1)
        else:
            order = np.lexsort((keys, np.arange(len(mask)) // args.local_batch_size))
            order = order.reshape(processes, args.num_mini_batches, -1).swapaxes(0, 1)
        for shares in torch.from_numpy(order):
            weights = (_weights(whole[shares], rank, args) for whole in (mask, value_mask(mask)))
            yield Minibatch(shares[rank], *weights)


def _weights(masks: Tensor, rank: int, args: PPOConfig) -> Tensor:
    """From the (processes, episodes, time) masks of a minibatch."""
    if args.loss_average == "micro_batch":
        return token_weights(masks[rank], args.per_device_train_batch_size)
    return masks[rank] * (len(masks) / masks.sum().clamp(min=1))
