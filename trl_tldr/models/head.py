"""The LM head, a block of tokens at a time, so that memory does not grow with vocabulary × tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

BLOCK_ELEMENTS = 2**23  # logits computed at once on a CPU: few enough for its cache and the allocator's free list
GPU_BLOCK_ELEMENTS = 2**26
KEPT_ELEMENTS = 2**26  # kept for the backward pass; the rest are computed again there


class TokenStats(NamedTuple):
    """Figures for each token. Only `logprobs` carries a gradient."""

    logprobs: Tensor
    entropy: Tensor
    is_top1: Tensor
    mean_logit: Tensor


def stats_from_logits(logits: Tensor, targets: Tensor, temperature: float) -> tuple[TokenStats, Tensor]:
    """From (tokens, vocabulary) logits and (tokens,) targets: the figures, and the probabilities without gradient."""
    logits = logits.float()
    distribution = (logits if temperature == 1.0 else logits / temperature).log_softmax(1)
    logprobs = distribution.gather(1, targets[:, None])[:, 0]
    with torch.no_grad():
        probabilities = distribution.exp()
        entropy = -(probabilities * distribution).nansum(1)  # an impossible token gives 0 × −inf
        is_top1 = logits.gather(1, targets[:, None])[:, 0] == logits.amax(1)
        return TokenStats(logprobs, entropy, is_top1.float(), logits.mean(1)), probabilities


def stats_from_states(head: nn.Linear, states: Tensor, targets: Tensor, temperature: float) -> TokenStats:
    """What `stats_from_logits(head(states), ...)` gives, for (tokens, width) states."""
    device = states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
    bias = None if head.bias is None else head.bias.to(dtype)
    keep = KEPT_ELEMENTS if torch.is_grad_enabled() else 0
    return TokenStats(*_BlockwiseHead.apply(states.to(dtype), head.weight.to(dtype), bias, targets, temperature, keep))


class _BlockwiseHead(torch.autograd.Function):
    """A target's log-probability has the gradient (one-hot − probabilities) / temperature in its row of logits."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float, keep: int
    ) -> tuple[Tensor, ...]:
        rows = max((BLOCK_ELEMENTS if states.is_cpu else GPU_BLOCK_ELEMENTS) // len(weight), 1)
        ctx.blocks = [slice(start, start + rows) for start in range(0, max(len(states), 1), rows)]
        figures, kept = [], []
        for block in ctx.blocks:
            stats, slopes = _block(states[block], weight, bias, targets[block], temperature)
            figures.append(stats)
            if block.stop * len(weight) <= keep:
                kept.append(slopes)
        ctx.save_for_backward(states, weight, bias, targets, *kept)
        ctx.temperature = temperature
        joined = tuple(torch.cat(parts) for parts in zip(*figures, strict=True))
        ctx.mark_non_differentiable(*joined[1:])
        return joined

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, bias, targets, *kept = ctx.saved_tensors
        needs_states, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        to_states = torch.zeros_like(states) if needs_states else None
        to_weight = torch.zeros_like(weight, dtype=torch.float32) if needs_weight else None
        to_bias = torch.zeros_like(bias, dtype=torch.float32) if needs_bias else None
        for number, block in enumerate(ctx.blocks):
            if number < len(kept):
                slopes = kept[number]
            else:
                slopes = _block(states[block], weight, bias, targets[block], ctx.temperature)[1]
            scale = (upstream[block] / ctx.temperature)[:, None]
            if to_states is not None:
                to_states[block] = scale * (slopes @ weight)
            if to_weight is not None and slopes.dtype == to_weight.dtype:
                to_weight.addmm_(slopes.T, scale * states[block])
            elif to_weight is not None:  # half precision multiplies fast, but would round the running sum
                to_weight += slopes.T @ (scale * states[block]).to(slopes.dtype)
            if to_bias is not None:
                to_bias += (scale * slopes).sum(0)
        return to_states, to_weight, to_bias, None, None, None


def _block(
    states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, temperature: float
) -> tuple[TokenStats, Tensor]:
    stats, probabilities = stats_from_logits(nn.functional.linear(states, weight, bias), targets, temperature)
    slopes = probabilities.neg_().scatter_add_(1, targets[:, None], probabilities.new_ones(len(targets), 1))
    return stats, slopes.to(weight.dtype)
