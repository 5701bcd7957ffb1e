"""The order in which an update goes through a rollout, and the weight of each token in its losses."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from trl_tldr.models.compute.layers import options_of
from trl_tldr.models.compute.passes import passes_for
from trl_tldr.models.compute.routes import kernel_for
from trl_tldr.models.devices import send
from trl_tldr.models.sequences import Sequences
from trl_tldr.objectives.ppo import token_weights
from trl_tldr.objectives.preferences import best_and_worst
from trl_tldr.trainers.online.config import OnlineConfig
from trl_tldr.trainers.online.rollout import Rollout


@dataclass(frozen=True)
class Minibatch:
    """One process's share of an optimizer step. A weighted sum over tokens, averaged over processes, is a loss."""

    episodes: Tensor  # (episodes,) indices into the rollout
    weights: dict[str, Tensor]  # (episodes, time) for each loss, and for the logged figures
    everyones: Tensor  # the episodes of all processes


@dataclass(frozen=True)
class Pass:
    """The episodes of a minibatch that train at once. The weights are on the device."""

    episodes: Tensor
    sequences: Sequences
    weights: dict[str, Tensor]

    def rows_of(self, whole: Tensor | None) -> Tensor:
        """These episodes' rows of a rollout's tensor, on the device."""
        assert whole is not None
        return send(whole[self.episodes], self.weights["policy"].device)


def training_passes(
    rollout: Rollout, minibatch: Minibatch, models: list[nn.Module], tokens: int, args: OnlineConfig
) -> list[Pass]:
    """Passes of at most this many tokens. The weights hold the averaging, so any division gives the same gradient."""
    # Episodes that weigh nothing are not computed. DDP still needs one pass from each process.
    weighed = minibatch.weights["policy"].any(1).nonzero()[:, 0].tolist() or [0]
    sequences, passes = rollout.sequences.select(minibatch.episodes[weighed].tolist()), []
    is_grouped = args.num_generations > 1 and not options_of(models[0]).balances_experts
    keeps_to_micro_batches = not is_grouped and not all(map(kernel_for, models))
    most = args.per_device_train_batch_size if keeps_to_micro_batches else len(sequences)
    for numbers in passes_for(models, sequences, tokens, max_entries=most):
        rows = [weighed[number] for number in numbers]
        weights = {name: send(whole[rows], args.device) for name, whole in minibatch.weights.items()}
        passes.append(Pass(minibatch.episodes[rows], sequences.select(numbers), weights))
    return passes


def minibatches(rollout: Rollout, args: OnlineConfig, step: int) -> Iterator[Minibatch]:
    """This process's minibatches for all epochs of a rollout, which holds the episodes of every process."""
    random, processes, losses = np.random.default_rng([args.seed, step, 1]), args.world_size, _losses(rollout, args)
    episodes = np.arange(len(rollout.mask))
    groups = episodes // args.num_generations
    for _ in range(args.num_ppo_epochs):
        keys = random.permutation(groups[-1] + 1)[groups]  # a prompt's responses stay side by side
        if args.loss_average != "micro_batch" and args.num_mini_batches > 1:
            # Shuffled as a whole, so that a minibatch holds the same episodes on any number of processes.
            order = keys.argsort(kind="stable").reshape(args.num_mini_batches, processes, -1)
        else:
            order = np.lexsort((keys, episodes // args.local_batch_size))
            order = order.reshape(processes, args.num_mini_batches, -1).swapaxes(0, 1)
        for shares in torch.from_numpy(order):
            weights = {name: _own_weights(mask[shares], average, args) for name, (mask, average) in losses.items()}
            yield Minibatch(shares[args.process_index], weights, shares.flatten())


def _losses(rollout: Rollout, args: OnlineConfig) -> dict[str, tuple[Tensor, str]]:
    """The tokens that each loss covers, and how it averages over them."""
    assert rollout.is_correct is not None
    mask, average = rollout.mask, str(args.loss_average)
    if args.loss_type == "dpo":
        scores = torch.where(mask[:, 0], rollout.scores, torch.nan).view(-1, args.num_generations)
        mask, average = mask & best_and_worst(scores).bool().view(-1, 1), "sum"
    return {
        "policy": (mask, average),
        "value": (rollout.value_mask, average),
        "correct": (mask & rollout.is_correct[:, None], "minibatch"),
        "figures": (mask, "micro_batch" if average == "micro_batch" else "minibatch"),
    }


def _own_weights(masks: Tensor, average: str, args: OnlineConfig) -> Tensor:
    """From the (processes, episodes, time) masks of a minibatch."""
    if average == "micro_batch":
        return token_weights(masks[args.process_index], average, args.per_device_train_batch_size)
    return len(masks) * token_weights(masks.flatten(0, 1), average).view(masks.shape)[args.process_index]
