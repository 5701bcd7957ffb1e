"""What a policy is asked to do: how prompts are encoded, where a response ends, and how it is rewarded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from trl_tldr.models.sequences import Tokens
from trl_tldr.rollouts.episode import Episode, Example


class Scorer(Protocol):
    def score(self, episodes: Sequence[Episode]) -> list[Episode]:
        """The same episodes, with their `rewards`."""


@dataclass(frozen=True)
class Task:
    """
    Args:
        encode: Gives an example's prompt.
        eos_token_id: A response that holds it has ended, even if sampling does not stop there, as in TRL 1.12.
    """

    encode: Callable[[Example], Tokens]
    stop_token_ids: frozenset[int]
    max_new_tokens: int
    rewards: Scorer | None = None
    eos_token_id: int | None = None

    def has_ended(self, completion_ids: Tokens) -> bool:
        return not self.stop_token_ids.isdisjoint(completion_ids) or self.eos_token_id in completion_ids
