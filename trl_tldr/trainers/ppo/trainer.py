"""The PPO loop: sample, score, advantages, update."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pandas as pd
import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from trl_tldr.models.forward import in_passes, passes_for, scores, token_logprobs
from trl_tldr.models.inspection import evaluation_mode
from trl_tldr.models.processes import across_processes
from trl_tldr.models.sampling import draw_noise, sample
from trl_tldr.models.sequences import Sequences, Tokens
from trl_tldr.objectives.advantages import (
    generalized_advantages,
    kl_estimate,
    token_rewards,
    treat_missing_eos,
    value_mask,
    whiten,
)
from trl_tldr.objectives.ppo import policy_loss, value_loss
from trl_tldr.trainers.ppo.base import PPOBase
from trl_tldr.trainers.ppo.prompts import prompts_of, read_prompts, require_prompts
from trl_tldr.trainers.ppo.reporting import UpdateMetrics, rollout_metrics, show_samples
from trl_tldr.trainers.ppo.roles import response_values
from trl_tldr.trainers.ppo.rollout import Minibatch, Rollout, minibatches

SAMPLE_TABLE_TEMPERATURE = 0.01


class PPOTrainer(PPOBase):
    """PPO for language models, with the arguments and metric names of TRL 1.12's trainer.

    ```python
    args = PPOConfig.paper(output_dir="ppo", num_generations=8)
    PPOTrainer(args, tokenizer, policy, None, reward_model, prompts).train()
    ```

    Args:
        args: A `PPOConfig`.
        processing_class: The tokenizer of all four models.
        model: The policy.
        ref_model: The reference for the KL penalty. None is a frozen copy of the policy as it is now.
        reward_model: A decoder with a one-output `score` head.
        train_dataset: Tokenised prompts, in `input_ids` or `prompt_ids`.
        value_model: The critic, built like the reward model. None is a copy of the reward model.
        peft_config: An adapter for the policy.
        reference_dataset: Prompts and completions on which to centre the reward model before training.

    `data_collator`, `eval_dataset`, `optimizers` and `callbacks` are as in `Trainer`.
    """

    def training_step(self, model: nn.Module, inputs: dict[str, Tensor], num_items_in_batch: Any = None) -> Tensor:
        batches = self._whole_step(inputs)
        if not batches:
            return torch.zeros((), device=self.args.device)
        args, step = self.args, self.state.global_step
        if args.num_sample_generations and step % max(args.num_total_batches // args.num_sample_generations, 1) == 0:
            self.generate_completions(sampling=True)

        prompts = [prompt for batch in batches for prompt in prompts_of(batch, self.processing_class.pad_token_id)]
        noise = draw_noise(args.batch_size, args.response_length, [args.seed, step, 0])
        sequences = self._sample(prompts, noise.chunk(args.world_size)[args.process_index], args.logit_divisor)
        rollout = Rollout.join(gather_object([self._score(sequences)]))  # small, so every process holds all of it
        advantages, returns = self._advantages(rollout)
        losses = self._update(model, rollout, advantages, returns)

        self._record(rollout_metrics(rollout, args.kl_coef, self.processing_class.eos_token_id) | losses)
        return torch.tensor(losses["loss/policy_avg"] + args.vf_coef * losses["loss/value_avg"], device=args.device)

    def _sample(self, prompts: list[Tokens], noise: Tensor, temperature: float) -> Sequences:
        stop_tokens = () if self.stop_token_id is None else (self.stop_token_id,)
        batch_size = self.args.local_rollout_forward_batch_size
        with self.accelerator.autocast():
            return Sequences(prompts, sample(self.policy_model, prompts, noise, temperature, stop_tokens, batch_size))

    def _score(self, sequences: Sequences) -> Rollout:
        args, width = self.args, self.args.response_length

        def logprobs_of(model: nn.Module, part: Sequences) -> Tensor:
            return token_logprobs(model, part, part.mask(width), args.logit_divisor)

        logprobs = self._measure(logprobs_of, self.policy_model, sequences)
        ref_logprobs = self._measure(logprobs_of, self.ref_model, sequences)
        values = self._measure(lambda critic, part: response_values(critic, part, width), self.value_model, sequences)
        raw_scores = self._measure(scores, self.reward_model, sequences)

        mask, end_tokens = sequences.mask(width), {self.stop_token_id, self.processing_class.eos_token_id}
        ended = torch.tensor([not end_tokens.isdisjoint(response) for response in sequences.completions])
        return Rollout(
            sequences=sequences,
            mask=mask,
            logprobs=logprobs,
            kl=kl_estimate(logprobs, ref_logprobs, mask, args.kl_estimator),
            values=torch.where(value_mask(mask), values, 0.0),
            scores=treat_missing_eos(raw_scores, ended, args.missing_eos_penalty, args.missing_eos_score),
            ended=ended,
        )

    def _advantages(self, rollout: Rollout) -> tuple[Tensor, Tensor]:
        """(episodes, time) advantages and returns."""
        args, mask = self.args, rollout.mask
        rewards = token_rewards(rollout.scores, rollout.kl, mask, args.kl_coef)
        if args.whiten_rewards:
            rewards = self._whiten(rewards, value_mask(mask), keep_mean=True)
        advantages = generalized_advantages(rewards, rollout.values, args.gamma, args.lam)
        returns = advantages + rollout.values
        if args.whiten_advantages:
            advantages = self._whiten(advantages, mask, keep_mean=False)
        return torch.where(mask, advantages, 0.0), returns

    def _update(self, model: nn.Module, rollout: Rollout, advantages: Tensor, returns: Tensor) -> dict[str, float]:
        """Take an optimizer step for every minibatch but the last, whose gradient is left for `Trainer` to apply."""
        args, metrics = self.args, UpdateMetrics()
        train_policy = self.state.global_step >= args.critic_warmup_steps
        baseline = rollout.logprobs.clone()
        model.train()
        for number, minibatch in enumerate(minibatches(rollout.mask, args, self.state.global_step)):
            if number > 0:
                self._optimizer_step(model)
            for rows in self._syncing_on_last(model, list(self._passes(rollout, minibatch))):
                episodes = minibatch.episodes[rows]
                sequences, mask = rollout.sequences.select(episodes.tolist()), rollout.mask[episodes]
                stats, values = model(sequences, mask, args.logit_divisor, train_policy)
                if number == 0 and args.disable_dropout:
                    # No weight has moved yet, so the ratio is 1. In bf16 or int8, another batching would say otherwise.
                    baseline[episodes] = stats.logprobs.detach().cpu()

                old_logprobs, advantage, old_values, target = (
                    tensor[episodes].to(values.device) for tensor in (baseline, advantages, rollout.values, returns)
                )
                log_ratio = stats.logprobs - old_logprobs
                policy = policy_loss(log_ratio, advantage, args.cliprange)
                value = value_loss(values, old_values, target, args.cliprange_value)

                policy_weights = minibatch.policy_weights[rows].to(values.device)
                value_weights = minibatch.value_weights[rows].to(values.device)
                shares = {
                    "loss/policy_avg": (policy_weights * policy.loss).sum(),
                    "loss/value_avg": (value_weights * value.loss).sum(),
                    "policy/clipfrac_avg": (policy_weights * policy.clipped).sum(),
                    "val/clipfrac_avg": (value_weights * value.clipped).sum(),
                    "policy/approxkl_avg": (policy_weights * log_ratio.square()).sum() / 2,
                    "policy/entropy_avg": (policy_weights * stats.entropy).sum(),
                    "val/ratio": (policy_weights * log_ratio.exp()).sum(),
                }
                loss = shares["loss/policy_avg"] + args.vf_coef * shares["loss/value_avg"]
                self.accelerator.backward(self._require_finite(loss))
                metrics.add(shares, log_ratio.exp(), policy_weights > 0)
        return metrics.averages(args.num_ppo_epochs * args.num_mini_batches, self.accelerator.gather)

    def _optimizer_step(self, model: nn.Module) -> None:
        if self.args.max_grad_norm > 0:
            self.accelerator.clip_grad_norm_(model.parameters(), self.args.max_grad_norm)
        self.callback_handler.on_pre_optimizer_step(self.args, self.state, self.control)
        self.optimizer.step()
        self.callback_handler.on_optimizer_step(self.args, self.state, self.control)
        model.zero_grad()

    def _passes(self, rollout: Rollout, minibatch: Minibatch) -> Iterator[Tensor]:
        """Rows of the minibatch to train at once: a micro-batch, or with `num_generations` whatever fits the cap."""
        size = len(minibatch.episodes) if self.args.num_generations > 1 else self.args.per_device_train_batch_size
        models = [self.policy_model, self.value_model]
        for rows in torch.arange(len(minibatch.episodes)).split(size):
            sequences = rollout.sequences.select(minibatch.episodes[rows].tolist())
            yield from (rows[part] for part in passes_for(models, sequences, self.args.max_tokens_per_pass))

    def _measure(self, function: Callable[[Any, Sequences], Tensor], model: nn.Module, sequences: Sequences) -> Tensor:
        """Apply a function of a model to every episode, without gradients and in bounded passes."""
        size, cap = self.args.local_rollout_forward_batch_size, self.args.max_tokens_per_pass
        chunks = (sequences.select(range(len(sequences))[at : at + size]) for at in range(0, len(sequences), size))
        with evaluation_mode(model), self.accelerator.autocast():
            return torch.cat(
                [in_passes(lambda part: function(model, part), model, chunk, cap) for chunk in chunks]
            ).cpu()

    def _whiten(self, values: Tensor, mask: Tensor, keep_mean: bool) -> Tensor:
        parts = self.args.world_size if self.args.whitening_scope == "process" else 1
        whiten_part = partial(whiten, keep_mean=keep_mean, sample_variance=self.args.whitening_variance == "sample")
        return torch.cat(list(map(whiten_part, values.chunk(parts), mask.chunk(parts))))

    def _evaluation_rollout(self, dataset: Any, count: int, temperature: float) -> Rollout:
        """Answer a dataset's first prompts with the same random numbers each time, so that a change is the policy's."""
        require_prompts(dataset, "eval_dataset", self.data_collator)
        count = min(count, len(dataset))
        noise = draw_noise(count, self.args.response_length, [self.args.seed, 0, 2])

        def answer(rows: range) -> list[Rollout]:
            prompts = read_prompts(dataset, rows, self.data_collator, self.processing_class.pad_token_id)
            return [self._score(self._sample(prompts, noise[rows.start : rows.stop], temperature))]

        return Rollout.join(across_processes(answer, count))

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
        figures = rollout_metrics(rollout, self.args.kl_coef, self.processing_class.eos_token_id)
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
            samples = {
                "query": [decode(list(prompt), skip_special_tokens=True) for prompt in rollout.sequences.prompts],
                "model response": [decode(list(response)) for response in rollout.sequences.completions],
                "score": rollout.scores.tolist(),
            }
            show_samples(pd.DataFrame(samples), self.args.report_to)
