"""The PPO loop: sample, score, advantages, update."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import pandas as pd
import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from trl_tldr.models.compute.forward import in_passes, scores, token_logprobs
from trl_tldr.models.compute.head import TokenStats
from trl_tldr.models.generation.sampler import draw_noise
from trl_tldr.models.inspection import evaluation_mode
from trl_tldr.models.processes import across_processes
from trl_tldr.models.sequences import Sequences, Tokens
from trl_tldr.objectives.advantages import (
    generalized_advantages,
    kl_estimate,
    lambda_returns,
    token_rewards,
    treat_missing_eos,
    value_mask,
    whiten,
)
from trl_tldr.objectives.ppo import policy_loss, value_loss
from trl_tldr.trainers.ppo.base import PPOBase
from trl_tldr.trainers.ppo.prompts import Row, as_row, is_streamed, prompts_of, read_prompts, require_prompts
from trl_tldr.trainers.ppo.reporting import UpdateMetrics, reward_metrics, rollout_metrics, show_samples
from trl_tldr.trainers.ppo.rewards import Episodes, FunctionReward, Reward, record_scores, weighted_sum
from trl_tldr.trainers.ppo.roles import require_known_tokens, response_values
from trl_tldr.trainers.ppo.rollout import Minibatch, Pass, Rollout, minibatches, training_passes

SAMPLE_TABLE_TEMPERATURE = 0.01


class PPOTrainer(PPOBase):
    """PPO for language models, with the arguments and metric names of TRL 1.12's trainer.

    ```python
    args = PPOConfig.paper(output_dir="ppo", num_generations=8)
    PPOTrainer(args, tokenizer, policy, None, reward_model, prompts).train()
    ```

    Args:
        args: A `PPOConfig`.
        processing_class: The tokenizer of the policy, the reference and the critic.
        model: The policy, or its folder or Hub id.
        ref_model: The reference for the KL penalty. None is a frozen copy of the policy as it is now.
        reward_model: A sequence classifier with one label, its folder or Hub id, a function, or a list of these.
        train_dataset: Prompts: token ids in `input_ids` or `prompt_ids`, or text or messages in `prompt`.
        value_model: The critic. None is a copy of the reward model or, without one, of the policy.
        peft_config: An adapter for the policy.
        reference_dataset: Prompts and completions on which to centre the reward models before training.
        reward_funcs: Further rewards, under the name that TRL's `GRPOTrainer` has for them.
        reward_processing_classes: For each reward, its own tokenizer or None.

    `data_collator`, `eval_dataset`, `optimizers` and `callbacks` are as in `Trainer`.
    """

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        batches = self._whole_step(inputs)
        if not batches:
            return torch.zeros((), device=self.args.device)
        args, step = self.args, self.state.global_step
        if args.num_sample_generations and step % max(args.num_total_batches // args.num_sample_generations, 1) == 0:
            self.generate_completions(sampling=True)

        prompts = [prompt for batch in batches for prompt in prompts_of(batch, self.processing_class.pad_token_id)]
        rows = [row for batch in batches for row in batch["rows"].rows] if "rows" in inputs else None
        noises = draw_noise(args.batch_size, args.response_length, [args.seed, step, 0]).chunk(args.world_size)
        with self.whole(self.policy_model) as policy:
            with self._speed.phase("sample"):
                sequences = self._sample(policy, prompts, noises[args.process_index], args.logit_divisor)
            with self._speed.phase("score"):
                own = self._score(policy, sequences, rows)
        rollout = Rollout.join(gather_object([own]))  # small enough for each process
        controls = self._controls
        controlled = controls.apply(rollout)
        with self._speed.phase("update"):
            losses = self._update(model, controlled)

        metrics = self._rollout_metrics(rollout, controls.kl_coef) | controls.metrics(controlled)
        self._record(metrics | losses | self._show_callbacks(rollout))
        self._doubts.check(rollout, metrics["objective/kl"])
        controls.follow_kl(metrics["objective/kl"])
        return torch.tensor(losses["loss/policy_avg"] + args.vf_coef * losses["loss/value_avg"], device=args.device)

    def _sample(self, policy: nn.Module, prompts: list[Tokens], noise: Tensor, temperature: float) -> Sequences:
        sampler = self._sampler_of(policy)
        with self.accelerator.autocast():
            responses = sampler.sample(prompts, noise, temperature, self.stop_tokens)
        sampler.weights_changed()  # they will have, before the next rollout
        return Sequences(prompts, [response.tokens for response in responses])

    def _score(self, policy: nn.Module, sequences: Sequences, rows: list[Row] | None = None) -> Rollout:
        args, width = self.args, self.args.response_length

        def logprobs_of(model: nn.Module, part: Sequences) -> Tensor:
            return token_logprobs(model, part, part.mask(width), args.logit_divisor)

        logprobs = self._measure(logprobs_of, policy, sequences)
        with self._at_hand(self.ref_model):
            ref_logprobs = self._measure(logprobs_of, self.ref_model, sequences)
        episodes = Episodes(sequences, rows or [{}] * len(sequences), self.processing_class, self.state)
        for reward in self.rewards:
            record_scores(reward.name, self._ask(reward, episodes), episodes)
        require_known_tokens(self.value_model, "The critic", sequences)
        raw_scores = weighted_sum(self.rewards, episodes.log)

        mask, end_tokens = sequences.mask(width), {*self.stop_tokens, self.processing_class.eos_token_id}
        ended = torch.tensor([not end_tokens.isdisjoint(response) for response in sequences.completions])
        return Rollout(
            sequences=sequences,
            mask=mask,
            logprobs=logprobs,
            kl=kl_estimate(logprobs, ref_logprobs, mask, args.kl_estimator),
            values=torch.zeros(mask.shape),
            scores=treat_missing_eos(raw_scores, ended, args.missing_eos_penalty, args.missing_eos_score),
            ended=ended,
            log=episodes.log,
        )

    def _ask(self, reward: Reward, episodes: Episodes) -> list[Any]:
        if isinstance(reward, FunctionReward):
            return reward(episodes)
        require_known_tokens(reward.model, f"The reward `{reward.name}`", inputs := reward.inputs(episodes))
        with self._at_hand(reward.model):
            return self._measure(scores, reward.model, inputs).tolist()

    def _rollout_metrics(self, rollout: Rollout, kl_coef: float) -> dict[str, float]:
        is_plain = len(self.rewards) == 1 and self.reward_model is not None  # `objective/scores` then says it all
        metrics = rollout_metrics(rollout, kl_coef, self.processing_class.eos_token_id)
        return metrics if is_plain else metrics | reward_metrics(rollout.log)

    def _rewards(self, rollout: Rollout) -> Tensor:
        """(episodes, time) the KL penalties and the score."""
        rewards = token_rewards(rollout.scores, rollout.kl, rollout.mask, self._controls.kl_coef)
        return self._whiten(rewards, value_mask(rollout.mask), keep_mean=True) if self.args.whiten_rewards else rewards

    def _advantages(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """(episodes, time) advantages and returns."""
        args, mask = self.args, rollout.mask
        advantages = generalized_advantages(self._rewards(rollout), rollout.values, args.gamma, args.lam)
        returns = advantages + rollout.values
        if args.whiten_advantages:
            advantages = self._whiten(advantages, mask, keep_mean=False)
        return torch.where(mask, advantages, 0.0), returns

    def _update(self, model: nn.Module, rollout: Rollout) -> dict[str, float]:
        """Take an optimizer step for every minibatch but the last, whose gradient is left for `Trainer` to apply."""
        args, metrics = self.args, UpdateMetrics()
        old_logprobs, advantages, returns = rollout.logprobs.clone(), torch.empty(0), None
        if args.num_mini_batches > 1 or not args.disable_dropout:  # else the critic's first passes give the values
            rollout = self._with_values(rollout, *self._measure_values(rollout))
            advantages, returns = self._advantages(rollout)

        def train(minibatch: Minibatch, is_unmoved: bool, before: UpdateMetrics, tokens: int) -> UpdateMetrics:
            nonlocal rollout, advantages, returns
            with self.accelerator.autocast():
                passes = training_passes(rollout, minibatch, self._trained_models, tokens, args)
            episodes, metrics = torch.cat([part.episodes for part in passes]), before.copy()

            values = self._train_critic(model, passes, rollout, returns, metrics)
            if returns is None:
                rollout = self._with_values(rollout, episodes, values)
                advantages, returns = self._advantages(rollout)

            # Until a weight moves, the ratio is 1. In bf16 or int8, log-probabilities batched otherwise would differ.
            logprobs = self._train_policy(model, passes, None if is_unmoved else old_logprobs, advantages, metrics)
            if is_unmoved:
                old_logprobs[episodes] = logprobs.cpu()
            return metrics

        model.train()
        for number, minibatch in enumerate(minibatches(rollout.mask, args, self.state.global_step)):
            if number > 0:
                self._optimizer_step(model)
            work = partial(train, minibatch, number == 0 and args.disable_dropout, metrics)
            metrics = self._within_memory(model, rollout.sequences.select(minibatch.episodes.tolist()), work)
            self._require_finite(metrics.shares["loss/policy_avg"] + metrics.shares["loss/value_avg"])
        return metrics.averages(args.num_ppo_epochs * args.num_mini_batches, self.accelerator.gather)

    def _train_critic(
        self, model: nn.Module, passes: list[Pass], rollout: Rollout, returns: Tensor | None, metrics: UpdateMetrics
    ) -> Tensor:
        """Add the value loss's gradient, and return the values. Without `returns`, they are the rollout's own."""
        args, seen, idle = self.args, [], partial(self._values, model, passes[-1])
        rewards = self._rewards(rollout) if returns is None else torch.empty(0)
        for part in self._in_step(model, passes, idle, sync=not self._trains_policy):
            values = self._values(model, part)
            seen.append(torch.where(part.value_weights > 0, values.detach(), 0.0))
            if returns is None:
                old_values, targets = seen[-1], lambda_returns(part.rows_of(rewards), seen[-1], args.gamma, args.lam)
            else:
                old_values, targets = part.rows_of(rollout.values), part.rows_of(returns)
            terms = value_loss(values, old_values, targets, args.cliprange_value)
            loss = (part.value_weights * terms.loss).sum()
            self._backward(args.vf_coef * loss)
            metrics.add({"loss/value_avg": loss, "val/clipfrac_avg": (part.value_weights * terms.clipped).sum()})
        return torch.cat(seen)

    def _train_policy(
        self, model: nn.Module, passes: list[Pass], old: Tensor | None, advantages: Tensor, metrics: UpdateMetrics
    ) -> Tensor:
        """Add the policy loss's gradient, and return the log-probabilities. Without `old`, they are the old ones."""
        args, seen = self.args, []
        for part in self._in_step(model, passes, lambda: self._stats(model, passes[-1]).logprobs, self._trains_policy):
            stats = self._stats(model, part)
            seen.append(stats.logprobs.detach())
            log_ratio = stats.logprobs - (seen[-1] if old is None else part.rows_of(old))
            terms = policy_loss(log_ratio, part.rows_of(advantages), args.cliprange)
            per_token = {
                "loss/policy_avg": terms.loss,
                "policy/clipfrac_avg": terms.clipped,
                "policy/approxkl_avg": log_ratio.square() / 2,
                "policy/entropy_avg": stats.entropy,
                "val/ratio": log_ratio.exp(),
            }
            shares = {name: (part.policy_weights * figure).sum() for name, figure in per_token.items()}
            if self._trains_policy:
                self._backward(shares["loss/policy_avg"])
            metrics.add(shares, per_token["val/ratio"], part.policy_weights > 0)
        return torch.cat(seen)

    def _values(self, model: nn.Module, part: Pass) -> Tensor:
        return model(part.sequences, self.args.response_length, self.args.logit_divisor, False, "critic")[1]

    def _stats(self, model: nn.Module, part: Pass) -> TokenStats:
        args = self.args
        return model(part.sequences, args.response_length, args.logit_divisor, self._trains_policy, "policy")[0]

    @property
    def _trains_policy(self) -> bool:
        return self.state.global_step >= self.args.critic_warmup_steps

    def _optimizer_step(self, model: nn.Module) -> None:
        if self.args.max_grad_norm > 0:
            self.accelerator.clip_grad_norm_(model.parameters(), self.args.max_grad_norm)
        self.callback_handler.on_pre_optimizer_step(self.args, self.state, self.control)
        self.optimizer.step()
        self.callback_handler.on_optimizer_step(self.args, self.state, self.control)
        if not self.is_deepspeed_enabled:  # which has stepped and cleared already, inside the last backward pass
            model.zero_grad(set_to_none=False)  # the next minibatch needs the same memory

    def _measure_values(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """This process's episodes, and their values."""
        args = self.args
        episodes = torch.arange(len(rollout.mask)).chunk(args.world_size)[args.process_index]
        values_of = partial(response_values, width=args.response_length)
        with self.whole(self.value_model) as critic:
            return episodes, self._measure(values_of, critic, rollout.sequences.select(episodes.tolist()))

    def _with_values(self, rollout: Rollout, episodes: Tensor, values: Tensor) -> Rollout:
        """Fill in the values, of which each process brings its own episodes'."""
        whole = torch.zeros_like(rollout.values)
        for rows, their_values in gather_object([(episodes, values.cpu())]):
            whole[rows] = their_values
        return replace(rollout, values=torch.where(value_mask(rollout.mask), whole, 0.0))

    def _measure(self, function: Callable[[Any, Sequences], Tensor], model: nn.Module, sequences: Sequences) -> Tensor:
        """Apply a function of a model to every episode, without gradients and in bounded passes."""
        size, cap = self.args.local_rollout_forward_batch_size, self.args.max_tokens_per_pass
        with evaluation_mode(model), self.accelerator.autocast():
            return in_passes(partial(function, model), model, sequences, cap, max_entries=size).cpu()

    def _whiten(self, values: Tensor, mask: Tensor, keep_mean: bool) -> Tensor:
        parts = self.args.world_size if self.args.whitening_scope == "process" else 1
        whiten_part = partial(whiten, keep_mean=keep_mean, sample_variance=self.args.whitening_variance == "sample")
        return torch.cat(list(map(whiten_part, values.chunk(parts), mask.chunk(parts))))

    def _evaluation_rollout(self, dataset: Any, count: int, temperature: float) -> Rollout:
        """Answer a dataset's first prompts with the same random numbers each time, so that a change is the policy's."""
        require_prompts(dataset, "eval_dataset", self.data_collator)
        dataset = list(islice(dataset, count)) if is_streamed(dataset) else dataset
        count = min(count, len(dataset))
        noise = draw_noise(count, self.args.response_length, [self.args.seed, 0, 2])

        def answer(policy: nn.Module, rows: range) -> list[Rollout]:
            prompts = read_prompts(dataset, rows, self.data_collator, self.processing_class.pad_token_id)
            sequences = self._sample(policy, prompts, noise[rows.start : rows.stop], temperature)
            return [self._score(policy, sequences, [as_row(dataset[row]) for row in rows])]

        with self.whole(self.policy_model) as policy:
            return Rollout.join(across_processes(partial(answer, policy), count))

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: list[str] | None = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Sample one response per prompt and report the rollout metrics. The loss is minus the RLHF reward."""
        dataset = self.eval_dataset[eval_dataset] if isinstance(eval_dataset, str) else eval_dataset
        dataset = self.eval_dataset if dataset is None else dataset
        if isinstance(dataset, dict):
            parts = (self.evaluate(part, None, f"{metric_key_prefix}_{name}") for name, part in dataset.items())
            return {name: value for part in parts for name, value in part.items()}
        rollout = self._evaluation_rollout(dataset, sys.maxsize, self.args.logit_divisor)
        figures = self._rollout_metrics(rollout, self.args.kl_coef)
        figures["loss"] = -figures["objective/rlhf_reward"]
        metrics = {f"{metric_key_prefix}_{name}": value for name, value in figures.items()}
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def generate_completions(self, sampling: bool = False) -> None:
        """Print near-greedy responses to the evaluation prompts, or with `sampling` to their first batch."""
        dataset = next(iter(self.eval_dataset.values())) if isinstance(self.eval_dataset, dict) else self.eval_dataset
        if dataset is None:
            return
        count = self.args.per_device_eval_batch_size * self.args.world_size if sampling else sys.maxsize
        rollout = self._evaluation_rollout(dataset, count, SAMPLE_TABLE_TEMPERATURE)
        if self.is_world_process_zero():
            decode = self.processing_class.decode
            samples: dict[str, Any] = {
                "query": [decode(list(prompt), skip_special_tokens=True) for prompt in rollout.sequences.prompts],
                "model response": [decode(list(response)) for response in rollout.sequences.completions],
                "score": rollout.scores.tolist(),
            }
            samples |= {name: pd.Series(values) for name, values in rollout.log.columns.items()}
            show_samples(pd.DataFrame(samples), self.args.report_to)
