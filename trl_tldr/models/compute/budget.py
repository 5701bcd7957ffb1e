"""How many tokens fit in memory at once, and going on with half as many when that was too hopeful."""

import gc
import logging
import math
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar

import torch
from accelerate.utils.memory import clear_device_cache
from torch import nn

from trl_tldr.errors import is_out_of_memory
from trl_tldr.models.compute.costs import AT_MOST, activation_bytes, head_bytes, logit_bytes
from trl_tldr.models.compute.shapes import BackboneShape
from trl_tldr.models.compute.shortcuts import can_bypass_head
from trl_tldr.models.devices import free_bytes
from trl_tldr.models.inspection import backbone_of, computes_in, once_per_model, unwrap_model
from trl_tldr.models.sharding import is_sharded

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

USABLE_SHARE = 0.85  # of the free memory. An allocator loses the rest between its blocks


def usable_bytes(models: list[nn.Module], training: bool = False, keeps_activations: bool = False) -> float:
    """What is left once the weights are cast for autocast, one model at a time, and in training have gradients.

    Autocast keeps its copy of a trained weight. That of a frozen one lives as long as the activations do.
    """
    device, dtype = computes_in(models[0])
    casts, gradients = 0, 0
    for model in models:
        if is_sharded(model):
            continue
        weights = [weight for weight in model.parameters() if weight.is_floating_point()]
        kept = (weight for weight in weights if weight.dtype != dtype and (weight.requires_grad or keeps_activations))
        casts = max(casts, sum(weight.numel() for weight in kept) * dtype.itemsize)
        if training:
            gradients += sum(weight.nbytes for weight in weights if weight.requires_grad and weight.grad is None)
    return USABLE_SHARE * free_bytes(device) - casts - gradients


def tokens_that_fit(models: list[nn.Module], training: bool = False, keeps_activations: bool = False) -> int:
    """In a pass of any one of these models, if its LM head reads every token."""
    usable = usable_bytes(models, training, keeps_activations)
    return max(int(min(_tokens_in(usable, model, keeps_activations) for model in models)), 1)


def _tokens_in(usable: float, model: nn.Module, keeps_activations: bool) -> float:
    """A pass without gradients needs less than a checkpointed one, and is sized like it."""
    device, dtype = computes_in(model)
    shape, on_cpu = BackboneShape.of(backbone_of(model)), device.type == "cpu"
    in_backbone = activation_bytes(shape, dtype.itemsize, AT_MOST, checkpointing=not keeps_activations).total

    inner = unwrap_model(model)
    head = inner.get_output_embeddings() if hasattr(inner, "get_output_embeddings") else None
    in_head = getattr(head, "out_features", 0) * logit_bytes(AT_MOST, on_cpu)
    with_all_logits = usable / (in_backbone + in_head)
    if head is None or not can_bypass_head(model):
        return with_all_logits
    by_blocks = (usable - head_bytes(math.inf, torch.float32.itemsize, AT_MOST, on_cpu)) / in_backbone
    return max(with_all_logits, by_blocks)


@once_per_model
def _ceilings(_: nn.Module) -> dict[str, float]:
    return defaultdict(lambda: math.inf)


def within_memory(
    model: nn.Module,
    what: str,
    tokens: int,
    least: int,
    work: Callable[[int], Result],
    may_retry: Callable[[], bool] = lambda: True,
) -> Result:
    """Call `work` with a size in tokens. If memory runs out, start it again with half, and keep to that from then on.

    Args:
        what: The thing that has this size, for the log.
        least: The size that cannot be divided further.
        may_retry: Undoes a failed attempt, and says whether it could.
    """
    ceilings = _ceilings(backbone_of(model))
    while True:
        tokens = int(min(tokens, ceilings[what]))
        try:
            return work(tokens)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or tokens <= least or not may_retry():
                raise
        ceilings[what] = max(tokens // 2, least)
        logger.warning(
            "Memory ran out, so %s now holds at most %d tokens. Results do not change.", what, ceilings[what]
        )
        release_memory()


def release_memory() -> None:
    """Outside the `except` block, whose traceback still holds the failed attempt's tensors."""
    torch.clear_autocast_cache()
    gc.collect()
    clear_device_cache()
