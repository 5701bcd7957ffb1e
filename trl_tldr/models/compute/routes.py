"""Which way a model's passes go: packed for FlashAttention, packed in blocks, or plain and padded."""

import copy
import inspect
import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModel

from trl_tldr.errors import UserError, is_out_of_memory
from trl_tldr.models.compute.attention import KEYWORD, AttentionParams, attending
from trl_tldr.models.compute.blocks import additive, by_blocks, by_matrices
from trl_tldr.models.compute.checks import Mismatch, is_verified, noise_like, perturb, require_same
from trl_tldr.models.compute.flash import by_flash, why_no_flash
from trl_tldr.models.compute.layers import layer_options, options_of, running_layers
from trl_tldr.models.compute.layout import Kernel, lay_out, packing_of
from trl_tldr.models.compute.shortcuts import probing, running_for
from trl_tldr.models.inspection import (
    COMPUTES_IN,
    backbone_of,
    computes_in,
    evaluation_mode,
    first_position,
    has_dropout,
    is_decoder,
    once_per_model,
)
from trl_tldr.models.sequences import Sequences
from trl_tldr.models.sharding import is_sharded, loading_unsharded

logger = logging.getLogger(__name__)

PACK_VARIABLE = "TRL_TLDR_PACK"
FLASH, BLOCKS = "flash attention", "attention by blocks"
KERNELS: dict[str, Kernel] = {FLASH: by_flash, BLOCKS: by_blocks}
# Two completions that share a prompt, and one that does not. The numbers index a few tokens of the model's.
PROBE = Sequences.of([range(5), range(5), range(5, 9)], [range(9, 12), range(12, 14), range(14, 16)])


class AttentionSpec(NamedTuple):
    """One use of attention in a model's forward pass."""

    heads: int
    key_heads: int
    key_width: int
    value_width: int
    params: AttentionParams


def kernel_for(model: nn.Module) -> Kernel | None:
    """The fastest kernel that is right for this model, here and now. None is the plain padded pass."""
    backbone = backbone_of(model)
    if (reason := why_not_packed(model)) is not None:
        if vars(backbone).get("_reported_plain_pass") != reason:
            backbone._reported_plain_pass = reason
            level = logging.WARNING if is_decoder(model) else logging.DEBUG  # an encoder has nothing to share
            logger.log(
                level, "%s runs the plain padded pass, without sharing prompts: %s.", type(backbone).__name__, reason
            )
        return None
    if not why_not_flash(_runnable(model), *computes_in(model)) and is_kernel_verified(model, FLASH):
        return by_flash
    return by_blocks if is_kernel_verified(model, BLOCKS) else None


def is_kernel_verified(model: nn.Module, name: str) -> bool:
    setting = computes_in(model)
    return is_verified(
        backbone_of(model), name, setting, lambda: _check_kernel(_runnable(model), KERNELS[name], *setting)
    )


def _runnable(model: nn.Module) -> Any:
    return _in_miniature(backbone_of(model)) if is_sharded(model) else backbone_of(model)


def why_not_packed(model: nn.Module) -> str | None:
    """A packed row is exact only if attention and the position ids alone decide what a token sees."""
    backbone, choice = backbone_of(model), os.environ.get(PACK_VARIABLE, "")
    if choice not in ("", "0", "1"):
        raise UserError(f"{PACK_VARIABLE} is {choice!r}, but must be 1, 0 or unset.")
    if choice == "0":
        return f"{PACK_VARIABLE} is 0"
    if (options := options_of(backbone)).reports_router or (options.balances_experts and backbone.training):
        return "the router's auxiliary loss is taken over whole rows, unless `router_aux_loss_coef` is 0"
    if (reason := unfit_architecture(backbone)) is not None or not backbone.training:
        return reason
    if has_dropout(backbone):
        return "dropout is on, and every completion should draw its own"
    return "NEFTune scales its noise by a row's length" if hasattr(_table(backbone), "neftune_noise_alpha") else None


def why_not_flash(backbone: Any, device: torch.device, dtype: torch.dtype) -> str | None:
    reasons = (
        why_no_flash(device, dtype, spec.key_width, spec.value_width, spec.params)
        for spec in set(attention_specs(backbone))
    )
    return (
        next(filter(None, reasons), None) if attention_specs(backbone) else "the model's attention cannot be replaced"
    )


