"""PPO inside `Trainer`: construction, data order, optimizer, logs and checkpoints. The algorithm is in trainer.py."""

import logging
import time
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from trl_tldr.errors import UserError
from trl_tldr.models.compute.forward import SCORE_OFFSET
from trl_tldr.models.devices import placed, visiting, was_placed_on_loading
from trl_tldr.models.generation.native import NativeSampler
from trl_tldr.models.generation.sampler import Sampler
from trl_tldr.models.inspection import bare
from trl_tldr.models.scoring import center_scores
from trl_tldr.models.weights.loading import load_policy, load_reward_model, load_weights, save_weights
from trl_tldr.models.weights.quantization import keep_4bit_trainable
from trl_tldr.models.weights.roles import held_for_autocast
from trl_tldr.models.weights.sharding import unshard
from trl_tldr.trainers.common import CommonTrainer, as_config, memory_of
from trl_tldr.trainers.engines import half_precision
from trl_tldr.trainers.passes import why_layers_cannot_compile
from trl_tldr.trainers.ppo import checks, roles
from trl_tldr.trainers.ppo.config import PPOConfig
from trl_tldr.trainers.ppo.controls import Controls
from trl_tldr.trainers.ppo.doubts import Doubts
from trl_tldr.trainers.ppo.guard import healthy_checkpoint, saved_steps, stopping_alarm
from trl_tldr.trainers.ppo.prompts import KeepingRows, PromptCollator, is_streamed, require_prompts
from trl_tldr.trainers.ppo.reporting import EpisodeClock
from trl_tldr.trainers.ppo.reward_sources import read_rewards
from trl_tldr.trainers.ppo.rewards import ModelReward, RewardLog
from trl_tldr.trainers.ppo.rollout import Rollout
from trl_tldr.trainers.references import reference_sequences, reference_texts
from trl_tldr.trainers.samplers import EpisodeSampler, EpisodeStream

logger = logging.getLogger(__name__)

CRITIC_FOLDER = "critic"


