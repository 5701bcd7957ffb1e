"""Responses that await their scores, and what the rewards say about them."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from trl_tldr.models.sequences import Sequences
from trl_tldr.rewards.text import Messages, joined

Row = Any  # a mapping of column names

WRITTEN = ("prompt", "messages")


def written_prompt(row: Row) -> Any:
    """A row's prompt as text or as messages, if it has one."""
    return next(filter(None, map(row.get, WRITTEN)), None)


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


@dataclass
class Episodes:
    """Responses in each form that a reward may read."""

    sequences: Sequences
    rows: list[Row]  # of the dataset
    tokenizer: Any
    trainer_state: Any = None
    log: RewardLog = field(default_factory=RewardLog)

    def _text(self, tokens: tuple[int, ...]) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=True)

    @cached_property
    def prompts(self) -> list[Any]:
        pairs = zip(self.rows, self.sequences.prompts, strict=True)
        return [written_prompt(row) or self._text(tokens) for row, tokens in pairs]

    @cached_property
    def completions(self) -> list[Any]:
        """Text, or after a prompt of messages one more message."""
        pairs = zip(self.prompts, map(self._text, self.sequences.completions), strict=True)
        return [text if isinstance(prompt, str) else [{"role": "assistant", "content": text}] for prompt, text in pairs]

    def whole_texts(self, as_chats: bool) -> list[str | Messages]:
        """Decoded in one piece, because some tokenizers drop the space that a response opens with."""
        rows = zip(self.prompts, self.completions, self.sequences.prompts, self.sequences.completions, strict=True)
        return [
            joined(prompt, completion) if as_chats and not isinstance(prompt, str) else self._text(asked + answered)
            for prompt, completion, asked, answered in rows
        ]
