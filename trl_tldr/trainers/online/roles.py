"""The policy, the reference and the critic, checked and completed from what the caller gave."""

import logging
from typing import Any, Literal

import torch
from peft import PeftModel, get_peft_model
from torch import Tensor, nn

from trl_tldr.errors import UserError
from trl_tldr.models.compute.experts import router_losses
from trl_tldr.models.compute.forward import SCORE_OFFSET, score_offset, token_stats, token_values
from trl_tldr.models.inspection import bare, has_virtual_tokens
from trl_tldr.models.sequences import Sequences
from trl_tldr.models.weights.adapters import critic_under_adapter
from trl_tldr.models.weights.quantization import quantization_of
from trl_tldr.models.weights.roles import critic_from_policy, critic_from_reward_model, frozen_reference, share_backbone
from trl_tldr.rewards.checks import require_scorer
from trl_tldr.trainers.engines import engine_of
from trl_tldr.trainers.online.config import OnlineConfig

logger = logging.getLogger(__name__)


class PolicyAndCritic(nn.Module):
    """The trained models as one, for one optimizer and one gradient synchronisation. There may be no critic."""

    def __init__(self, policy: Any, value_model: Any) -> None:
        super().__init__()
        self.policy, self.value_model, self.config = policy, value_model, policy.config
        layers = (getattr(part, "_no_split_modules", None) or () for part in self.children())
        self._no_split_modules = sorted(set().union(*layers))  # what FSDP shards by
        self.syncs_once = True  # as DDP does, in a step's last backward pass. An engine syncs in each

    def forward(self, role: Literal["policy", "critic"], sequences: Sequences, width: int, divisor: float = 1.0) -> Any:
        """The policy's `TokenStats` and router losses, or the critic's values. DDP would move a tensor argument."""
        if role == "critic":
            return response_values(self.value_model, sequences, width)
        with router_losses(self.policy) as losses:
            stats = token_stats(self.policy, sequences, sequences.mask(width), divisor)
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


def response_values(critic: nn.Module, sequences: Sequences, width: int) -> Tensor:
    """(episodes, width) the critic's output before each response token, and then at the last one."""
    values = token_values(critic, sequences)
    return nn.functional.pad(values, (0, width - values.shape[1]))  # a negative amount cuts


def prepare_policy(model: Any, peft_config: Any, args: OnlineConfig) -> Any:
    if peft_config is not None:
        if isinstance(model, PeftModel):
            raise UserError("`model` already has an adapter, and `peft_config` asks for another. Give only one.")
        model = get_peft_model(model, peft_config)
    for field in ("model_adapter_name", "ref_adapter_name"):
        if (name := getattr(args, field)) is not None and name not in getattr(model, "peft_config", ()):
            raise UserError(f"`{field}` is {name!r}, but the policy has no adapter of that name.")
    if args.model_adapter_name is not None:
        model.set_adapter(args.model_adapter_name)
    if has_virtual_tokens(model):
        raise UserError("PPO does not support prompt tuning. Use LoRA.")
    _require_trainable(model, "model")
    return model


def prepare_reference(ref_model: Any, policy: Any, args: OnlineConfig) -> Any:
    if ref_model is None and not args.needs_reference:
        return None
    if ref_model is None:
        moves_apart = args.offload_frozen_models or ((engine := engine_of(args)) is not None and engine.shards_weights)
        return frozen_reference(policy, args.ref_adapter_name, share=not moves_apart)
    if args.ref_adapter_name is not None:
        raise UserError("Both `ref_model` and `ref_adapter_name` name the reference. Give only one.")
    if bare(ref_model) is bare(policy):
        raise UserError("`ref_model` is the policy itself, so it would train too. Pass `ref_model=None` for a copy.")
    return ref_model.eval()


def prepare_critic(value_model: Any, policy: Any, reward_model: Any, args: OnlineConfig) -> Any:
    """`reward_model` is None if no reward is a model that reads the policy's tokens."""
    if not args.has_critic:
        return None
    if args.value_init == "policy" and value_model is not None:
        raise UserError("`value_init='policy'` makes a new critic, so it needs `value_model=None`.")
    if args.value_init == "reward" and reward_model is None:
        start = "the policy" if value_model is None else "`value_model`"
        logger.warning("No reward model reads the policy's tokens, so the critic starts as %s, not as one.", start)
    if args.value_init == "policy" or (value_model is None and reward_model is None):
        return critic_under_adapter(policy) if isinstance(policy, PeftModel) else critic_from_policy(policy)
    if value_model is None or value_model is reward_model:
        if quantization_of(reward_model) and not isinstance(reward_model, PeftModel):
            raise UserError("A copy of a quantised `reward_model` cannot train. Load it with `Backbone.reward_model`.")
        return critic_from_reward_model(reward_model)
    require_scorer(value_model, "value_model")
    _require_trainable(value_model, "value_model")
    if args.value_init == "reward" and reward_model is not None:
        weights = reward_model.state_dict()
        if {k: v.shape for k, v in weights.items()} != {k: v.shape for k, v in value_model.state_dict().items()}:
            raise UserError(
                "`value_init='reward'` cannot copy the reward model into a `value_model` of another shape. Pass "
                "`value_model=None` for a copy, or `value_init=None` to keep yours as it is."
            )
        value_model.load_state_dict(weights)
        setattr(bare(value_model).config, SCORE_OFFSET, score_offset(reward_model))
    return value_model


def share_frozen_weights(policy: Any, others: dict[str, Any]) -> None:
    """Of adapters over equal backbones, keep one backbone."""
    for name, model in others.items() if isinstance(policy, PeftModel) else ():
        if model is not None and not share_backbone(model, policy):
            logger.warning("`%s` is not an adapter over the policy's frozen backbone, so it is held separately.", name)


def require_fit_for_engine(policy: Any, others: list[Any], args: OnlineConfig) -> None:
    models = [model for model in (policy, *others) if isinstance(model, nn.Module)]
    if any(isinstance(model, PeftModel) or quantization_of(model) for model in models):
        require_room_for_adapters(args)


def require_room_for_adapters(args: OnlineConfig) -> None:
    if (engine := engine_of(args)) is not None and engine.shards_weights:
        raise UserError(
            f"PPO cannot run adapters or quantised weights under {engine.name}: the frozen roles need the whole "
            "backbone, which it would shard. Use DDP or ZeRO-2."
        )
    if args.offload_frozen_models:
        raise UserError("`offload_frozen_models` cannot move a shared or quantised backbone. Turn it off.")


def _require_trainable(model: nn.Module, name: str) -> None:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise UserError(f"`{name}` has no trainable weights. If it is an adapter, load it with `is_trainable=True`.")
