"""Running the policy, the critic, the reference, the teacher and the reward models."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from trl_tldr.models.compute.experts import router_losses
from trl_tldr.models.compute.forward import token_stats, token_values
from trl_tldr.models.compute.head import TokenStats
from trl_tldr.models.devices import onloaded
from trl_tldr.models.generation.native import NativeSampler
from trl_tldr.models.generation.sampler import Response, Sampler
from trl_tldr.models.generation.turns import Replier, turn_by_turn
from trl_tldr.models.generation.vllm import VLLMSampler
from trl_tldr.models.sequences import Sequences, Tokens
from trl_tldr.rewards.weighted import Pass
from trl_tldr.trainers.learner import Learner
from trl_tldr.trainers.ppo.config import PPOConfig


@dataclass(frozen=True)
class Models:
    """What they say about episodes, without gradients and on the CPU. All but the policy may be None."""

    policy: Any
    reference: Any
    critic: Any
    teacher: Any
    learner: Learner
    args: PPOConfig
    vocabulary_size: int | None  # the ids from this one on are never sampled

    def logprobs(self, policy: nn.Module, sequences: Sequences, mask: Tensor) -> Tensor:
        """(episodes, time) under the unsharded policy, and zero where the mask is False."""
        return torch.where(mask, self._infer(partial(self._token_logprobs, mask.shape[1]), policy, sequences), 0.0)

    def frozen_logprobs(self, model: nn.Module, sequences: Sequences, mask: Tensor) -> Tensor:
        """The same under the reference or the teacher."""
        logprobs = self._infer_frozen(partial(self._token_logprobs, mask.shape[1]), model, sequences)
        return torch.where(mask, logprobs, 0.0)

    def values(self, sequences: Sequences) -> Tensor:
        """(episodes, time) All processes must call it."""
        with self.learner.unsharded(self.critic) as critic:
            return self._infer(partial(response_values, width=self.args.response_length), critic, sequences)

    def reward_scores(self, scores: Pass, reward_model: nn.Module, sequences: Sequences) -> list[float]:
        return self._infer_frozen(scores, reward_model, sequences).tolist()

    def _token_logprobs(self, width: int, model: nn.Module, sequences: Sequences) -> Tensor:
        mask, temperature = sequences.mask(width), self.args.effective_temperature
        return token_stats(model, sequences, mask, temperature, vocabulary_size=self.vocabulary_size).logprobs

    def _infer(self, function: Callable[[Any, Sequences], Tensor], model: nn.Module, sequences: Sequences) -> Tensor:
        return self.learner.infer(function, model, sequences, self.args.local_rollout_forward_batch_size).cpu()

    def _infer_frozen(
        self, function: Callable[[Any, Sequences], Tensor], model: nn.Module, sequences: Sequences
    ) -> Tensor:
        with onloaded(model, self.args.device) if self.args.offload_frozen_models else nullcontext():
            return self._infer(function, model, sequences)


@dataclass(frozen=True)
class TrainingSampler:
    """A `Sampler` in the precision of training, for a policy whose weights change before the next call."""

    sampler: Sampler
    accelerator: Any
    positions: float  # of the policy

    def sample(
        self,
        prompts: Sequence[Tokens],
        noise: Tensor,
        temperature: float,
        stop_tokens: Collection[int],
        progress: Callable[[int], object] | None = None,
        replier: Replier | None = None,
    ) -> list[Response]:
        def one_turn(prompts: Sequence[Tokens], noise: Tensor) -> list[Response]:
            return self.sampler.sample(prompts, noise, temperature, stop_tokens)

        with self.accelerator.autocast():
            if isinstance(self.sampler, NativeSampler):
                responses = self.sampler.sample(prompts, noise, temperature, stop_tokens, progress, replier)
            elif replier is None:
                responses = one_turn(prompts, noise)
            else:
                responses = turn_by_turn(one_turn, prompts, noise, stop_tokens, replier, self.positions, self._most)
        self.weights_changed()
        return responses

    def _most(self, own: int) -> int:
        return max(gather_object([own])) if isinstance(self.sampler, VLLMSampler) else own

    def weights_changed(self) -> None:
        self.sampler.weights_changed()


class PolicyAndCritic(nn.Module):
    """The trained models as one, for one optimizer and one gradient synchronisation. There may be no critic."""

    def __init__(self, policy: Any, value_model: Any) -> None:
        super().__init__()
        self.policy, self.value_model, self.config = policy, value_model, policy.config
        layers = (getattr(part, "_no_split_modules", None) or () for part in self.children())
        self._no_split_modules = sorted(set().union(*layers))  # what FSDP shards by
        self.syncs_once = True  # as DDP does, in a step's last backward pass. An engine syncs in each

    def forward(
        self,
        role: Literal["policy", "critic"],
        sequences: Sequences,
        width: int,
        temperature: float = 1.0,
        vocabulary_size: int | None = None,
    ) -> Any:
        """The policy's `TokenStats` and router losses, or the critic's values. DDP would move a tensor argument."""
        if role == "critic":
            return response_values(self.value_model, sequences, width)
        stats, losses = policy_stats(self.policy, sequences, width, temperature, vocabulary_size)
        if self.value_model is not None and self.syncs_once:
            stats = stats._replace(logprobs=_AlsoReaching.apply(stats.logprobs, *self.value_model.parameters()))
        return stats, losses

    # `Trainer` calls one of these two, depending on its version.
    def activation_checkpointing_enable(self, **options: Any) -> None:
        for model in self.children():
            model.activation_checkpointing_enable(**options)  # type: ignore[operator]

    def gradient_checkpointing_enable(self, **options: Any) -> None:
        for model in self.children():
            model.gradient_checkpointing_enable(**options)  # type: ignore[operator]


class _AlsoReaching(torch.autograd.Function):
    """Adds nothing to these parameters' gradients, but lets DDP see the backward pass arrive, and so average them."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *parameters: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return upstream, *[None] * (len(ctx.needs_input_grad) - 1)


def policy_stats(
    policy: nn.Module, sequences: Sequences, width: int, temperature: float, vocabulary_size: int | None
) -> tuple[TokenStats, list[Tensor]]:
    """With the router's auxiliary loss, if there is one."""
    with router_losses(policy) as losses:
        stats = token_stats(policy, sequences, sequences.mask(width), temperature, vocabulary_size=vocabulary_size)
    return stats, losses


def response_values(critic: nn.Module, sequences: Sequences, width: int) -> Tensor:
    """(episodes, width) the critic's output before each response token, and then at the last one."""
    values = token_values(critic, sequences)
    return nn.functional.pad(values, (0, width - values.shape[1]))  # a negative amount cuts
