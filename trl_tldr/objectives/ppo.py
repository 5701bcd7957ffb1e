"""PPO's clipped losses, token by token, and the weights that average them."""

from typing import NamedTuple

import torch
from torch import Tensor


class ClippedLoss(NamedTuple):
    loss: Tensor
    clipped: Tensor  # True where the clipped term is strictly the larger


def policy_loss(log_ratio: Tensor, advantages: Tensor, clip: float) -> ClippedLoss:
    """max(−A·q, −A·clip(q)) with q = exp(new − old log-probability). All tensors have one shape."""
    ratio = log_ratio.exp()
    plain, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip)
    return ClippedLoss(torch.max(plain, clipped), clipped > plain)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> ClippedLoss:
    """Half the larger squared error of the value and of the value kept within `clip` of the rollout's."""
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - clip, old_values + clip) - returns).square()
    return ClippedLoss(0.5 * torch.max(plain, clipped), clipped > plain)


def token_weights(mask: Tensor, chunk_size: int) -> Tensor:
    """Weights whose sum with a (batch, time) tensor is the mean, over chunks of rows, of each chunk's token mean.

    With weights, the average no longer depends on which rows happen to share a forward pass.
    """
    chunks = mask.split(chunk_size)
    filled = sum(bool(chunk.any()) for chunk in chunks)  # omitted responses can leave a chunk empty
    return torch.cat([chunk / (chunk.sum() * filled).clamp(min=1) for chunk in chunks])
