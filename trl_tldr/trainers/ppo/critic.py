"""The critic's learning rate, and its place in a checkpoint."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trl_tldr.errors import UserError
from trl_tldr.models.weights.loading import load_weights

CRITIC_FOLDER = "critic"


def give_own_learning_rate(optimizer: Any, critic: nn.Module, learning_rate: float) -> None:
    own = set(critic.parameters())
    for group in list(optimizer.param_groups):
        moved = [parameter for parameter in group["params"] if parameter in own]
        group["params"] = [parameter for parameter in group["params"] if parameter not in own]
        optimizer.add_param_group(group | {"params": moved, "lr": learning_rate})


def load_policy_and_critic(policy: nn.Module, critic: nn.Module | None, checkpoint: Path) -> None:
    is_saved = (checkpoint / CRITIC_FOLDER).is_dir()
    if is_saved != (critic is not None):
        raise UserError(
            f"'{checkpoint}' holds {'a' if is_saved else 'no'} critic, unlike this run, which so cannot resume "
            "from it. Load it as the policy."
        )
    load_weights(policy, checkpoint)
    if critic is not None:
        load_weights(critic, checkpoint / CRITIC_FOLDER)


def weights_under(prefix: str, weights: dict[str, Tensor] | None) -> dict[str, Tensor] | None:
    """One model's part of the joint state dict, if there is one."""
    return weights and {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}
