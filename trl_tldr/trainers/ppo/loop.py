"""The parts of the one online loop: sampling, scoring and updating. A subclass says what makes a step."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

from accelerate.utils import gather_object
from torch import nn

from trl_tldr.errors import UserError
from trl_tldr.models.compute.support import require_supported
from trl_tldr.models.generation.native import NativeSampler
from trl_tldr.models.generation.sampler import Sampler, vocabulary_size_of
from trl_tldr.models.generation.vllm import VLLMSampler
from trl_tldr.models.inspection import positions_of
from trl_tldr.models.processes import across_processes
from trl_tldr.rewards.inputs import RewardLog
from trl_tldr.rewards.scorers import ModelReward, Reward
from trl_tldr.rewards.weighted import Rewards
from trl_tldr.rollouts.environment import Environment
from trl_tldr.rollouts.episode import COLLATED, Episode, Example
from trl_tldr.rollouts.rollout import Sampling, rollout
from trl_tldr.rollouts.task import Task
from trl_tldr.trainers.common import CommonTrainer, memory_of
from trl_tldr.trainers.ppo import checks, roles
from trl_tldr.trainers.ppo.batch import Batch, collate, join
from trl_tldr.trainers.ppo.config import PPOConfig
from trl_tldr.trainers.ppo.dynamic_sampling import Round
from trl_tldr.trainers.ppo.guard import healthy_checkpoint, stopping_alarm
from trl_tldr.trainers.ppo.models import Models, PolicyAndCritic, TrainingSampler
from trl_tldr.trainers.ppo.prompts import has_fixed_rows
from trl_tldr.trainers.ppo.recording import RolloutRecorder
from trl_tldr.trainers.ppo.reporting import (
    PendingMetrics,
)
from trl_tldr.trainers.ppo.update import Update
from trl_tldr.trainers.ppo.watch import flat_rewards_in

logger = logging.getLogger(__name__)

# Older TRL asks vLLM for passes of this many tokens, and vLLM's warm-up fails if a full batch cannot have as many.
VLLM_PASS_TOKENS = 4096


class OnlineTrainer(CommonTrainer):
    """A subclass sets the models and the parts of the task, and then calls this with `Trainer`'s arguments."""

    policy_model: Any
    ref_model: Any
    value_model: Any = None
    teacher_model: Any = None
    rewards: list[Reward]
    stop_tokens: frozenset[int]
    environment: Environment | None
    control: Any

    _vocabulary_size: int | None = None  # the ids from this one on have no probability
    _given_sampler: Callable[[nn.Module], Sampler] | None = None

    def __init__(self, **arguments: Any) -> None:
        if (optimizer := arguments["optimizers"][0]) is not None:
            checks.require_held(optimizer, self.policy_model, self.value_model)
        use_cache = getattr(self.policy_model.config, "use_cache", True)
        super().__init__(**arguments)
        self.policy_model.config.use_cache = use_cache  # `Trainer` turns it off, and the saved policy would keep that
        self._place_models()
        self._apply_common_details(self.model)
        for trained in self._trained_models:
            require_supported(trained)
        self._samplers: dict[nn.Module, Sampler] = {}
        self._pending = PendingMetrics()

    @property
    def settings(self) -> PPOConfig:
        """The trainer's config in the loop's own terms."""
        raise NotImplementedError

    # The parts of a step

    def _rollout(self, policy: nn.Module, examples: list[Example], seed: Sequence[int]) -> Round:
        """This process's scored episodes. Every process has as many examples."""
        args, rewards = self.settings, self._weighted_rewards()
        sampler = self._for_training(self._vllm_sampler) if args.use_vllm else self._sampler_of(policy)
        first = args.process_index * len(examples)
        sampling = Sampling(args.effective_temperature, seed, first, group_size=args.num_generations)
        return rollout(self._task(rewards), sampler, examples, sampling, timer=self._speed.phase), rewards.log

    def _batch_of(self, episodes: list[Episode], log: RewardLog, policy: nn.Module) -> Batch:
        """From this process's episodes, to the batch of all processes."""
        args, rewards = self.settings, replace(self._weighted_rewards(), log=log)
        with self._speed.phase("score"):
            own = collate(episodes, rewards, policy, self._models, off_policy=args.use_vllm)
        return join(gather_object([own]), rewards, args.positive_score)

    def _update(self, model: nn.Module, kl_coef: float) -> Update:
        return Update(
            args=self.settings,
            learner=self.learner,
            models=self._models,
            wrapped=model,
            step=self.state.global_step,
            kl_coef=kl_coef,
            router_aux_loss_coef=self.router_aux_loss_coef,
            optimizer_step=partial(self._optimizer_step, model),
        )

    def _shown_to_callbacks(self, batch: Batch) -> dict[str, float]:
        """Returns the metrics that they want logged."""
        metrics: dict[str, float] = {}
        for callback in self.callback_handler.callbacks:
            if hasattr(callback, "on_rollout"):
                own = callback.on_rollout(self.settings, self.state, self.control, batch, self.processing_class)
                metrics |= own or {}
        return metrics

    def _task(self, rewards: Rewards) -> Task:
        length = self.settings.response_length
        return Task(self.processing_class, itemgetter(COLLATED), self.stop_tokens, length, rewards, self.environment)

    def _weighted_rewards(self) -> Rewards:
        """For one rollout, whose log it keeps."""
        missing_eos = self.settings.missing_eos_penalty, self.settings.missing_eos_score
        return Rewards(self.rewards, self.processing_class, self._models.reward_scores, *missing_eos, self.state)

    def _sampler_of(self, policy: nn.Module) -> Sampler:
        if policy not in self._samplers:
            make = self._given_sampler or self._native_sampler
            self._samplers[policy] = self._for_training(make(policy))
        return self._samplers[policy]

    def _for_training(self, sampler: Sampler) -> Sampler:
        return TrainingSampler(sampler, self.accelerator, positions_of(self.policy_model))

    def _native_sampler(self, policy: nn.Module) -> Sampler:
        args = self.settings
        limits = args.local_rollout_forward_batch_size, args.max_tokens_per_pass, args.max_cache_tokens
        filters = replace(args.filters, ids_below=vocabulary_size_of(self.processing_class))
        return NativeSampler(policy, *limits, self._vocabulary_size, filters)

    @cached_property
    def _vllm_sampler(self) -> VLLMSampler:
        """For rollouts only. In an evaluation the processes have unequal shares, and the same noise each time."""
        args = self.settings
        options = args.vllm_options | {"max_num_seqs": args.local_rollout_forward_batch_size}
        if args.vllm_mode == "colocate" and args.vllm_max_model_length is None:
            options["max_model_length"] = self._vllm_length()
        policy, tokenizer = self.policy_model, self.processing_class
        return VLLMSampler(policy, self.accelerator, tokenizer, args.filters, args.seed, **options)

    def _vllm_length(self) -> int | None:
        """vLLM starts only if its cache can hold a text of this length. None is the model's whole context."""
        args, dataset = self.settings, self.train_dataset
        if not has_fixed_rows(dataset):
            return None
        longest = max(across_processes(lambda rows: [max(map(self._prompt_length, rows))], len(dataset)))
        length = max(longest + args.response_length, VLLM_PASS_TOKENS / args.local_rollout_forward_batch_size)
        return math.ceil(length) if length < positions_of(self.policy_model) else None

    def _prompt_length(self, row: int) -> float:
        """Of a row of the training data. Infinite if it is known only once the episode starts."""
        raise NotImplementedError

    def _length_of(self, example: Example) -> float:
        return len(example[COLLATED]) if self.environment is None else self.environment.prompt_length(example)

    def _optimizer_step(self, model: nn.Module) -> None:
        if self.args.max_grad_norm > 0:
            self.accelerator.clip_grad_norm_(model.parameters(), self.args.max_grad_norm)
        self.callback_handler.on_pre_optimizer_step(self.args, self.state, self.control)
        self.optimizer.step()
        self.callback_handler.on_optimizer_step(self.args, self.state, self.control)
        if not self.is_deepspeed_enabled:  # which has stepped and cleared already, inside the last backward pass
            model.zero_grad(set_to_none=False)  # the next minibatch needs the same memory

    # The models

    @property
    def flat_rewards(self) -> list[str]:
        return flat_rewards_in(memory_of(self.state, "flat"))

    @property
    def _models(self) -> Models:
        models = self.policy_model, self.ref_model, self.value_model, self.teacher_model
        return Models(*models, self.learner, self.settings, self._vocabulary_size)

    @property
    def _trained_models(self) -> list[nn.Module]:
        return [model for model in (self.policy_model, self.value_model) if model is not None]

    @property
    def _frozen_models(self) -> list[nn.Module]:
        reward_models = [reward.model for reward in self.rewards if isinstance(reward, ModelReward)]
        return [model for model in (self.ref_model, self.teacher_model, *reward_models) if model is not None]

    @property
    def _published_model(self) -> nn.Module:
        return self.policy_model

    @property
    def _taught_stops(self) -> frozenset[int]:
        return self.stop_tokens

    def _place_models(self) -> None:
        if isinstance(self.model, PolicyAndCritic):
            self.model.syncs_once = self.learner.engine is None
        for trained in self._trained_models:
            self.learner.prepare_to_unshard(trained)
        if self.ref_model is not None:
            self.ref_model = self._placed(self.ref_model)
        if self.teacher_model is not None:
            self.teacher_model = self._placed(self.teacher_model)
        for reward in self.rewards:
            if isinstance(reward, ModelReward):
                reward.model = self._placed(reward.model)

    def _placed(self, frozen: nn.Module) -> nn.Module:
        return roles.prepare_frozen(frozen, self.model, self.learner.engine is not None, self.settings)

    # What `Trainer` must do differently for a model that writes its own data

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._pending = PendingMetrics()
        self._recorder = RolloutRecorder(self.settings, self.processing_class)
        try:
            output = super().train(*args, **kwargs)
        finally:
            if "_vllm_sampler" in vars(self):
                self._vllm_sampler.close()
        if (alarm := stopping_alarm(self.state)) is not None:
            self.state.best_model_checkpoint = str(healthy_checkpoint(self.args.output_dir, alarm))
            self._load_best_model()
            logger.warning("The guard stopped training. The policy is that of %s.", self.state.best_model_checkpoint)
        return output

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Answer the prompts with the same random numbers each time, and report a rollout's metrics."""
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        dataset = self.eval_dataset if dataset is None else dataset
        if isinstance(dataset, dict):
            parts = (self.evaluate(part, None, f"{metric_key_prefix}_{name}") for name, part in dataset.items())
            return {name: value for part in parts for name, value in part.items()}
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in self._evaluation_metrics(dataset).items()}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _evaluation_metrics(self, dataset: Any) -> dict[str, float]:
        raise NotImplementedError

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        raise UserError(f"{self._name} has no labels to predict. Use `evaluate()`.")

    def _remove_unused_columns(self, dataset: Any, description: str | None = None) -> Any:
        return dataset  # the model's signature says nothing about which columns a collator or a reward needs

    def _get_collator_with_removed_columns(self, data_collator: Any, description: str | None = None) -> Any:
        return data_collator

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if stopping_alarm(self.state) is None:  # else this save could rotate the healthy checkpoint away
            self.create_model_card()
            super()._save_checkpoint(*args, **kwargs)