class PPOBase(CommonTrainer):
    args: PPOConfig
    model: Any
    control: Any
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
    ) -> None:
        checks.refuse_value_head_wrappers(
            model=model, ref_model=ref_model, reward_model=reward_model, value_model=value_model
        )
        model, ref_model = (load_policy(given) if isinstance(given, str) else given for given in (model, ref_model))
        value_model = load_reward_model(value_model) if isinstance(value_model, str) else value_model
        args = as_config(PPOConfig, args, model, "PPO")
        collator = data_collator or PromptCollator.for_tokenizer(processing_class)
        require_prompts(train_dataset, "train_dataset", collator)
        episodes_per_epoch = checks.derive_sizes(args, train_dataset)
        self.stop_token_id = processing_class.eos_token_id if args.stop_token == "eos" else args.stop_token_id
        self.stop_tokens = checks.stop_tokens(args, processing_class, model)
        self.rewards = read_rewards(reward_model, reward_funcs, reward_processing_classes, args, processing_class)
        checks.check_optimizer(args, optimizers[0], critic_is_given=value_model not in (None, self.reward_model))
        callbacks = checks.with_guard(callbacks or [], args, self.rewards)

        self._take_roles(model, ref_model, value_model, peft_config, args)
        if args.torch_compile and (obstacle := why_layers_cannot_compile(args, self.policy_model)):
            raise UserError(f"PPO cannot combine `torch_compile` with {obstacle}. Turn one of them off.")
        self._center_reward_models(reference_dataset, processing_class, args)
        self.value_model = roles.prepare_critic(value_model, self.policy_model, self.reward_model, args)
        roles.widen_fp16(self.value_model)
        roles.require_vocabulary(self.value_model, "value_model", processing_class)
        if optimizers[0] is not None:
            checks.require_held(optimizers[0], self.policy_model, self.value_model)

        use_cache = getattr(self.policy_model.config, "use_cache", True)
        super().__init__(
            model=roles.PolicyAndCritic(self.policy_model, self.value_model),
            args=args,
            data_collator=collator,
            train_dataset=EpisodeStream(train_dataset, args) if is_streamed(train_dataset) else train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
        )
        self._place_roles()
        self.policy_model.config.use_cache = use_cache  # `Trainer` turns it off, and the saved policy would keep that
        self._apply_common_details(self.model)
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._samplers: dict[nn.Module, Sampler] = {}
        self.state.episode = 0
        self._doubts = Doubts(args, has_functions=len(self._model_rewards) < len(self.rewards))
        self.callback_handler.callbacks.insert(0, EpisodeClock(episodes_per_epoch))

    @property
    def _model_rewards(self) -> list[ModelReward]:
        return [reward for reward in self.rewards if isinstance(reward, ModelReward)]

    @property
    def _lead_reward(self) -> ModelReward | None:
        return next((reward for reward in self._model_rewards if reward.weight > 0 and reward.reader is None), None)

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
        if roles.widen_fp16(self.policy_model) and ref_model is not None:
            ref_model.float()  # in another precision it would not start at a KL of 0
        self.ref_model = roles.prepare_reference(ref_model, self.policy_model, args)
        roles.share_frozen_weights(self.policy_model, others)

    def _place_roles(self) -> None:
        self.model.syncs_once = not self._has_engine
        for trained in (self.policy_model, self.value_model):
            self.allow_whole(trained)
        self.ref_model = self._held(self.ref_model)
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
        return [self.policy_model, self.value_model]

    @property
    def _frozen_models(self) -> list[nn.Module]:
        return [self.ref_model, *(reward.model for reward in self._model_rewards)]

    def _sampler_of(self, policy: nn.Module) -> Sampler:
        if policy not in self._samplers:
            args = self.args
            limits = args.local_rollout_forward_batch_size, args.max_tokens_per_pass, args.max_cache_tokens
            self._samplers[policy] = NativeSampler(policy, *limits)
        return self._samplers[policy]

    def _at_hand(self, frozen: nn.Module) -> AbstractContextManager[None]:
        return visiting(frozen, self.args.device) if self.args.offload_frozen_models else nullcontext()

    @property
    def _published_model(self) -> nn.Module:
        return self.policy_model

    def _center_reward_models(self, reference_dataset: Any, tokenizer: Any, args: PPOConfig) -> None:
        if reference_dataset is not None:
            if not self._model_rewards:
                raise UserError("`reference_dataset` centres reward models, and there is none. Leave it out.")
            references = reference_sequences(reference_dataset, tokenizer)
            title = None if args.disable_tqdm else "Centring"
            for reward in self._model_rewards:
                inputs = references
                if reward.reader is not None:
                    texts = reference_texts(reference_dataset, references, tokenizer, reward.reader.reads_chats)
                    inputs = reward.encode(texts, RewardLog())
                with nullcontext() if was_placed_on_loading(reward.model) else visiting(reward.model, args.device):
                    center_scores(reward.model, inputs, args.max_tokens_per_pass, title)
        elif args.missing_eos_score is not None and any(
            reward.weight and not hasattr(bare(reward.model).config, SCORE_OFFSET) for reward in self._model_rewards
        ):
            logger.warning(
                "The reward model has not been centred, so a `missing_eos_score` of %s may be no penalty at all. Pass "
                "`reference_dataset` to centre it.",
                args.missing_eos_score,
            )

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

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        is_new = self.optimizer is None
        optimizer = super().create_optimizer(*args, **kwargs)
        if is_new and self.args.critic_learning_rate is not None:
            critic = set(self.value_model.parameters())
            for group in list(optimizer.param_groups):
                moved = [parameter for parameter in group["params"] if parameter in critic]
                group["params"] = [parameter for parameter in group["params"] if parameter not in critic]
                optimizer.add_param_group(group | {"params": moved, "lr": self.args.critic_learning_rate})
        return optimizer

    def train(self, *args: Any, **kwargs: Any) -> Any:
        # The rollout count is `Trainer`'s step count for this run only, so that the config can be used again.
        stated_steps, self.args.max_steps = self.args.max_steps, self.args.num_total_batches
        self._started, self._episodes_sampled = time.monotonic(), 0
        try:
            output = super().train(*args, **kwargs)
        finally:
            self.args.max_steps = stated_steps
        if (alarm := stopping_alarm(self.state)) is not None:
            self.state.best_model_checkpoint = str(healthy_checkpoint(self.args.output_dir, self.state, alarm))
            self._load_best_model()
            logger.warning("The guard stopped training. The policy is that of %s.", self.state.best_model_checkpoint)
        return output

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        if stopping_alarm(self.state) is None:  # else this save could rotate the healthy checkpoint away
            saved_steps(self.state).append(self.state.global_step)
            super()._save_checkpoint(*args, **kwargs)

    @property
    def _controls(self) -> Controls:
        return Controls(self.args, memory_of(self.state, "controls"))

    def _show_callbacks(self, rollout: Rollout) -> dict[str, float]:
        """Call `on_rollout` on the callbacks that have it, and return the figures that they want logged."""
        figures: dict[str, float] = {}
        for callback in self.callback_handler.callbacks:
            if hasattr(callback, "on_rollout"):
                figures |= (
                    callback.on_rollout(self.args, self.state, self.control, rollout, self.processing_class) or {}
                )
        return figures

    def _record(self, metrics: dict[str, float]) -> None:
        self._episodes_sampled += self.args.batch_size
        for name, value in metrics.items():
            self._metrics[name].append(value)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        raise UserError("PPO has no labels to predict. Use `evaluate()` or `generate_completions()`.")

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._metrics:
            logs.update({name: fmean(values) for name, values in self._metrics.items()})
            per_second = int(self._episodes_sampled / (time.monotonic() - self._started))
            logs.update(lr=logs["learning_rate"], episode=self.state.episode, eps=per_second)
            self._metrics.clear()
        super().log(logs, start_time)

    def _save(self, output_dir: str | None = None, state_dict: dict[str, Tensor] | None = None) -> None:
        """Write the policy as a plain model or adapter, and the critic in a folder inside it."""
        both, self.model = self.model, self.policy_model
        try:
            super()._save(output_dir, _part_of(state_dict, "policy."))
        finally:
            self.model = both
        if self.args.should_save:
            folder = Path(output_dir or self.args.output_dir) / CRITIC_FOLDER
            save_weights(self.value_model, folder, _part_of(state_dict, "value_model."))

    def _restore_weights(self, checkpoint: Path) -> bool:
        if not (checkpoint / CRITIC_FOLDER).is_dir():
            raise UserError(f"'{checkpoint}' holds no critic, so PPO cannot resume from it. Load it as the policy.")
        load_weights(self.policy_model, checkpoint)
        load_weights(self.value_model, checkpoint / CRITIC_FOLDER)
        return True


def _part_of(weights: dict[str, Tensor] | None, prefix: str) -> dict[str, Tensor] | None:
    return weights and {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}
