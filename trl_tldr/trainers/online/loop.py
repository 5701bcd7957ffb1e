"""The online loop: sample, score, advantages, update."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object
from torch import Tensor, nn

from trl_tldr.models.generation.sampler import Response, Sampler, draw_noise
from trl_tldr.models.sequences import Sequences, Tokens
from trl_tldr.objectives.advantages import kl_estimate
from trl_tldr.objectives.ppo import kl_loss, policy_loss
from trl_tldr.rewards.episodes import Episodes, Row
from trl_tldr.rewards.scorers import score_episodes
from trl_tldr.trainers.online.credit import with_advantages, with_preferences
from trl_tldr.trainers.online.critic import CriticTrainer
from trl_tldr.trainers.online.minibatches import Minibatch, Pass, minibatches, training_passes
from trl_tldr.trainers.online.prompts import prompts_of
from trl_tldr.trainers.online.reporting import UpdateMetrics
from trl_tldr.trainers.online.rollout import Rollout, by_time


class OnlineTrainer(CriticTrainer):
    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        args, batches = self.args, self._whole_step(inputs)
        if not batches:
            return torch.zeros((), device=args.device)
        prompts = [prompt for batch in batches for prompt in prompts_of(batch, self.processing_class.pad_token_id)]
        rows = [row for batch in batches for row in batch["rows"].rows] if "rows" in inputs else [{}] * len(prompts)
        noises = draw_noise(args.batch_size, args.response_length, [args.seed, self.state.global_step, 0])

        with self.whole(self.policy_model) as policy:
            with self._speed.phase("sample"):
                sampler = self._vllm if args.use_vllm else self._sampler_of(policy)
                responses = self._sample(sampler, prompts, noises.chunk(args.world_size)[args.process_index])
            with self._speed.phase("score"):
                own = self._score(policy, prompts, responses, rows, is_elsewhere=args.use_vllm)
        rollout = self._joined(gather_object([own]))
        with self._speed.phase("update"):
            learned, losses = self._update(model, self._controls.apply(rollout))
        self._report(rollout, learned, losses)
        return torch.tensor(losses["loss/policy_avg"] + args.vf_coef * losses.get("loss/value_avg", 0.0)).to(
            args.device
        )

    def _sample(self, sampler: Sampler, prompts: list[Tokens], noise: Tensor, divisor: float = 0.0) -> list[Response]:
        with self.accelerator.autocast():
            responses = sampler.sample(prompts, noise, divisor or self.args.logit_divisor, self.stop_tokens)
        sampler.weights_changed()  # they will have, before the next rollout
        return responses

    def _score(
        self,
        policy: nn.Module,
        prompts: list[Tokens],
        responses: list[Response],
        rows: list[Row],
        is_elsewhere: bool = False,
    ) -> Rollout:
        """`is_elsewhere` says that another engine sampled, whose log-probabilities are not quite the policy's."""
        args, sequences = self.args, Sequences(prompts, [response.tokens for response in responses])
        mask, end_tokens = sequences.mask(args.response_length), {*self.stop_tokens, self.processing_class.eos_token_id}
        drawn = by_time([r.logprobs for r in responses], mask) if all(r.logprobs for r in responses) else None
        are_drawn_enough = args.updates_once and not is_elsewhere
        logprobs = drawn if drawn is not None and are_drawn_enough else self._logprobs(policy, sequences)
        ref_logprobs = None if self.ref_model is None else self._logprobs(self.ref_model, sequences)

        episodes = Episodes(sequences, rows, self.processing_class, self.state)
        ended = torch.tensor([not end_tokens.isdisjoint(response) for response in sequences.completions])
        scores = score_episodes(self.rewards, episodes, self._model_scores)
        return Rollout(
            sequences=sequences,
            mask=mask,
            logprobs=logprobs,
            ref_logprobs=ref_logprobs,
            kl=None if ref_logprobs is None else kl_estimate(logprobs, ref_logprobs, mask, args.kl_estimator),
            scores=scores,
            ended=ended,
            sampler_logprobs=drawn if is_elsewhere else None,
            log=episodes.log,
        )

    def _update(self, model: nn.Module, rollout: Rollout) -> tuple[Rollout, dict[str, float]]:
        """Take an optimizer step for every minibatch but the last, whose gradient is left for `Trainer` to apply."""
        args, metrics = self.args, UpdateMetrics()
        rollout = self._with_measured_values(rollout)
        model.train()
        for number, minibatch in enumerate(minibatches(rollout, args, self.state.global_step)):
            if number > 0:
                self._optimizer_step(model)
            if args.loss_type == "dpo":
                logprobs = self._logprobs_now(rollout, minibatch.episodes) if number > 0 else rollout.logprobs
                rollout, loss = with_preferences(rollout, logprobs, minibatch.everyones, self._controls.kl_coef, args)
            work = partial(self._train, model, rollout, minibatch, number == 0 and args.disable_dropout, metrics)
            rollout, metrics = self._within_memory(model, rollout.sequences.select(minibatch.episodes.tolist()), work)
            if args.loss_type == "dpo":
                metrics.add({"loss/policy_avg": loss.to(args.device)})
            self._require_finite(metrics.shares["loss/policy_avg"] + metrics.shares.get("loss/value_avg", 0.0))
        return rollout, metrics.averages(args.num_ppo_epochs * args.num_mini_batches, self.accelerator.gather)

    def _train(
        self, model: nn.Module, rollout: Rollout, batch: Minibatch, is_unmoved: bool, before: UpdateMetrics, tokens: int
    ) -> tuple[Rollout, UpdateMetrics]:
        """Add a minibatch's gradient. It changes none of its arguments, so it can start again if memory runs out."""
        with self.accelerator.autocast():
            passes, metrics = training_passes(rollout, batch, self._trained_models, tokens, self.args), before.copy()
        if self.value_model is not None:
            rollout = self._train_critic(model, passes, rollout, metrics)
        if rollout.advantages is None:
            rollout = with_advantages(rollout, self._controls.kl_coef, self.args)

        seen = []
        for part in self._in_step(
            model, passes, lambda: self._stats(model, passes[-1])[0].logprobs, self._trains_policy
        ):
            stats, router_losses = self._stats(model, part)
            seen.append(stats.logprobs.detach())
            # Until a weight moves, the ratio is 1. In bf16 or int8, log-probabilities batched otherwise would differ.
            old = seen[-1] if is_unmoved or self.args.loss_type == "dpo" else part.rows_of(rollout.logprobs)
            loss = self._policy_loss(stats.logprobs, old, stats.entropy, part, rollout, metrics)
            for router_loss in router_losses:
                share = router_loss * len(part.episodes) / sum(len(other.episodes) for other in passes)
                loss = loss + self.router_aux_loss_coef * share
                metrics.add({"aux_loss": share})
            if self._trains_policy:
                self._backward(loss)
        if is_unmoved:
            episodes = torch.cat([part.episodes for part in passes])
            rollout = replace(rollout, logprobs=rollout.logprobs.index_put((episodes,), torch.cat(seen).cpu()))
        return rollout, metrics

    def _policy_loss(
        self, logprobs: Tensor, old: Tensor, entropy: Tensor, part: Pass, rollout: Rollout, metrics: UpdateMetrics
    ) -> Tensor:
        args, log_ratio = self.args, logprobs - old
        terms = policy_loss(log_ratio, part.rows_of(rollout.advantages), args.cliprange, args.cliprange_high)
        loss = (part.weights["policy"] * terms.loss).sum()
        if args.kl_in == "loss" and args.kl_coef:
            penalties = kl_loss(logprobs, part.rows_of(rollout.ref_logprobs), log_ratio)
            loss = loss + self._controls.kl_coef * (part.weights["policy"] * penalties).sum()
        if args.positive_loss_coef:
            loss = loss - args.positive_loss_coef * (part.weights["correct"] * logprobs).sum()
        metrics.add({"loss/policy_avg": loss} if args.loss_type == "clipped" else {})
        metrics.add_policy(log_ratio, terms.clipped, entropy, part.weights["figures"])
        return loss
