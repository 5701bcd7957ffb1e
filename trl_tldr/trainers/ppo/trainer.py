"""`PPOTrainer`. Start at `training_step`, which is one step of PPO or of a rival, from top to bottom."""

import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from trl_tldr.data.chat.conversation import Chat
from trl_tldr.data.chat.layouts import prompt_of
from trl_tldr.errors import UserError
from trl_tldr.models.compute.experts import router_coefficient
from trl_tldr.models.generation.sampler import Sampler, vocabulary_size_of
from trl_tldr.models.processes import across_processes
from trl_tldr.models.weights.loading import load_policy, load_reward_model, save_weights
from trl_tldr.rollouts.episode import Example
from trl_tldr.rollouts.rollout import Sampling, rollout
from trl_tldr.trainers.common import as_config, memory_of
from trl_tldr.trainers.ppo import checks, roles
from trl_tldr.trainers.ppo.batch import Batch, collate, join
from trl_tldr.trainers.ppo.config import PPOConfig
from trl_tldr.trainers.ppo.critic import CRITIC_FOLDER, give_own_learning_rate, load_policy_and_critic, weights_under
from trl_tldr.trainers.ppo.dynamic_sampling import DynamicSampling, Round, Sampled
from trl_tldr.trainers.ppo.environments import environment_of, prompts_for
from trl_tldr.trainers.ppo.loop import OnlineTrainer
from trl_tldr.trainers.ppo.models import PolicyAndCritic
from trl_tldr.trainers.ppo.prompts import (
    KeepingRows,
    PromptCollator,
    examples_of,
    first_row,
    is_streamed,
    require_prompts,
    without_ids,
)
from trl_tldr.trainers.ppo.reporting import (
    EpisodeClock,
    group_metrics,
    reward_metrics,
    rollout_metrics,
    show_samples,
)
from trl_tldr.trainers.ppo.shaping import RewardShaper
from trl_tldr.trainers.ppo.teacher import prepare_teacher
from trl_tldr.trainers.samplers import EpisodeSampler, EpisodeStream

SAMPLE_TABLE_TEMPERATURE = 0.01


