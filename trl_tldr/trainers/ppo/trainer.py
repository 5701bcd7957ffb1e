"""`PPOTrainer`: TRL 1.12's arguments, attributes and methods."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import islice
from typing import Any

import pandas as pd
from torch import Tensor, nn

from trl_tldr.errors import UserError
from trl_tldr.models.compute.experts import router_coefficient
from trl_tldr.models.devices import visiting, was_placed_on_loading
from trl_tldr.models.generation.sampler import Sampler, draw_noise
from trl_tldr.models.generation.vllm import require_vllm
from trl_tldr.models.processes import across_processes
from trl_tldr.models.scoring import center_scores
from trl_tldr.models.weights.loading import load_policy, load_reward_model
from trl_tldr.models.weights.precision import computing_in_fp32, widen_trained
from trl_tldr.models.weights.quantization import keep_4bit_trainable
from trl_tldr.models.weights.sharding import unshard
from trl_tldr.rewards.checks import require_vocabulary
from trl_tldr.trainers.common import as_config
from trl_tldr.trainers.engines import engine_of, half_precision
from trl_tldr.trainers.online import roles
from trl_tldr.trainers.online.loop import OnlineTrainer
from trl_tldr.trainers.online.prompts import (
    PromptCollator,
    as_row,
    holds_chats,
    is_streamed,
    read_prompts,
    require_prompts,
)
from trl_tldr.trainers.online.reporting import EpisodeClock, show_samples
from trl_tldr.trainers.online.rollout import Rollout
from trl_tldr.trainers.passes import why_layers_cannot_compile
from trl_tldr.trainers.ppo import checks
from trl_tldr.trainers.ppo.config import PPOConfig
from trl_tldr.trainers.references import reference_episodes
from trl_tldr.trainers.samplers import EpisodeStream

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
        reward_model: A sequence classifier with one label, its folder or Hub id, a function, or a list of these.
        train_dataset: Prompts: token ids in `input_ids` or `prompt_ids`, or text or messages in `prompt`.
        value_model: The critic. None is a copy of the reward model or, without one, of the policy.
        peft_config: An adapter for the policy.
        reference_dataset: Prompts and completions on which to centre the reward models before training.
        reward_funcs: Further rewards, under the name that TRL's `GRPOTrainer` has for them.
        reward_processing_classes: For each reward, its own tokenizer or None.
        sampler: Makes a `Sampler` for the policy, in place of the native one.

    `data_collator`, `eval_dataset`, `optimizers` and `callbacks` are as in `Trainer`.
    """

    _tag_names = ["trl", "ppo"]  # noqa: RUF012
    _name = "PPO"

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
        sampler: Callable[[nn.Module], Sampler] | None = None,
    ) -> None:
        checks.refuse_value_head_wrappers(
            model=model, ref_model=ref_model, reward_model=reward_model, value_model=value_model
        )
        model, ref_model = (load_policy(given) if isinstance(given, str) else given for given in (model, ref_model))
        value_model = load_reward_model(value_model) if isinstance(value_model, str) else value_model
        args = as_config(PPOConfig, args, model, "PPO")
        if args.use_vllm:
            if sampler is not None:
                raise UserError("Both `use_vllm` and `sampler` choose the sampler. Give only one.")
            require_vllm()
        collator = data_collator or PromptCollator.for_tokenizer(processing_class)
        require_prompts(train_dataset, "train_dataset", collator)
        episodes_per_epoch = checks.derive_sizes(args, train_dataset)
        self.stop_token_id = processing_class.eos_token_id if args.stop_token == "eos" else args.stop_token_id
        self.stop_tokens = checks.stop_tokens(args, processing_class, model, holds_chats(train_dataset))
        self.router_aux_loss_coef = router_coefficient(model, args.router_aux_loss_coef)
        self.rewards = checks.rewards(reward_model, reward_funcs, reward_processing_classes, args, processing_class)
        checks.check_critic(args, optimizers[0], value_model, self.reward_model)
        callbacks = checks.with_guard(callbacks or [], args, self.rewards)

        self._take_roles(model, ref_model, value_model, peft_config, args)
        if args.torch_compile and (obstacle := why_layers_cannot_compile(args, self.policy_model)):
            raise UserError(f"PPO cannot combine `torch_compile` with {obstacle}. Turn one of them off.")
        self._center_reward_models(reference_dataset, processing_class, args)
        self.value_model = roles.prepare_critic(value_model, self.policy_model, self.reward_model, args)
        if self.value_model is not None:
            widen_trained(self.value_model)
            require_vocabulary(self.value_model, "value_model", processing_class)
        if optimizers[0] is not None:
            checks.require_held(optimizers[0], self.policy_model, self.value_model)

        super().__init__(
            sampler,
            args=args,
            data_collator=collator,
            train_dataset=EpisodeStream(train_dataset, args) if is_streamed(train_dataset) else train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
        )
        self.callback_handler.callbacks.insert(0, EpisodeClock(episodes_per_epoch))

    @property
    def reward_model(self) -> Any:
        """The first that has a positive weight and reads the policy's tokens, if any. The critic can start as it."""
        return self._lead_reward and self._lead_reward.model

    @reward_model.setter
    def reward_model(self, model: nn.Module) -> None:
        if self._lead_reward is None:
            raise UserError("This trainer has no reward model to replace. Change `trainer.rewards`.")
        self._lead_reward.model = model

    def _take_roles(self, model: Any, ref_model: Any, value_model: Any, peft_config: Any, args: PPOConfig) -> None:
        others = {"ref_model": ref_model, "reward_model": self.reward_model, "value_model": value_model}
        given = [ref_model, value_model, *(reward.model for reward in self._model_rewards)]
        for role in (role for role in (model, *given) if isinstance(role, nn.Module)):
            unshard(role)
            keep_4bit_trainable(role)
        self.policy_model = roles.prepare_policy(model, peft_config, args)
        roles.require_fit_for_engine(self.policy_model, given, args)
        self.ref_model = roles.prepare_reference(ref_model, self.policy_model, args)
        is_rounded_again = engine_of(args) and half_precision(args)
        if widen_trained(self.policy_model) and self.ref_model is not None and not is_rounded_again:
            computing_in_fp32(self.ref_model)  # in another precision it would not start at a KL of 0
        roles.share_frozen_weights(self.policy_model, others)

    def _center_reward_models(self, reference_dataset: Any, tokenizer: Any, args: PPOConfig) -> None:
        if reference_dataset is not None:
            if not self._model_rewards:
                raise UserError("`reference_dataset` centres reward models, and there is none. Leave it out.")
            references = reference_episodes(reference_dataset, tokenizer)
            title = None if args.disable_tqdm else "Centring"
            for reward in self._model_rewards:
                with nullcontext() if was_placed_on_loading(reward.model) else visiting(reward.model, args.device):
                    center_scores(reward.model, reward.inputs(references), args.max_tokens_per_pass, title)

    def training_step(self, model: nn.Module, inputs: dict[str, Any], num_items_in_batch: Any = None) -> Tensor:
        tables, step = self.args.num_sample_generations, self.state.global_step
        if tables and self.accelerator.sync_gradients and step % max(self.args.num_total_batches // tables, 1) == 0:
            self.generate_completions(sampling=True)
        return super().training_step(model, inputs, num_items_in_batch)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        raise UserError("PPO has no labels to predict. Use `evaluate()` or `generate_completions()`.")

    def _evaluation_rollout(self, dataset: Any, count: int, temperature: float) -> Rollout:
        """Answer a dataset's first prompts with the same random numbers each time, so that a change is the policy's."""
        require_prompts(dataset, "eval_dataset", self.data_collator)
        dataset = list(islice(dataset, count)) if is_streamed(dataset) else dataset
        count = min(count, len(dataset))
        noise = draw_noise(count, self.args.response_length, [self.args.seed, 0, 2])

        def answer(policy: nn.Module, rows: range) -> list[Rollout]:
            prompts = read_prompts(dataset, rows, self.data_collator, self.processing_class.pad_token_id)
            responses = self._sample(self._sampler_of(policy), prompts, noise[rows.start : rows.stop], temperature)
            if temperature != self.args.logit_divisor:  # KL is taken at the temperature of training
                responses = [response._replace(logprobs=()) for response in responses]
            return [self._score(policy, prompts, responses, [as_row(dataset[row]) for row in rows])]

        with self.whole(self.policy_model) as policy:
            return self._joined(across_processes(partial(answer, policy), count))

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
            show_samples(pd.DataFrame(samples), self.args, self.state.global_step, self.callback_handler.callbacks)
