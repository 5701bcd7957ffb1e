"""What a model is, and whether it can share a prompt between completions."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from peft import PeftModel
from torch import nn

from trl_tldr.errors import UserError
from trl_tldr.models.devices import packs_on

logger = logging.getLogger(__name__)


def bare(model: nn.Module) -> Any:
    """The transformers model inside a launcher's and peft's wrappers. Adapter layers stay in it."""
    inner = extract_model_from_parallel(model, keep_torch_compile=False)
    return inner.get_base_model() if isinstance(inner, PeftModel) else inner


def backbone(model: nn.Module) -> Any:
    """The model without its head."""
    inner = bare(model)
    return getattr(inner, inner.base_model_prefix, inner)


def computes_in(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Where a model's inputs go, and the type of its activations."""
    weight = next(parameter for parameter in backbone(model).parameters() if parameter.is_floating_point())
    autocast = torch.is_autocast_enabled(weight.device.type)
    return weight.device, torch.get_autocast_dtype(weight.device.type) if autocast else weight.dtype


def require_positions(model: nn.Module, length: int) -> None:
    """Past its table of learned positions, a model fails with a bare index error."""
    body = backbone(model)
    limit = getattr(getattr(body, "config", None), "max_position_embeddings", None)
    if limit is not None and length > limit and sum(isinstance(module, nn.Embedding) for module in body.modules()) > 1:
        raise UserError(
            f"A prompt with its completion has {length} tokens, but {type(body).__name__} has only {limit} positions. "
            "Lower `data.max_query_length`, `max_length` or `response_length`."
        )


def first_position(model: nn.Module) -> int:
    """RoBERTa and its kin keep a position for padding, and count on from there."""
    table = getattr(getattr(backbone(model), "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1


def has_virtual_tokens(model: nn.Module) -> bool:
    return isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning


def is_decoder(model: nn.Module) -> bool:
    """Whether no token sees a later one."""
    inner = bare(model)
    if getattr(getattr(inner, "config", None), "is_encoder_decoder", False):
        return False
    return all(getattr(module, "is_causal", True) for module in inner.modules())


def reads_last_token(scorer: nn.Module) -> bool:
    """Whether a sequence classifier is a decoder under a `score` head, which gives a value at every token."""
    return hasattr(bare(scorer), "score") and is_decoder(scorer)


def why_prompts_cannot_be_shared(model: nn.Module) -> str | None:
    """A shared row is exact only if the attention mask and the position ids alone decide what a token sees."""
    body = backbone(model)
    if not getattr(body, "_supports_attention_backend", False):
        return "its layers do not take a custom attention mask (ALiBi, local or recurrent layers)"
    config = body.config.get_text_config()
    if other_layers := set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        return f"it has {' and '.join(sorted(other_layers))} layers"
    if getattr(config, "sliding_window", None):
        return "it has a sliding window"
    if config._attn_implementation not in ("sdpa", "eager"):
        return f"{config._attn_implementation} takes no attention mask"
    if "position_ids" not in inspect.signature(type(body).forward).parameters:
        return "it takes no position ids"
    if first_position(model):
        return "its positions do not start at 0"
    if not is_decoder(model):
        return "it is not a plain decoder"
    if body.training and any(getattr(module, name) > 0 for module, name in _dropout_rates(body)):
        return "dropout is on, and every completion should draw its own"
    return None


def shares_prompts(model: nn.Module) -> bool:
    """Whether the shared-prompt pass applies. If not, says why, once per model."""
    reason, body = why_prompts_cannot_be_shared(model), backbone(model)
    if reason is not None and getattr(body, "_reported_plain_pass", None) != reason:
        body._reported_plain_pass = reason
        logger.warning("%s runs the plain padded pass, without sharing prompts: %s.", type(body).__name__, reason)
    return reason is None


def packs_rows(model: nn.Module) -> bool:
    """Whether a model that shares prompts also takes a pass as one row, which only uncompiled SDPA splits up again."""
    if not packs_on(computes_in(model)[0]) or backbone(model).config.get_text_config()._attn_implementation != "sdpa":
        return False
    calls = (vars(module).get(name) for module in model.modules() for name in ("forward", "_compiled_call_impl"))
    return not any(hasattr(call, "_torchdynamo_orig_callable") for call in calls)


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


def disable_dropout(model: nn.Module) -> None:
    for module, name in _dropout_rates(model):
        setattr(module, name, 0.0)


def _dropout_rates(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            yield module, "p"
        # GPT-NeoX, Llama, OPT and others keep a rate as a plain number, out of reach of a search for Dropout layers.
        for name, value in vars(module).items():
            if isinstance(value, float) and ("dropout" in name or name in ("layerdrop", "jitter_noise")):
                yield module, name
