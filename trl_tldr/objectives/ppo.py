"""The online losses, token by token, and the weights that average them."""

from typing import NamedTuple

import torch
from torch import Tensor


class ClippedLoss(NamedTuple):
    loss: Tensor
    clipped: Tensor  # True where the clipped term is strictly the larger


def policy_loss(log_ratio: Tensor, advantages: Tensor, clip: float, clip_high: float | None = None) -> ClippedLoss:
    """max(−A·q, −A·clip(q)) with q = exp(new − old log-probability). All tensors have one shape."""
    ratio, highest = log_ratio.exp(), 1 + (clip if clip_high is None else clip_high)
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip, highest)
    return ClippedLoss(torch.max(plain, clipped), clipped > plain)


def importance_weights(log_ratio: Tensor, mode: str, low: float, high: float) -> Tensor:
    """(batch, time) from the policy's minus the sampler's log-probabilities, which are zero on padding.

    Args:
        mode: `token` or `sequence`, and then `_truncate` to clip a ratio to its bounds or `_mask` to zero it there.
    """
    ratio = (log_ratio.sum(1, keepdim=True).expand_as(log_ratio) if mode.startswith("sequence") else log_ratio).exp()
    return (
        ratio.clamp(low, high) if mode.endswith("truncate") else torch.where(ratio.clamp(low, high) == ratio, ratio, 0)
    )


def kl_loss(logprobs: Tensor, ref_logprobs: Tensor, log_ratio: Tensor) -> Tensor:
    """The k3 estimate of KL(policy ‖ reference), times the probability ratio, without which its gradient is biased."""
    gap = ref_logprobs - logprobs
    return log_ratio.exp() * (gap.expm1() - gap)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> ClippedLoss:
    """Half the larger squared error of the value and of the value kept within `clip` of the rollout's."""
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return ClippedLoss(0.5 * torch.max(plain, clipped), clipped > plain)


def token_weights(mask: Tensor, average: str, micro_batch: int = 1) -> Tensor:
    """Weights whose sum with a (batch, time) tensor is its average, so that any rows may share a forward pass.

    Args:
        average: `minibatch` is the mean over all tokens. `micro_batch` and `sequence` are the mean of each
            micro-batch's or each response's own token mean. `sum` is the mean of the responses' sums, and `constant`
            divides that by the mask's width.
    """
    if average in ("sum", "constant"):
        return mask / (len(mask) if average == "sum" else mask.numel())
    chunks = mask.split({"minibatch": len(mask), "micro_batch": micro_batch, "sequence": 1}[average])
    filled = sum(bool(chunk.any()) for chunk in chunks)  # omitted responses can leave a chunk empty
    return torch.cat([chunk / (chunk.sum() * filled).clamp(min=1) for chunk in chunks])
