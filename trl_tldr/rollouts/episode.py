"""The one record of a response, from the sampler through the rewards to the update or the saved row."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from trl_tldr.data.chat.conversation import Messages
from trl_tldr.data.chat.layouts import CHAT, prompt_of
from trl_tldr.data.loading import COLUMNS, PROMPT_ID
from trl_tldr.data.tables import column_key
from trl_tldr.models.sequences import Sequences, Tokens
from trl_tldr.records import Row
from trl_tldr.rollouts.activity import Failure

Example = Mapping[str, Any]  # a row of the dataset
StopReason = Literal["stop", "length", "max_turns", "error"]

COLLATED = "_collated_prompt"  # a column that the online trainer adds: the ids that its collator gave
ASKED = "_asked"  # another: the text or `Chat` that they are of, whatever else the row holds


def asked_in(example: Example) -> str | None:
    """Its prompt, as text or as a `Chat`. None if it has only token ids."""
    return example[ASKED] if ASKED in example else prompt_of(example)


def columns_of(row: Example) -> dict[str, Any]:
    """What users' code can ask for. A file's columns go by their own names, and by those in lower case."""
    packed = json.loads(row[COLUMNS]) if COLUMNS in row else {}
    columns = {column_key(name): value for name, value in packed.items()} | packed
    return columns | {name: row[name] for name in row if name not in (COLUMNS, CHAT, PROMPT_ID, COLLATED, ASKED)}


@dataclass(frozen=True)
class Episode:
    """
    Args:
        completion_ids: All that follows the prompt.
        completion: Their text, without the token that ends them. Of several turns, what the policy said in each.
        loss_mask: For each of those ids, whether the policy wrote it. It need not be a prefix.
        sampler_logprobs: For each, under the distribution that it was drawn from. Empty if they are unknown.
        rewards: By name, before their weights. None where one does not apply.
        is_from_data: Its text came first, as a reference's does, and the ids were made of that.
        messages: With tools or an environment, all that follow the prompt. The last is the policy's.
        calls: For each call of a tool, why it failed, or None.
        environment: The user's instance, which serves another episode in the next rollout.
        environment_reward: What its `get_reward` gave, by the name of its class.
    """

    prompt_ids: Tokens
    completion_ids: Tokens
    completion: str
    loss_mask: tuple[bool, ...]
    sampler_logprobs: tuple[float, ...]
    stop_reason: StopReason
    example: Example
    rewards: dict[str, float | None] = field(default_factory=dict)
    is_from_data: bool = False
    messages: Messages | None = None
    calls: tuple[Failure | None, ...] = ()
    environment: Any = None
    environment_reward: dict[str, Any] = field(default_factory=dict)

    @property
    def ended(self) -> bool:
        """Whether it is whole, as it is after the last turn that it was allowed."""
        return self.stop_reason in ("stop", "max_turns")

    @property
    def length(self) -> int:
        """The tokens that the policy wrote."""
        return sum(self.loss_mask)

    @property
    def activity(self) -> Row:
        """Empty for a task of one turn."""
        if self.messages is None:
            return {}
        return {
            "turns": sum(message["role"] == "assistant" for message in self.messages),
            "calls": len(self.calls),
            "failures": [failure for failure in self.calls if failure],
            "stop_reason": self.stop_reason,
        }

    @property
    def conversation(self) -> Row:
        """What a saved row holds of several turns."""
        return {} if self.messages is None else {"messages": self.messages} | self.activity

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"environment": None}  # which may hold anything, and stays with its process


def sequences_of(episodes: Sequence[Episode]) -> Sequences:
    return Sequences([episode.prompt_ids for episode in episodes], [episode.completion_ids for episode in episodes])


def episodes_from_data(examples: Sequence[Example], sequences: Sequences, texts: Sequence[str]) -> list[Episode]:
    """Responses that a dataset holds, so that rewards can read them as they read a policy's."""
    rows = zip(examples, sequences.prompts, sequences.completions, texts, strict=True)
    return [
        Episode(prompt, completion, text, (True,) * len(completion), (), "stop", example, is_from_data=True)
        for example, prompt, completion, text in rows
    ]
