"""The trainer behind both front ends. A step is one optimizer step, as in TRL."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from peft import PeftModel
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import GenerationConfig, set_seed

from trl_tldr.data.chat.conversation import Chat
from trl_tldr.errors import UserError
from trl_tldr.models.compute.experts import router_coefficient
from trl_tldr.models.devices import to_device
from trl_tldr.models.generation.filters import FILTER_FIELDS
from trl_tldr.models.inspection import evaluation_mode, has_experts
from trl_tldr.models.processes import across_processes
from trl_tldr.models.weights.loading import load_weights, save_weights
from trl_tldr.rewards.scorers import FunctionReward
from trl_tldr.rewards.weighted import Rewards
from trl_tldr.rollouts.episode import ASKED, Episode, Example
from trl_tldr.rollouts.rollout import Sampling, rollout
from trl_tldr.rollouts.task import stop_tokens
from trl_tldr.trainers.common import as_config, as_policy
from trl_tldr.trainers.front_end.completions import CompletionsTable
from trl_tldr.trainers.front_end.config import FrontEndConfig, LoopSettings
from trl_tldr.trainers.front_end.loading import named_as_in_trl, reward_tokenizers, tokenizer_for
from trl_tldr.trainers.front_end.metrics import loss_metrics, rollout_metrics, update_metrics
from trl_tldr.trainers.front_end.prompts import (
    ExampleMaker,
    RolloutSampler,
    RolloutStream,
    in_rollouts,
    keep_rows,
    prompts_per_rollout,
)
from trl_tldr.trainers.front_end.reference_sync import REFERENCE_FOLDER, ReferenceSync
from trl_tldr.trainers.front_end.rollout_func import episodes_from
from trl_tldr.trainers.ppo import checks, roles
from trl_tldr.trainers.ppo.batch import Batch, collate, concatenate, join
from trl_tldr.trainers.ppo.dynamic_sampling import Round
from trl_tldr.trainers.ppo.environments import environment_of, prompts_for
from trl_tldr.trainers.ppo.loop import OnlineTrainer
from trl_tldr.trainers.ppo.prompts import first_row, is_streamed, require_prompts
from trl_tldr.trainers.ppo.reporting import UpdateMetrics
from trl_tldr.trainers.ppo.schedule import Schedule, ready_to_learn

CHANGEABLE = ("beta", "temperature", "epsilon", "epsilon_high", "mask_truncated_completions")  # during training
# Methods of TRL's trainers and of `Trainer` that nothing here calls.
UNCALLED = (
    *("compute_loss", "prediction_step", "_prepare_inputs"),
    *("evaluation_loop", "get_eval_dataloader", "_get_eval_sampler"),
)


class FrontEndTrainer(OnlineTrainer):
    CONFIG: ClassVar[type[FrontEndConfig]]
    TRL_TRAINER: ClassVar[type]
    args: Any
    model: Any

    def __init__(
        self,
        model: Any,
        reward_funcs: Any,
        args: Any,
        train_dataset: Any,
        eval_dataset: Any,
        processing_class: Any,
        reward_processing_classes: Any,
        callbacks: list[Any] | None,
        optimizers: tuple[Any, Any],
        quantization_config: Any,
        peft_config: Any,
        rollout_func: Callable[..., Any] | None = None,
        tools: list[Callable[..., Any]] | None = None,
        environment_factory: Any = None,
    ) -> None:
        self._refuse_overrides()
        args = as_config(self.CONFIG, args, model, self._name)
        args.check()
        settings = LoopSettings(args)
        if rollout_func is not None and (tools or environment_factory is not None):
            raise UserError("A `rollout_func` runs its own episodes, so pass no `tools` or `environment_factory`.")
        if args.sync_ref_model and (peft_config is not None or isinstance(model, PeftModel)):
            raise UserError("With an adapter the reference stays as it starts. Turn `sync_ref_model` off.")
        if args.model_init_kwargs and isinstance(model, nn.Module):
            raise UserError("`model_init_kwargs` needs `model` as a folder or Hub id, and it is loaded already.")

        set_seed(args.seed)  # before an adapter is drawn
        model = as_policy(model, quantization_config, args)
        checks.check_sampler(settings, None, model)
        tokenizer = tokenizer_for(model, processing_class, args)
        self.environment = environment_of(tools, environment_factory, settings, tokenizer)
        sources = [named_as_in_trl(reward) for reward in checks.listed(reward_funcs)]
        if not sources and not (self.environment and self.environment.reward_names):
            raise UserError(f"{self._name} needs `reward_funcs`: a function or a reward model, or a list of these.")
        train_dataset = prompts_for(train_dataset, environment_factory, args.max_steps > 0, prompts_per_rollout(args))
        self._examples_of = ExampleMaker(tokenizer, args.chat_template_kwargs, self.environment)
        require_prompts(train_dataset, "train_dataset", self._collate_once)
        self._trains_on_chats = isinstance(self._examples_of([first_row(train_dataset)])[0][ASKED], Chat)
        in_rollouts(train_dataset, args)  # which refuses too few rows
        self.rollout_func = rollout_func
        if args.is_set("router_aux_loss_coef") or has_experts(model):  # TRL 1.12 has a default for any model
            self.router_aux_loss_coef = router_coefficient(model, args.router_aux_loss_coef)
        tokenizers = reward_tokenizers(sources, checks.listed(reward_processing_classes), tokenizer)
        self.rewards = checks.rewards(sources, tokenizers, None, settings, tokenizer, self.environment)
        self.reward_weights = torch.tensor([reward.weight for reward in self.rewards], dtype=torch.float64)
        checks.check_examples(self.rewards, train_dataset, eval_dataset)
        models_eos = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
        self.stop_tokens = stop_tokens(tokenizer, models_eos, is_chat=self._trains_on_chats)
        callbacks = checks.with_watch(callbacks or [], settings, self.rewards)

        self.policy_model, self.ref_model, _ = roles.prepare_roles(
            model, None, None, self.rewards, peft_config, None, tokenizer, settings
        )
        args.accelerator_config.dispatch_batches = False  # each process reads a stream by itself
        super().__init__(
            model=self.policy_model,
            args=args,
            data_collator=keep_rows,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=tokenizer,
            callbacks=callbacks,
            optimizers=optimizers,
        )
        if args.sync_ref_model:
            self.add_callback(ReferenceSync(self.ref_model, self.policy_model))
        self._schedule: Schedule | None = None
        self._completions: CompletionsTable | None = None
        set_seed(args.seed + args.process_index)  # for dropout and the order of episodes, as in TRL

    @property
    def settings(self) -> LoopSettings:
        return LoopSettings(self.args)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        micro_batches, started = self._whole_step(inputs), time.perf_counter()
        if not micro_batches:  # `Trainer` calls this for every micro-batch, and the last call does the work
            return torch.zeros((), device=self.args.device)
        if self.args.beta and self.ref_model is None:
            raise UserError("`beta` was 0 at the start, so there is no reference. Start it above 0, however little.")
        model.train()
        self._schedule = self._schedule or self._schedule_from_here()
        sampled: list[tuple[int, list[Episode], Batch]] = []

        def sample(rows: list[Example], number: int) -> Batch:
            episodes, batch, learned = self._new_rollout(rows, number)
            sampled.append((number, episodes, batch))
            return learned

        step = self._schedule.next_step([partial(sample, one["rows"].rows) for one in micro_batches])
        with self._speed.phase("update"):
            _, metrics = self._update(model, self.args.beta).backward(*step, UpdateMetrics())

        self._record(sampled)
        means = metrics.averages(1, self.accelerator.gather)
        logged: dict[str, float] = {name: means[name] for name in ("aux_loss", "policy/skipped_rate") if name in means}
        logged |= update_metrics(metrics.by_episode(), self.settings) | {"step_time": time.perf_counter() - started}
        self._pending.add(logged)
        loss = means["loss/policy_avg"] + self.router_aux_loss_coef * means.get("aux_loss", 0.0)
        return torch.tensor(loss).to(self.args.device)

    # The parts of a step

    def _new_rollout(self, rows: list[Example], number: int) -> tuple[list[Episode], Batch, Batch]:
        """This process's episodes, the batch of all processes, and that batch as training reads it."""
        settings, examples = self.settings, self._examples_of(rows)
        with self.learner.unsharded(self.policy_model) as policy:
            seed = settings.seed, number, 0, 0
            if self.rollout_func is None:
                episodes, log = self._rollout(policy, examples, seed)
            else:
                episodes, log = self._users_rollout(examples, seed)
            batch = self._batch_of(episodes, log, policy)
        learned = ready_to_learn(batch, settings, self.args.mask_truncated_completions)

        sequences = batch.sequences
        self.state.num_input_tokens_seen += sum(map(len, sequences.prompts)) + int(batch.lengths.sum())
        shown = replace(learned, scores=batch.scores, mask=batch.mask, kl=batch.kl)
        self._pending.add(rollout_metrics(batch, learned, settings) | self._shown_to_callbacks(shown))
        if self.args.log_completions:
            self._completions = CompletionsTable(episodes, learned)
        return episodes, batch, learned

    def _users_rollout(self, examples: list[Example], seed: Sequence[int]) -> Round:
        assert self.rollout_func is not None
        rewards, use_vllm = self._weighted_rewards(), self.args.use_vllm
        with self._speed.phase("sample"):
            if use_vllm:
                self._vllm_sampler.send_weights()
                self._vllm_sampler.seed_requests(seed)
            output = self.rollout_func([copy.deepcopy(example["prompt"]) for example in examples], self)
            if use_vllm:
                self._vllm_sampler.weights_changed()
        with self._speed.phase("score"):
            return rewards.score(episodes_from(output, examples, self._task(rewards), use_vllm)), rewards.log

    def _prompt_length(self, row: int) -> float:
        if self.rollout_func is not None:
            return math.inf
        return self._length_of(*self._examples_of([self.train_dataset[row]]))

    def _record(self, sampled: list[tuple[int, list[Episode], Batch]]) -> None:
        if sampled:
            numbers, episodes, batches = zip(*sampled, strict=True)
            earlier = numbers[0] * self.args.generation_batch_size
            self._recorder.add(self.state.global_step + 1, episodes, concatenate(batches), earlier)

    def _schedule_from_here(self) -> Schedule:
        """A resumed run has taken some micro-batches. An epoch's last step may have taken fewer than the others."""
        args, steps = self.args, self.state.global_step
        taken = 0
        if not is_streamed(self.train_dataset):
            per_epoch = len(self._get_train_sampler()) // args.generation_batch_size
            epochs, steps = divmod(steps, math.ceil(per_epoch / args.gradient_accumulation_steps))
            taken = epochs * per_epoch
        if not args.ignore_data_skip:
            taken += steps * args.gradient_accumulation_steps
        return Schedule(self.settings, args.steps_per_generation, args.num_iterations, taken)

    def _collate_once(self, rows: list[Example]) -> dict[str, Any]:
        """For the checks of a dataset."""
        return {"examples": self._examples_of(rows)}

    def _weighted_rewards(self) -> Rewards:
        """A callback may change `reward_weights`."""
        weighted = zip(self.rewards, map(float, self.reward_weights), strict=True)
        return replace(super()._weighted_rewards(), members=[replace(one, weight=weight) for one, weight in weighted])

    # The attributes of TRL's trainers, which copy most fields of their config

    def _field_behind(self, attribute: str) -> str | None:
        name = "epsilon" if attribute == "epsilon_low" else attribute
        is_copied = name in self.CONFIG.trl_fields() and name not in ("reward_weights", "router_aux_loss_coef")
        return name if is_copied and "args" in vars(self) else None

    def __getattr__(self, attribute: str) -> Any:
        if (name := self._field_behind(attribute)) is None:
            raise AttributeError(f"trl_tldr's {type(self).__name__} has no attribute {attribute!r}")
        return getattr(self.args, name)

    def __setattr__(self, attribute: str, value: Any) -> None:
        if (name := self._field_behind(attribute)) is None:
            super().__setattr__(attribute, value)
        elif name in CHANGEABLE:
            if self.args.epsilon_high is None and name == "epsilon":  # only the lower clip is meant
                self.args.epsilon_high = self.args.epsilon
            setattr(self.args, name, value)
        elif value != getattr(self.args, name):
            raise UserError(f"`{attribute}` cannot change once the trainer is made. Set it in the config.")

    @property
    def reward_funcs(self) -> tuple[Any, ...]:
        return tuple(one.function if isinstance(one, FunctionReward) else one.model for one in self.rewards)

    @property
    def reward_func_names(self) -> list[str]:
        return [reward.name for reward in self.rewards]

    @property
    def eos_token_ids(self) -> list[int]:
        return sorted(self.stop_tokens)

    @property
    def generation_config(self) -> GenerationConfig:
        """For a `rollout_func` that calls `generate`."""
        return GenerationConfig(
            do_sample=True,
            max_new_tokens=self.args.max_completion_length,
            pad_token_id=self.processing_class.pad_token_id,
            eos_token_id=self.eos_token_ids,
            **{name: getattr(self.args, name) for name in ("temperature", *FILTER_FIELDS)},
        )

    @property
    def vllm_generation(self) -> Any:
        """TRL's `VLLMGeneration`, for a `rollout_func`."""
        if not self.args.use_vllm:
            raise AttributeError("The trainer has no `vllm_generation`, because `use_vllm` is off.")
        engine = self._vllm_sampler.engine
        engine.temperature, engine.max_completion_length = self.args.temperature, self.args.max_completion_length
        return engine

    def _refuse_overrides(self) -> None:
        """A subclass that was written for TRL may replace a method that nothing here calls."""
        theirs = [name for name, value in vars(self.TRL_TRAINER).items() if callable(value)]
        for name in [*UNCALLED, *(name for name in theirs if not hasattr(FrontEndTrainer, name))]:
            if getattr(type(self), name, None) is not getattr(FrontEndTrainer, name, None):
                raise UserError(
                    f"{type(self).__name__} replaces TRL's `{name}`, which trl_tldr's {self._name} never calls. Use a "
                    "reward function, a `rollout_func` or a callback, or subclass TRL's trainer."
                )

    # Evaluation

    def _evaluation_metrics(self, dataset: Any) -> dict[str, float]:
        require_prompts(dataset, "eval_dataset", self._collate_once)
        rows = list(dataset) if is_streamed(dataset) else dataset
        settings, rewards, own_episodes = self.settings, self._weighted_rewards(), []
        size = settings.num_generations = self.args.num_generations_eval or self.args.num_generations

        if self.rollout_func is not None and self.args.use_vllm and len(rows) * size % self.args.world_size:
            raise UserError("With vLLM and a `rollout_func`, each process must evaluate equally many completions.")

        def answer(policy: nn.Module, share: range) -> list[Batch]:
            parts = []
            at_once = len(share) if self.rollout_func is None else self.args.per_device_eval_batch_size
            for start in range(0, len(share), at_once):
                examples = self._examples_of(rows[number // size] for number in share[start : start + at_once])
                episodes, log = self._evaluation_rollout(policy, examples, share[start])
                own_episodes.extend(episodes)
                parts.append(collate(episodes, replace(rewards, log=log), policy, self._models))
            return parts

        with evaluation_mode(self.model), self.learner.unsharded(self.policy_model) as policy:
            parts = across_processes(partial(answer, policy), len(rows) * size)
        batch = join(parts, rewards, settings.positive_score)
        learned = ready_to_learn(batch, settings, self.args.mask_truncated_completions)
        if self.args.log_completions:
            self._show(CompletionsTable(own_episodes, learned))
        return loss_metrics(learned, settings) | rollout_metrics(batch, learned, settings)

    def _evaluation_rollout(self, policy: nn.Module, examples: list[Example], first: int) -> Round:
        seed = self.args.seed, 0, 2
        if self.rollout_func is not None:
            episodes, log = self._users_rollout(examples, (*seed, first))
            return [replace(episode, sampler_logprobs=()) for episode in episodes], log
        rewards = self._weighted_rewards()
        size = self.args.num_generations_eval or self.args.num_generations
        sampling = Sampling(self.settings.effective_temperature, seed, first, group_size=size)
        return rollout(self._task(rewards), self._sampler_of(policy), examples, sampling), rewards.log

    # What `Trainer` must do differently

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._schedule = None
        return super().train(*args, **kwargs)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs:
            logs.update(self._pending.take(), num_tokens=self.state.num_input_tokens_seen)
        super().log(logs, start_time)
        if "loss" in logs and self._completions is not None:
            self._show(self._completions)

    def _show(self, completions: CompletionsTable) -> None:
        if self.is_world_process_zero():
            completions.show(self.args, self.state.global_step, self.callback_handler.callbacks)

    def get_train_dataloader(self) -> DataLoader[Any]:
        """Each batch holds all of this process's rows of a rollout, and stands for one of its micro-batches."""
        dataset = (
            RolloutStream(self.train_dataset, self.args) if is_streamed(self.train_dataset) else self.train_dataset
        )
        size = self.args.per_device_train_batch_size * self.args.steps_per_generation
        return self._get_dataloader(dataset, "Training", size, self._get_train_sampler, is_training=True)

    def _get_train_sampler(self, train_dataset: Any = None) -> Any:
        return RolloutSampler(len(self.train_dataset), self.args)

    def _placed(self, frozen: nn.Module) -> nn.Module:
        if frozen is self.ref_model and self.args.sync_ref_model and self.learner.engine is None:
            return to_device(frozen, self.args.device)  # in half precision, it would not follow small changes
        return super()._placed(frozen)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.sync_ref_model and self.args.should_save:
            save_weights(self.ref_model, Path(output_dir, REFERENCE_FOLDER))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None and Path(checkpoint, REFERENCE_FOLDER).is_dir() and self.ref_model is not None:
            load_weights(self.ref_model, Path(checkpoint, REFERENCE_FOLDER))
