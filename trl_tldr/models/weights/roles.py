"""Further roles, made from the models at hand: a frozen reference, a critic, a scorer. They share what never trains."""

import copy
import operator
from typing import Any

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from trl_tldr.models.devices import was_placed_on_loading
from trl_tldr.models.inspection import backbone_of, unwrap_model
from trl_tldr.models.weights.score_heads import scorer_over


def frozen_reference(policy: nn.Module, adapter: str | None = None, share: bool = True) -> nn.Module:
    """The policy as it is now, or with another of its adapters active. With `share`, frozen weights are not copied."""
    reference = copy_sharing(policy, [weight for weight in policy.parameters() if share and not weight.requires_grad])
    if adapter is not None:
        reference.set_adapter(adapter)
    return reference.requires_grad_(False).eval()


def held_for_autocast(frozen: nn.Module, dtype: torch.dtype, device: torch.device, trained: nn.Module | None) -> Any:
    """A copy of a frozen model whose matrices are already as autocast would round them in every product.

    Norms and embeddings stay as they are, so the results do too. So does whatever it shares with `trained`.
    """
    if was_placed_on_loading(frozen) or (device.type, dtype) == ("cpu", torch.float16):  # accelerate leaves that off
        return frozen
    shared = set(trained.parameters() if trained is not None else ()).intersection(frozen.parameters())
    tables = {
        layer.weight for layer in frozen.modules() if isinstance(layer, nn.Embedding)
    }  # a head may be tied to one
    layers = (
        layer
        for name, layer in frozen.named_modules()
        if type(layer) in (nn.Linear, Conv1D) and not {"lora_A", "lora_B", "score"} & {*name.split(".")}
    )
    wide = {layer.weight for layer in layers if layer.weight.dtype == torch.float32} - shared - tables
    if not wide:
        return frozen
    rounded = {id(weight): nn.Parameter(weight.detach().to(dtype), requires_grad=False) for weight in wide}
    held = copy_sharing(frozen, [getattr(unwrap_model(frozen), "config", None), *shared], rounded)
    held.forward = torch.autocast(device.type, dtype)(held.forward)  # for a callback that calls it
    return held


def critic_from_reward_model(reward_model: nn.Module) -> nn.Module:
    """A trainable copy, head included. Of a peft model, only the adapter is copied and trained."""
    if not isinstance(reward_model, PeftModel):
        return copy_sharing(reward_model, shared=[]).requires_grad_(True)
    adapter = reward_model.active_adapter
    base = [parameter for name, parameter in reward_model.named_parameters() if adapter not in name.split(".")]
    critic = copy_sharing(reward_model, shared=base)
    critic.set_adapter(adapter)
    return critic


def critic_from_policy(policy: nn.Module) -> nn.Module:
    """A copy of the policy's backbone under a head that starts at zero."""
    with torch.random.fork_rng([]):
        critic = scorer_over(copy_sharing(unwrap_model(policy), shared=[])).requires_grad_(True)
    nn.init.zeros_(critic.score.to(next(critic.parameters()).dtype).weight)
    return critic


def share_backbone(model: nn.Module, owner: nn.Module) -> bool:
    """If two models are adapters over equal frozen weights, let the first use the second's. Returns whether it does."""
    ours, theirs = _base_layers(model), _base_layers(owner)
    if not ours or ours.keys() != theirs.keys() or not all(_equal(ours[name], theirs[name]) for name in ours):
        return False
    for name, layer in ours.items():
        for key, weight in theirs[name].named_parameters(recurse=False):
            setattr(layer, key, weight)
        vars(layer).update({key: value for key, value in vars(theirs[name]).items() if key in ("state", "quant_state")})
    return True


def _base_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The backbone's layers that hold weights, adapters left out, by the names they had before peft wrapped them."""
    if not isinstance(model, PeftModel):
        return {}
    return {
        name.replace(".base_layer", "").replace(".original_module", ""): layer
        for name, layer in backbone_of(model).named_modules()
        if list(layer.parameters(recurse=False)) and model.peft_config.keys().isdisjoint(name.split("."))
    }


def _equal(first: nn.Module, second: nn.Module) -> bool:
    if any(weight.requires_grad for layer in (first, second) for weight in layer.parameters(recurse=False)):
        return False
    if all(map(operator.is_, first.parameters(), second.parameters())):
        return True
    ours, theirs = first.state_dict(), second.state_dict()  # these hold a quantised weight's scales too
    return ours.keys() == theirs.keys() and all(
        (ours[key].dtype, ours[key].device) == (theirs[key].dtype, theirs[key].device)
        and torch.equal(ours[key], theirs[key])
        for key in ours
    )


def copy_sharing(model: nn.Module, shared: list[Any], replaced: dict[int, Any] | None = None) -> Any:
    """A module tree of its own, so that no role has to switch adapters between a forward and a backward pass.

    Args:
        shared: Parameters and other parts that the copy keeps.
        replaced: By the `id` of a part, what takes its place in the copy.
    """
    memo = {id(part): part for part in shared} | (replaced or {})
    for module in model.modules():
        # An 8-bit layer's weights live in its `state` after the first call.
        if type(getattr(module, "state", None)).__name__ == "MatmulLtState":
            memo[id(module.state)] = module.state
        if (scales := vars(module).get("quant_state")) is not None:
            memo[id(scales)] = scales
        # With `ensure_weight_tying`, peft keeps views of the embeddings' adapter, which torch refuses to copy.
        if isinstance(module, BaseTunerLayer) and (views := getattr(module, "kwargs", {}).get("tied_adapter")):
            memo[id(views)] = views
    clone = copy.deepcopy(model, memo)
    for module in clone.modules():
        # TRL's trainers and accelerate replace `forward` with closures, which would go on calling the original.
        if not hasattr(module, "_hf_hook"):
            vars(module).pop("forward", None)
            vars(module).pop("_original_forward", None)
    return clone
