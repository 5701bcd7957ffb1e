"""Refusing, by name and before any training, a model that the passes here would get wrong."""

from typing import Any

import torch
from torch import Tensor, nn

from trl_tldr.errors import UserError
from trl_tldr.models.compute.checks import Mismatch, noise_like, run_check
from trl_tldr.models.compute.forward import head_outputs, logits_at
from trl_tldr.models.compute.layers import layer_options
from trl_tldr.models.compute.layout import lay_out
from trl_tldr.models.compute.routes import probe_tokens
from trl_tldr.models.inspection import backbone_of, evaluation_mode, once_per_model, unwrap_model
from trl_tldr.models.sequences import Sequences
from trl_tldr.models.sharding import is_sharded

LEAK = 1e-4  # of the gradient that reaches the tokens which an output may depend on


def require_supported(model: nn.Module) -> None:
    """For a language model, or a decoder under a `score` head."""
    inner = unwrap_model(model)
    is_off_device = is_sharded(model) or any(weight.is_meta for weight in model.parameters())
    if hasattr(inner, "get_input_embeddings") and not is_off_device and (fault := _fault(inner)):
        raise UserError(f"{type(inner).__name__} ({inner.config.model_type}) is not supported: {fault}.")


@once_per_model
def _fault(model: Any) -> str | None:
    return run_check(model, lambda: _check_causal(model))


def _check_causal(model: Any) -> None:
    """By gradients, which are exactly zero where nothing is seen, in any precision."""
    words, embedded = probe_tokens(model).tolist(), list[Tensor]()
    layout = lay_out(Sequences.of([words[:3], words[6:8]], [words[3:6], words[8:10]]), None, model.device)

    def watch(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        if output.shape[:2] != layout.inputs["input_ids"].shape:
            return output
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with evaluation_mode(model), torch.enable_grad(), layer_options([model], compiler=None):  # noqa: SIM117
        with model.get_input_embeddings().register_forward_hook(watch):
            if hasattr(model, "score"):
                states = backbone_of(model)(**layout.inputs).last_hidden_state[0, 2]
                head_outputs(model, states)  # it must fit them. A new critic's is zero, so it would hide a leak
            else:
                states = logits_at(model, layout, layout.token_indices[:1, 0])
    if not embedded:
        raise Mismatch("it does not embed its tokens one by one")
    reach = torch.autograd.grad(states, embedded[0], noise_like(states))[0].float().abs().flatten(2).sum(2)
    if reach[0, 3:].sum() + reach[1].sum() > LEAK * reach[0, :3].sum():
        raise Mismatch("a token's output depends on later tokens, so it is no causal language model")
