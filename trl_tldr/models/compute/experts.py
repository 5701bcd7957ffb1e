"""The auxiliary loss that keeps a mixture of experts balanced."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from trl_tldr.errors import UserError
from trl_tldr.models.compute.layers import layer_options, options_of
from trl_tldr.models.inspection import unwrap_model


def router_coefficient(model: nn.Module, given: float | None = None) -> float:
    """The weight of that loss: the one given, or else the model's own. 0 if it has no router."""
    config = unwrap_model(model).config.get_text_config()
    if not hasattr(config, "output_router_logits"):
        if given:
            raise UserError(
                f"`router_aux_loss_coef` is set, but {type(unwrap_model(model)).__name__} has no router that reports."
            )
        return 0.0
    return (getattr(config, "router_aux_loss_coef", None) or 0.0) if given is None else given


@contextmanager
def router_losses(model: nn.Module) -> Iterator[list[Tensor]]:
    """Gives a list, which after a pass of the model holds its auxiliary loss, if the trainer has asked for that."""
    losses: list[Tensor] = []

    def keep(_: nn.Module, __: Any, output: Any) -> None:
        losses[:] = [loss] if isinstance(loss := getattr(output, "aux_loss", None), Tensor) else []

    if not options_of(model).balances_experts:
        yield losses
        return
    with layer_options([model], reports_router=True), model.register_forward_hook(keep):
        yield losses
