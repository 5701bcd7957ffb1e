"""The recipe's `eval` section."""

from dataclasses import dataclass

from trl_tldr.errors import UserError
from trl_tldr.models.layout import DEFAULT_TOKENS_PER_PASS


@dataclass
class EvalConfig:
    """How policies are sampled and measured on the validation split.

    Args:
        temperature: For sampling. The paper's 0.01 is nearly greedy, and 0 is greedy.
        kl_temperature: At which a policy is compared with the SFT model. PPO's, so that the figure matches its logs.
        response_length: Most tokens in a summary.
        max_eval_rows: Use at most this many posts, and this many pairs.
        batch_size: Summaries sampled at once.
        max_tokens_per_pass: Most tokens, with padding, scored at once.
        max_cache_tokens: Most tokens in the sampler's KV cache. On a CPU the default is 20,000.
    """

    temperature: float = 0.01
    kl_temperature: float = 0.7
    response_length: int = 53
    max_eval_rows: int | None = None
    batch_size: int = 32
    max_tokens_per_pass: int = DEFAULT_TOKENS_PER_PASS
    max_cache_tokens: int | None = None

    def __post_init__(self) -> None:
        if not self.temperature >= 0:
            raise UserError(f"`temperature` is {self.temperature}, but must be at least 0.")
        limits = ("max_eval_rows", "batch_size", "max_tokens_per_pass", "max_cache_tokens")
        for name in ("kl_temperature", "response_length", *limits):
            if (value := getattr(self, name)) is not None and value <= 0:
                raise UserError(f"`{name}` is {value}, but must be above 0.")
