"""What a model is, and what it is made of."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from accelerate.utils import extract_model_from_parallel
from peft import PeftModel
from torch import nn
from transformers import PreTrainedModel

from trl_tldr.errors import UserError

Answer = TypeVar("Answer")


def once_per_model(question: Callable[[Any], Answer]) -> Callable[[Any], Answer]:
    """Remember an answer for as long as its model lives. The answer must not hold the model."""
    answers: WeakKeyDictionary[nn.Module, Answer] = WeakKeyDictionary()

    @wraps(question)
    def remembered(model: Any) -> Answer:
        if model not in answers:
            answers[model] = question(model)
        return answers[model]

    return remembered


def bare(model: nn.Module) -> Any:
    """The transformers model inside a launcher's and peft's wrappers. Adapter layers stay in it."""
    is_unwrapped = isinstance(model, PreTrainedModel | PeftModel)  # unwrapping walks every module, in every step
    inner = model if is_unwrapped else extract_model_from_parallel(model, keep_torch_compile=False)
    return inner.get_base_model() if isinstance(inner, PeftModel) else inner


def backbone(model: nn.Module) -> Any:
    """The model without its head."""
    inner = bare(model)
    return getattr(inner, getattr(inner, "base_model_prefix", ""), inner)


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


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    training = [module for module in model.modules() if module.training]
    model.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True


def has_dropout(model: nn.Module) -> bool:
    return any(getattr(module, name) > 0 for module, name in _dropout_rates(model))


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
