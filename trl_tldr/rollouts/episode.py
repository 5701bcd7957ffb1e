"""The one record of a response, from the sampler through the rewards to the update."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from trl_tldr.models.sequences import Sequences, Tokens

Example = Mapping[str, Any]  # a row of the dataset


@dataclass(frozen=True)
class Episode:
    """
    Args:
        completion_ids: All that follows the prompt.
        loss_mask: For each of those, whether the policy wrote it. It need not be a prefix.
        sampler_logprobs: For each of those, under the distribution that it was drawn from. Empty if they are unknown.
        rewards: By name, before their weights. None where one does not apply.
    """

    prompt_ids: Tokens
    completion_ids: Tokens
    loss_mask: tuple[bool, ...]
    sampler_logprobs: tuple[float, ...]
    stop_reason: Literal["stop", "length"]
    example: Example
    rewards: dict[str, float | None] = field(default_factory=dict)

    @property
    def ended(self) -> bool:
        return self.stop_reason == "stop"


def sequences_of(episodes: Sequence[Episode]) -> Sequences:
    return Sequences([episode.prompt_ids for episode in episodes], [episode.completion_ids for episode in episodes])
