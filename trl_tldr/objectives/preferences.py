"""The loss of the reward model and of DPO."""

from torch import Tensor
from torch.nn.functional import logsigmoid


def preference_loss(chosen: Tensor, rejected: Tensor, margin: Tensor | float = 0.0) -> Tensor:
    """Bradley-Terry: the mean of −log σ(chosen − rejected − margin) over (pairs,) rewards."""
    return -logsigmoid(chosen - rejected - margin).mean()


def implicit_rewards(logprobs: Tensor, ref_logprobs: Tensor, beta: float) -> Tensor:
    """DPO's reward, β·(log π − log π_ref), from (completions,) summed log-probabilities."""
    return beta * (logprobs - ref_logprobs)
