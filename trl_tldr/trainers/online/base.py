"""The online loop inside `Trainer`: where its models run, its data order, logs and checkpoints."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property, partial
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from trl_tldr.models.compute.forward import in_passes, scores, token_logprobs
from trl_tldr.models.compute.head import TokenStats
from trl_tldr.models.compute.support import require_supported
from trl_tldr.models.devices import placed, visiting
from trl_tldr.models.generation.native import NativeSampler
from trl_tldr.models.generation.sampler import Sampler
from trl_tldr.models.generation.vllm import VLLMSampler
from trl_tldr.models.inspection import evaluation_mode
from trl_tldr.models.sequences import Sequences
from trl_tldr.models.weights.roles import held_for_autocast
from trl_tldr.objectives.advantages import treat_missing_eos
from trl_tldr.rewards.scorers import ModelReward, Reward, is_centred
from trl_tldr.trainers.common import CommonTrainer, memory_of
from trl_tldr.trainers.engines import half_precision
from trl_tldr.trainers.online.config import OnlineConfig
from trl_tldr.trainers.online.controls import Controls
from trl_tldr.trainers.online.doubts import Doubts, flat_rewards_in, follow_flat_rewards
from trl_tldr.trainers.online.guard import healthy_checkpoint, stopping_alarm
from trl_tldr.trainers.online.minibatches import Pass
from trl_tldr.trainers.online.prompts import KeepingRows
from trl_tldr.trainers.online.reporting import group_metrics, reward_metrics, rollout_metrics
from trl_tldr.trainers.online.roles import PolicyAndCritic
from trl_tldr.trainers.online.rollout import Rollout, pooled
from trl_tldr.trainers.samplers import EpisodeSampler, EpisodeStream

logger = logging.getLogger(__name__)


class OnlineBase(CommonTrainer):
    args: OnlineConfig
    model: Any
    control: Any

    # A subclass sets these before it calls the constructor. The reference and the critic may be None.
    policy_model: Any
    ref_model: Any
    value_model: Any
    rewards: list[Reward]
    stop_tokens: frozenset[int]

    def __init__(self, sampler: Callable[[nn.Module], Sampler] | None, **arguments: Any) -> None:
        use_cache = getattr(self.policy_model.config, "use_cache", True)
        super().__init__(model=PolicyAndCritic(self.policy_model, self.value_model), **arguments)
        self.policy_model.config.use_cache = use_cache  # `Trainer` turns it off, and the saved policy would keep that
        self._place_roles()
        self._apply_common_details(self.model)
        for trained in self._trained_models:
            require_supported(trained)
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._new_sampler, self._samplers = sampler, dict[nn.Module, Sampler]()
        self._doubts = Doubts()
        self.state.episode = 0

    @property
    def _model_rewards(self) -> list[ModelReward]:
        return [reward for reward in self.rewards if isinstance(reward, ModelReward)]

    @property
    def _lead_reward(self) -> ModelReward | None:
        return next((reward for reward in self._model_rewards if reward.weight > 0 and reward.shares_tokens), None)

    def _place_roles(self) -> None:
        self.model.syncs_once = not self._has_engine
        for trained in self._trained_models:
            self.allow_whole(trained)
        self.ref_model = None if self.ref_model is None else self._held(self.ref_model)
        for reward in self._model_rewards:
            reward.model = self._held(reward.model)

    def _held(self, frozen: nn.Module) -> Any:
        """In the precision that it computes in, and where it waits."""
        dtype = half_precision(self.args)
        if dtype is not None and self._has_engine:  # as the engine runs the trained ones
            for weight in (weight for weight in frozen.parameters() if weight.is_floating_point()):
                weight.data = weight.data.to(dtype)
        elif dtype is not None:
            frozen = held_for_autocast(frozen, dtype, self.args.device, self.model)
        return placed(frozen, "cpu" if self.args.offload_frozen_models else self.args.device)

    @property
    def _trained_models(self) -> list[nn.Module]:
        return [model for model in (self.policy_model, self.value_model) if model is not None]

    @property
    def _frozen_models(self) -> list[nn.Module]:
        models = (self.ref_model, *(reward.model for reward in self._model_rewards))
        return [model for model in models if model is not None]

    @property
    def _published_model(self) -> nn.Module:
        return self.policy_model

    @property
    def _trains_policy(self) -> bool:
        return self.state.global_step >= self.args.critic_warmup_steps

    def _sampler_of(self, policy: nn.Module) -> Sampler:
        if policy not in self._samplers:
            args = self.args
            limits = args.local_rollout_forward_batch_size, args.max_tokens_per_pass, args.max_cache_tokens
            self._samplers[policy] = self._new_sampler(policy) if self._new_sampler else NativeSampler(policy, *limits)
        return self._samplers[policy]

    @cached_property
    def _vllm(self) -> Sampler:
        """For rollouts only. In an evaluation the processes have unequal shares, and the same noise each time."""
        args = self.args
        options = args.vllm_options | {"max_num_seqs": args.local_rollout_forward_batch_size}
        return VLLMSampler(self.policy_model, self.accelerator, self.processing_class, **options)

    def _joined(self, parts: list[Rollout]) -> Rollout:
        """All processes' episodes, so that a group's statistics do not depend on how they were shared out."""
        args, rollout = self.args, Rollout.join(parts)
        scores = treat_missing_eos(
            rollout.scores, rollout.ended, args.missing_eos_penalty, args.missing_eos_score, is_centred(self.rewards)
        )
        return replace(rollout, scores=scores, is_correct=scores >= args.positive_score)

    def _measure(self, function: Callable[[Any, Sequences], Tensor], model: nn.Module, sequences: Sequences) -> Tensor:
        """Apply a function of a model to every episode, without gradients and in bounded passes."""
        args, is_away = self.args, self.args.offload_frozen_models and model in self._frozen_models
        size, cap = args.local_rollout_forward_batch_size, args.max_tokens_per_pass
        with visiting(model, args.device) if is_away else nullcontext(), evaluation_mode(model):  # noqa: SIM117
            with self.accelerator.autocast():
                return in_passes(partial(function, model), model, sequences, cap, max_entries=size).cpu()

    def _model_scores(self, model: nn.Module, sequences: Sequences) -> list[float]:
        return self._measure(scores, model, sequences).tolist()

    def _logprobs(self, model: nn.Module, sequences: Sequences) -> Tensor:
        width, divisor = self.args.response_length, self.args.logit_divisor
        return self._measure(
            lambda model, part: token_logprobs(model, part, part.mask(width), divisor), model, sequences
        )

    def _logprobs_now(self, rollout: Rollout, episodes: Tensor) -> Tensor:
        """(episodes, time) under the policy as it has become, for these episodes of each process."""
        with self.whole(self.policy_model) as policy:
            return pooled(episodes, self._logprobs(policy, rollout.sequences.select(episodes.tolist())), rollout.mask)

    def _stats(self, model: nn.Module, part: Pass) -> tuple[TokenStats, list[Tensor]]:
        """With the router's auxiliary loss, if there is one."""
        with torch.set_grad_enabled(self._trains_policy):
            return model("policy", part.sequences, self.args.response_length, self.args.logit_divisor)

    def _optimizer_step(self, model: nn.Module) -> None:
        if self.args.max_grad_norm > 0:
            self.accelerator.clip_grad_norm_(model.parameters(), self.args.max_grad_norm)
        self.callback_handler.on_pre_optimizer_step(self.args, self.state, self.control)
        self.optimizer.step()
        self.callback_handler.on_optimizer_step(self.args, self.state, self.control)
        if not self.is_deepspeed_enabled:  # which has stepped and cleared already, inside the last backward pass
            model.zero_grad(set_to_none=False)  # the next minibatch needs the same memory

    def get_train_dataloader(self) -> DataLoader[Any]:
        collate: Any = self.data_collator
        if isinstance(self.train_dataset, EpisodeStream):  # which has dealt out the rows already
            return DataLoader(self.train_dataset, self._train_batch_size, collate_fn=KeepingRows(collate))
        self.data_collator: Any = KeepingRows(collate)
        try:
            return super().get_train_dataloader()
        finally:
            self.data_collator = collate

    def _get_train_sampler(self, train_dataset: Any = None) -> EpisodeSampler:
        return EpisodeSampler(len(self.train_dataset), self.args)

    # The model's signature says nothing about which columns a collator needs.
    def _remove_unused_columns(self, dataset: Any, description: str | None = None) -> Any:
        return dataset

    def _get_collator_with_removed_columns(self, data_collator: Any, description: str | None = None) -> Any:
        return data_collator

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # The rollout count is `Trainer`'s step count for this run only, so that the config can be used again.
        stated_steps, self.args.max_steps = self.args.max_steps, self.args.num_total_batches
        self._started, self._episodes_sampled = time.monotonic(), 0
        try:
            output = super().train(*args, **kwargs)
        finally:
            self.args.max_steps = stated_steps
        if (alarm := stopping_alarm(self.state)) is not None:
            self.state.best_model_checkpoint = str(healthy_checkpoint(self.args.output_dir, alarm))
            self._load_best_model()
            logger.warning("The guard stopped training. The policy is that of %s.", self.state.best_model_checkpoint)
        return output

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if stopping_alarm(self.state) is None:  # else this save could rotate the healthy checkpoint away
            self.create_model_card()
            super()._save_checkpoint(*args, **kwargs)

    @property
    def _controls(self) -> Controls:
        return Controls(self.args, memory_of(self.state, "controls"))

    @property
    def flat_rewards(self) -> list[str]:
        return flat_rewards_in(memory_of(self.state, "flat"))

    def _rollout_metrics(self, rollout: Rollout, kl_coef: float) -> dict[str, float]:
        is_plain = len(self.rewards) == 1 and self._lead_reward is not None  # `objective/scores` then says it all
        metrics = rollout_metrics(rollout, kl_coef, self.processing_class.eos_token_id)
        return metrics if is_plain else metrics | reward_metrics(rollout)

    def _report(self, rollout: Rollout, learned: Rollout, losses: dict[str, float]) -> None:
        """Log a rollout and show it to the callbacks. `learned` has been through the controls and the update."""
        controls, args = self._controls, self.args
        metrics = self._rollout_metrics(rollout, controls.kl_coef) | group_metrics(rollout, args.num_generations)
        metrics |= controls.metrics(learned, ~rollout.scores.isnan()) | losses
        shown = replace(learned, scores=rollout.scores, mask=rollout.mask, logprobs=rollout.logprobs)
        for callback in (callback for callback in self.callback_handler.callbacks if hasattr(callback, "on_rollout")):
            metrics |= callback.on_rollout(args, self.state, self.control, shown, self.processing_class) or {}
        for name, value in metrics.items():
            self._metrics[name].append(value)
        self._episodes_sampled += args.batch_size
        self._doubts.check(rollout)
        group = 1 if self.args.advantage_estimator == "gae" else self.args.num_generations
        is_last = self.state.global_step + 1 >= self.state.max_steps
        follow_flat_rewards(rollout.log.scores, group, memory_of(self.state, "flat"), is_last)
        controls.follow_kl(rollout.mean_kl)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._metrics:
            logs.update({name: fmean(values) for name, values in self._metrics.items()})
            per_second = int(self._episodes_sampled / (time.monotonic() - self._started))
            logs.update(lr=logs["learning_rate"], episode=self.state.episode, eps=per_second)
            self._metrics.clear()
        super().log(logs, start_time)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        """Write the policy as a plain model or adapter."""
        both, self.model = self.model, self.policy_model
        try:
            super()._save(output_dir, weights_under("policy.", state_dict))
        finally:
            self.model = both


def weights_under(prefix: str, weights: dict[str, Tensor] | None) -> dict[str, Tensor] | None:
    return weights and {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}