@once_per_model
def attention_specs(backbone: Any) -> list[AttentionSpec]:
    """Found by running one token. If that fails there are none, and the check of a kernel will name the cause."""
    specs = []

    def note(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        specs.append(AttentionSpec(query.shape[1], key.shape[1], key.shape[2], value.shape[2], params))
        return query.new_zeros(*query.shape[:2], value.shape[2])

    with probing(backbone) as token, attending(backbone):
        try:
            backbone(input_ids=token, position_ids=token, use_cache=False, **{KEYWORD: note})
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return []
    return specs


@once_per_model
def unfit_architecture(backbone: Any) -> str | None:
    if not getattr(backbone, "_supports_attention_backend", False):
        return "its layers do not take a custom attention function (ALiBi, local or recurrent layers)"
    if others := set(_layer_types(backbone.config.get_text_config())) - {"full_attention", "sliding_attention"}:
        return f"it has {' and '.join(sorted(others))} layers"
    if "position_ids" not in inspect.signature(type(backbone).forward).parameters:
        return "it takes no position ids"
    if first_position(backbone):
        return "its positions do not start at 0"
    return None if is_decoder(backbone) else "it is not a plain decoder"


def _layer_types(config: Any) -> list[str]:
    kind = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return getattr(config, "layer_types", None) or [kind]


def _table(backbone: Any) -> Any:
    return backbone.get_input_embeddings()


@once_per_model
def _in_miniature(backbone: Any) -> Any:
    """A sharded model runs only inside its engine, so a random one with a layer of each kind is checked for it."""
    config = copy.deepcopy(backbone.config.get_text_config())
    kinds = sorted(set(_layer_types(config)))
    if getattr(config, "layer_types", None):
        config.layer_types = kinds
    config.num_hidden_layers, config.pad_token_id, config.vocab_size = len(kinds), None, 256
    with torch.random.fork_rng([]), loading_unsharded():
        return AutoModel.from_config(config, dtype=next(backbone.parameters()).dtype).requires_grad_(False).eval()


def _check_kernel(backbone: Any, kernel: Kernel, device: torch.device, dtype: torch.dtype) -> None:
    home = backbone.device
    try:
        with evaluation_mode(backbone), torch.enable_grad(), layer_options([backbone], compiler=None):
            _check_model(backbone if home == device else backbone.to(device), kernel, device, dtype)
            # A few tokens do not reach the edge of a real window, and a deep model's noise would hide a small fault.
            for spec in set(attention_specs(backbone)):
                _check_spec(
                    spec._replace(params=spec.params._replace(window=spec.params.window and 3)), kernel, device, dtype
                )
    finally:
        if home != device:
            backbone.to(home)
    config = backbone.config.get_text_config()
    stated = {config.sliding_window if kind == "sliding_attention" else None for kind in _layer_types(config)}
    if {spec.params.window for spec in attention_specs(backbone)} != stated:
        raise Mismatch("the model does not tell its attention of the sliding window that its config has")


def probe_tokens(backbone: Any) -> Tensor:
    """Ordinary tokens for `PROBE`. The first of a vocabulary are often special, and never trained."""
    size = backbone.config.get_text_config().vocab_size
    return (torch.arange(16) + size // 100 + 2) % size


def _check_model(backbone: Any, kernel: Kernel, device: torch.device, dtype: torch.dtype) -> None:
    # Without the table's hooks: they are for the passes of training.
    embeddings = _table(backbone).forward(probe_tokens(backbone).to(device)).detach()
    embeddings = embeddings.to(getattr(backbone, COMPUTES_IN, embeddings.dtype))

    def measure(kernel: Kernel | None, amount: float = 0.0) -> dict[str, Tensor]:
        layout, table = lay_out(PROBE, kernel, device), perturb(embeddings, amount).clone().requires_grad_()
        inputs = {"inputs_embeds": table[layout.inputs.pop("input_ids")], **layout.inputs}
        with (
            running_layers(backbone, False) if kernel is None else running_for(backbone, layout.token_indices.unique())
        ):
            states = backbone(**inputs).last_hidden_state.flatten(0, 1)[layout.token_indices]
        return {"outputs": states, "gradients": torch.autograd.grad(states, table, noise_like(states))[0]}

    require_same(measure(kernel), partial(measure, None), device, dtype)


def _check_spec(spec: AttentionSpec, kernel: Kernel, device: torch.device, dtype: torch.dtype) -> None:
    """A kernel alone, on a prompt of 5 tokens with completions of 4 and 2."""
    shapes = [(spec.heads, spec.key_width), (spec.key_heads, spec.key_width), (spec.key_heads, spec.value_width)]
    drawn = [noise_like(torch.empty(11, *shape, device=device, dtype=dtype), seed) for seed, shape in enumerate(shapes)]
    owner, position = torch.tensor([[0] * 5 + [1] * 4 + [2] * 2, [*range(9), 5, 6]], device=device)
    gap = position[:, None] - position
    mask = additive(((owner == 0) | (owner == owner[:, None])) & (gap >= 0) & (gap < (spec.params.window or 9)), dtype)

    def written_out(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        q, k, v = (
            part.repeat_interleave(spec.heads // part.shape[1], 1).transpose(0, 1) for part in (query, key, value)
        )
        return by_matrices(q, k, v, mask, params)[0].transpose(0, 1)

    def measure(attention: Callable[..., Tensor], amount: float = 0.0) -> dict[str, Tensor]:
        inputs = [perturb(part, amount).clone().requires_grad_() for part in drawn]
        output = attention(*inputs, spec.params)
        gradients = torch.autograd.grad(output, inputs, noise_like(output, 3))
        return {"outputs": output} | dict(
            zip(("query gradients", "key gradients", "value gradients"), gradients, strict=True)
        )

    fast = measure(partial(kernel, packing_of([(5, -1), (2, 0), (2, 1), (2, 0)], device)))
    require_same(fast, partial(measure, written_out), device, dtype)