class PPOTrainer(OnlineTrainer):
    """PPO, RLOO, GRPO and online DPO for language models, with the arguments and metric names of TRL 1.12's PPO.

    ```python
    args = PPOConfig.paper(output_dir="ppo", num_generations=8)
    PPOTrainer(args, tokenizer, policy, None, reward_model, prompts).train()
    ```

    Args:
        args: A `PPOConfig`.
        processing_class: The tokenizer of the policy, the reference and the critic.
        model: The policy, or its folder or Hub id.
        ref_model: The reference for the KL penalty. None is a frozen copy of the policy as it is now.
        reward_model: A reward model, its folder or Hub id, a `Classifier`, a function, or a list of these.
        train_dataset: Prompts: token ids in `input_ids` or `prompt_ids`, or text or messages in `prompt`.
        value_model: The critic. None is a copy of the reward model or, without one, of the policy.
        peft_config: An adapter for the policy.
        reference_dataset: Prompts and completions on which to centre the reward models before training.
        reward_funcs: Further rewards, under the name that TRL's `GRPOTrainer` has for them.
        reward_processing_classes: For each reward, its own tokenizer or None.
        guard_reward: What `args.guard_reward_model` names, if you have it loaded.
        teacher_model: What `args.teacher` names, if you have it loaded or in another folder.
        sampler: Makes a `Sampler` for the policy, in place of the native one.
        tools: Functions that the policy may call, as in TRL's `GRPOTrainer`.
        environment_factory: Likewise, makes an environment for each episode.

    `data_collator`, `eval_dataset`, `optimizers` and `callbacks` are as in `Trainer`.
    """

    _tag_names = ["trl", "ppo"]  # noqa: RUF012
    _name = "PPO"
    args: PPOConfig
    model: Any

    def __init__(
        self,
        args: PPOConfig,
        processing_class: Any,
        model: Any,
        ref_model: Any = None,
        reward_model: Any = None,
        train_dataset: Any = None,
        value_model: Any = None,
        data_collator: Any = None,
        eval_dataset: Any = None,
        optimizers: tuple[Any, Any] = (None, None),
        callbacks: list[Any] | None = None,
        peft_config: Any = None,
        *,
        reference_dataset: Any = None,
        reward_funcs: Any = None,
        reward_processing_classes: Any = None,
        guard_reward: Any = None,
        teacher_model: Any = None,
        sampler: Callable[[nn.Module], Sampler] | None = None,
        tools: list[Callable[..., Any]] | None = None,
        environment_factory: Any = None,
    ) -> None:
        checks.refuse_value_head_wrappers(
            model=model, ref_model=ref_model, reward_model=reward_model, value_model=value_model
        )
        model, ref_model = (load_policy(given) if isinstance(given, str) else given for given in (model, ref_model))
        value_model = load_reward_model(value_model) if isinstance(value_model, str) else value_model
        args = as_config(PPOConfig, args, model, "PPO")
        checks.check_sampler(args, sampler, model)
        self.environment = environment_of(tools, environment_factory, args, processing_class)
        train_dataset = prompts_for(
            train_dataset, environment_factory, args.max_steps > 0 or bool(args.total_episodes), 1
        )
        if self.environment is not None and data_collator is not None:
            raise UserError("With tools or an environment, prompts are made from messages. Pass no `data_collator`.")
        collator = data_collator or (PromptCollator(processing_class) if self.environment is None else without_ids)
        require_prompts(train_dataset, "train_dataset", collator)
        if self.environment is not None:
            self.environment.check(first_row(train_dataset))
        episodes_per_epoch = checks.derive_sizes(args, train_dataset)
        self._trains_on_chats = self.environment is not None or isinstance(prompt_of(first_row(train_dataset)), Chat)
        self.stop_token_id = processing_class.eos_token_id if args.stop_token == "eos" else args.stop_token_id
        self.router_aux_loss_coef = router_coefficient(model, args.router_aux_loss_coef)
        sources = checks.listed(reward_model) + checks.listed(reward_funcs)
        self.rewards = checks.rewards(
            sources, reward_processing_classes, guard_reward, args, processing_class, self.environment
        )
        self.stop_tokens = checks.stop_tokens_of(args, processing_class, model, train_dataset, self.rewards)
        self.teacher_model = prepare_teacher(teacher_model, model, processing_class, args)
        checks.check_examples(self.rewards, train_dataset, eval_dataset)
        checks.check_critic(args, optimizers[0], value_model, self.reward_model)
        callbacks = checks.with_watch(callbacks or [], args, self.rewards)

        self.policy_model, self.ref_model, self.value_model = roles.prepare_roles(
            model, ref_model, value_model, self.rewards, peft_config, reference_dataset, processing_class, args
        )
        super().__init__(
            model=PolicyAndCritic(self.policy_model, self.value_model),
            args=args,
            data_collator=collator,
            train_dataset=EpisodeStream(train_dataset, args) if is_streamed(train_dataset) else train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
        )

        # Another sampler draws from the whole embedding table, and the log-probabilities must be of what it draws from.
        self._vocabulary_size = vocabulary_size_of(processing_class) if sampler is None and not args.use_vllm else None
        self._given_sampler = sampler
        self.state.episode = 0
        self.callback_handler.callbacks.insert(0, EpisodeClock(episodes_per_epoch))

    @property
    def settings(self) -> PPOConfig:
        return self.args

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        args, step = self.args, self.state.global_step
        examples = examples_of(self._whole_step(inputs), self.processing_class.pad_token_id)
        if not examples:  # `Trainer` calls this for every micro-batch, and the last call does the work
            return torch.zeros((), device=args.device)
        if args.num_sample_generations and step % max(args.num_total_batches // args.num_sample_generations, 1) == 0:
            self.generate_completions(sampling=True)

        # Sample a response to each prompt, and score it. The batch adds the log-probabilities of the policy, the
        # reference and any teacher, and lowers the scores of the responses that did not end.
        with self.learner.unsharded(self.policy_model) as policy:
            sampled = self._episodes(policy, examples)
            episodes, log = sampled.kept
            batch = self._batch_of(episodes, log, policy)

        # Work out the advantages, and train on them. The shaper applies any controls on length and KL first.
        shaper = RewardShaper(args, memory_of(self.state, "controls"))
        with self._speed.phase("update"):
            learned, losses = self._update(model, shaper.kl_coef).run(shaper.apply(batch))

        self._recorder.add(step + 1, [episodes], batch, step * args.batch_size)
        self._log_rollout(replace(batch, first_round=sampled.first_round), learned, shaper, losses | sampled.metrics)
        shaper.follow_kl(batch.mean_kl)
        loss = losses["loss/policy_avg"] + args.vf_coef * losses.get("loss/value_avg", 0.0)
        return torch.tensor(loss).to(args.device)

    # The parts of a step

    def _episodes(self, policy: nn.Module, examples: list[Example]) -> Sampled:
        args, step = self.args, self.state.global_step

        def sample(examples: list[Example], round_number: int) -> Round:
            return self._rollout(policy, examples, (args.seed, step, 0, round_number))

        def sample_rows(rows: list[int], round_number: int) -> Round:
            return sample(self._examples(self.train_dataset, rows), round_number)

        if not args.dynamic_sampling:
            return Sampled(sample(examples, 0))
        scoring, memory = self._weighted_rewards().scoring, memory_of(self.state, "sampling")
        dynamic = DynamicSampling(args, scoring, step, len(self.train_dataset), sample_rows, memory)
        return dynamic.fill(sample(examples, 0))

    def _examples(self, dataset: Any, rows: Iterable[int]) -> list[Example]:
        collator = KeepingRows(self.data_collator)
        return examples_of([collator([dataset[row]]) for row in rows], self.processing_class.pad_token_id)

    def _prompt_length(self, row: int) -> float:
        if self.environment is None and not isinstance(self.data_collator, PromptCollator):
            return math.inf  # the caller's collator may make another prompt each time
        return self._length_of(*self._examples(self.train_dataset, [row]))

    def _log_rollout(self, batch: Batch, learned: Batch, shaper: RewardShaper, further: dict[str, float]) -> None:
        """`learned` is the batch after its shaping and its update."""
        args = self.args
        metrics = self._batch_metrics(batch, shaper.kl_coef) | group_metrics(batch, args.num_generations)
        metrics |= shaper.metrics(learned, ~batch.scores.isnan()) | further
        shown = replace(
            learned, scores=batch.scores, mask=batch.mask, logprobs=batch.logprobs, first_round=batch.first_round
        )
        self._pending.add(metrics | self._shown_to_callbacks(shown), args.batch_size)

    def _batch_metrics(self, batch: Batch, kl_coef: float) -> dict[str, float]:
        metrics = rollout_metrics(batch, kl_coef, self.processing_class.eos_token_id)
        is_asked_for = "rewards/" in (self.args.metric_for_best_model or "")
        if len(self.rewards) == 1 and self.reward_model is not None and not is_asked_for:
            return metrics  # `objective/scores` says it all
        return metrics | reward_metrics(batch.log, batch.scores)

    # The models

    @property
    def reward_model(self) -> Any:
        """The first that has a positive weight and reads the policy's tokens, if any. The critic can start as it."""
        lead = roles.lead_reward(self.rewards)
        return None if lead is None else lead.model

    @reward_model.setter
    def reward_model(self, model: nn.Module) -> None:
        if (lead := roles.lead_reward(self.rewards)) is None:
            raise UserError("This trainer has no reward model to replace. Change `trainer.rewards`.")
        lead.model = model

    # Evaluation

    def _evaluation_batch(self, dataset: Any, count: int, temperature: float) -> Batch:
        """Answer a dataset's first prompts with the same random numbers each time, so that a change is the policy's."""
        require_prompts(dataset, "eval_dataset", self.data_collator)
        dataset = list(islice(dataset, count)) if is_streamed(dataset) else dataset
        rewards = self._weighted_rewards()

        def answer(policy: nn.Module, rows: range) -> list[Batch]:
            examples = self._examples(dataset, rows)
            sampling = Sampling(temperature, seed=(self.args.seed, 0, 2), first=rows.start)
            episodes = rollout(self._task(rewards), self._sampler_of(policy), examples, sampling)
            if temperature != self.args.effective_temperature:  # KL is taken at the temperature of training
                episodes = [replace(episode, sampler_logprobs=()) for episode in episodes]
            return [collate(episodes, rewards, policy, self._models)]

        with self.learner.unsharded(self.policy_model) as policy:
            parts = across_processes(partial(answer, policy), min(count, len(dataset)))
        return join(parts, rewards, self.args.positive_score)

    def _evaluation_metrics(self, dataset: Any) -> dict[str, float]:
        """Those of a rollout with one response to each prompt. The loss is minus the objective."""
        batch = self._evaluation_batch(dataset, sys.maxsize, self.args.effective_temperature)
        metrics = self._batch_metrics(batch, self.args.kl_coef)
        teacher_kl = metrics.get("objective/teacher_kl", 0.0)
        metrics["loss"] = self.args.teacher_coef * teacher_kl - metrics["objective/rlhf_reward"]
        return metrics

    def generate_completions(self, sampling: bool = False) -> None:
        """Print near-greedy responses to the evaluation prompts, or with `sampling` to their first batch."""
        dataset = next(iter(self.eval_dataset.values())) if isinstance(self.eval_dataset, dict) else self.eval_dataset
        if dataset is None:
            return
        count = self.args.per_device_eval_batch_size * self.args.world_size if sampling else sys.maxsize
        batch = self._evaluation_batch(dataset, count, SAMPLE_TABLE_TEMPERATURE)
        if self.is_world_process_zero():
            show_samples(
                batch, self.processing_class, self.args, self.state.global_step, self.callback_handler.callbacks
            )

    # What `Trainer` must do differently for a step that is a rollout, and for two models in one

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # The rollout count is `Trainer`'s step count for this run only, so that the config can be used again.
        stated_steps, self.args.max_steps = self.args.max_steps, self.args.num_total_batches
        try:
            return super().train(*args, **kwargs)
        finally:
            self.args.max_steps = stated_steps

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and (metrics := self._pending.take()):
            logs.update(metrics, eps=self._pending.episodes_per_second)
            logs.update(lr=logs["learning_rate"], episode=self.state.episode)
        super().log(logs, start_time)

    def get_train_dataloader(self) -> DataLoader[Any]:
        collator: Any = self.data_collator
        if isinstance(self.train_dataset, EpisodeStream):  # which has dealt out the rows already
            return DataLoader(self.train_dataset, self._train_batch_size, collate_fn=KeepingRows(collator))
        self.data_collator: Any = KeepingRows(collator)
        try:
            return super().get_train_dataloader()
        finally:
            self.data_collator = collator

    def _get_train_sampler(self, train_dataset: Any = None) -> EpisodeSampler:
        return EpisodeSampler(len(self.train_dataset), self.args)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new and self.args.critic_learning_rate is not None:
            give_own_learning_rate(optimizer, self.value_model, self.args.critic_learning_rate)
        return optimizer

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        """Write the policy as a plain model or adapter, and the critic in a folder beside it."""
        both, self.model = self.model, self.policy_model
        try:
            super()._save(output_dir, weights_under("policy.", state_dict))
        finally:
            self.model = both
        if self.args.should_save and self.value_model is not None:
            folder = Path(output_dir or self.args.output_dir) / CRITIC_FOLDER
            save_weights(self.value_model, folder, weights_under("value_model.", state_dict))

    def _restore_weights(self, checkpoint: Path) -> bool:
        load_policy_and_critic(self.policy_model, self.value_model, checkpoint)
        return True
