"""PPO's further roles, made from the models at hand: a frozen reference and a critic."""

import copy
from typing import Any

from peft import PeftModel
from torch import nn
from transformers import AutoModelForSequenceClassification

from trl_tldr.models.inspection import backbone, bare


def frozen_reference(policy: nn.Module, adapter: str | None = None) -> nn.Module:
    """The policy as it is now, or with another of its adapters active. Weights that never train are not copied."""
    reference = _copy(policy, shared=[parameter for parameter in policy.parameters() if not parameter.requires_grad])
    if adapter is not None:
        reference.set_adapter(adapter)
    return reference.requires_grad_(False).eval()


def critic_from_reward_model(reward_model: nn.Module) -> nn.Module:
    """A trainable copy, head included. Of a peft model, only the adapter is copied and trained."""
    if not isinstance(reward_model, PeftModel):
        return _copy(reward_model, shared=[]).requires_grad_(True)
    adapter = reward_model.active_adapter
    base = [parameter for name, parameter in reward_model.named_parameters() if adapter not in name.split(".")]
    critic = _copy(reward_model, shared=base)
    critic.set_adapter(adapter)
    return critic


def critic_from_policy(policy: nn.Module) -> nn.Module:
    """A copy of the policy's backbone under a head that starts at zero."""
    config = copy.deepcopy(bare(policy).config)
    config.num_labels = 1
    critic = AutoModelForSequenceClassification.from_config(config)
    backbone(critic).load_state_dict(backbone(policy).state_dict())
    nn.init.zeros_(critic.score.weight)
    return critic


def _copy(model: nn.Module, shared: list[nn.Parameter]) -> Any:
    """A module tree of its own, so that no role has to switch adapters between a forward and a backward pass."""
    memo: dict[int, Any] = {id(parameter): parameter for parameter in shared}
    for module in model.modules():
        # An 8-bit layer's weights live in its `state` after the first call.
        if type(getattr(module, "state", None)).__name__ == "MatmulLtState":
            memo[id(module.state)] = module.state
    clone = copy.deepcopy(model, memo)
    for module in clone.modules():
        # TRL's trainers and accelerate replace `forward` with closures, which would go on calling the original.
        if not hasattr(module, "_hf_hook"):
            vars(module).pop("forward", None)
            vars(module).pop("_original_forward", None)
    return clone
