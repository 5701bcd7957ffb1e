"""The one record of a response, from the sampler through the rewards to the update or the saved row."""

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
        completion: Their text, without the token that ends them.
        loss_mask: For each of those ids, whether the policy wrote it. It need not be a prefix.
        sampler_logprobs: For each, under the distribution that it was drawn from. Empty if they are unknown.
        rewards: By name, before their weights. None where one does not apply.
        is_from_data: Its text came first, as a reference's does, and the ids were made of that.
    """

    prompt_ids: Tokens
    completion_ids: Tokens
    completion: str
    loss_mask: tuple[bool, ...]
    sampler_logprobs: tuple[float, ...]
    stop_reason: Literal["stop", "length"]
    example: Example
    rewards: dict[str, float | None] = field(default_factory=dict)
    is_from_data: bool = False

    @property
    def ended(self) -> bool:
        return self.stop_reason == "stop"


def sequences_of(episodes: Sequence[Episode]) -> Sequences:
    return Sequences([episode.prompt_ids for episode in episodes], [episode.completion_ids for episode in episodes])


def episodes_from_data(examples: Sequence[Example], sequences: Sequences, texts: Sequence[str]) -> list[Episode]:
    """Responses that a dataset holds, so that rewards can read them as they read a policy's."""
    rows = zip(examples, sequences.prompts, sequences.completions, texts, strict=True)
    return [
        Episode(prompt, completion, text, (True,) * len(completion), (), "stop", example, is_from_data=True)
        for example, prompt, completion, text in rows
    ]
