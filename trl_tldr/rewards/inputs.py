"""Episodes in each form that a reward may read, and what the rewards say about them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from trl_tldr.data.chat.conversation import REASONING_KEYS, Chat
from trl_tldr.models.sequences import Tokens
from trl_tldr.rollouts.episode import Episode, asked_in


@dataclass
class RewardLog:
    """What the rewards said about a rollout's episodes."""

    scores: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # NaN where one did not apply
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # to be averaged
    columns: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))  # for the table of samples

    @classmethod
    def join(cls, parts: list["RewardLog"]) -> "RewardLog":
        whole = cls()
        for part in parts:
            for kind, lists in vars(part).items():
                for name, values in lists.items():
                    getattr(whole, kind)[name] += values
        return whole

    def select(self, numbers: Sequence[int], episodes: int) -> "RewardLog":
        """What it holds of these episodes, out of this many. The metrics are of no single one."""
        part = RewardLog()
        for whole, own in ((self.scores, part.scores), (self.columns, part.columns)):
            own |= {name: [values[at] for at in numbers] for name, values in whole.items() if len(values) == episodes}
        return part


@dataclass
class RewardInputs:
    """
    Args:
        tokenizer: The policy's.
        trainer_state: For the functions that ask for it.
    """

    episodes: Sequence[Episode]
    tokenizer: Any
    trainer_state: Any = None
    log: RewardLog = field(default_factory=RewardLog)

    @cached_property
    def prompts(self) -> list[str]:
        """Text, or a `Chat`."""
        return [asked_in(episode.example) or self._text(episode.prompt_ids) for episode in self.episodes]

    def texts(self, number: int) -> tuple[str, str]:
        """Plain ones are decoded in one piece, because some tokenizers drop the space that a response opens with."""
        prompt, episode = self.prompts[number], self.episodes[number]
        if episode.messages and (len(episode.messages) > 1 or episode.messages[0].get("tool_calls")):
            return prompt, Chat(episode.messages)
        if isinstance(prompt, Chat) or episode.is_from_data:
            return prompt, episode.completion
        whole, length = self._text(episode.prompt_ids + episode.completion_ids), len(self._text(episode.prompt_ids))
        return whole[:length], whole[length:]

    def starts_in_reasoning(self) -> list[bool]:
        """Whether each prompt ends with an open `<think>`, as some templates' do. Its response then has no such tag."""
        endings = (self.tokenizer.decode(list(episode.prompt_ids[-8:])) for episode in self.episodes)
        is_parted = (one.messages and one.messages[-1].keys() & {*REASONING_KEYS} for one in self.episodes)
        return [ending.rstrip().endswith("<think>") and not own for ending, own in zip(endings, is_parted, strict=True)]

    def _text(self, tokens: Tokens) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=True)
