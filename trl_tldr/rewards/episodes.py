"""Responses that await their scores, and what the rewards say about them."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from trl_tldr.data.chat.conversation import Chat
from trl_tldr.data.chat.layouts import CHAT, prompt_of
from trl_tldr.data.chat.template import ChatEncoder
from trl_tldr.data.loading import COLUMNS, POST
from trl_tldr.data.tables import column_key
from trl_tldr.models.sequences import Sequences, Tokens

Row = Any  # a mapping of column names

COLLATED = "_collated_prompt"  # a column that the online trainer adds: the ids that its collator gave


def columns_of(row: Row) -> dict[str, Any]:
    """What a reward function can ask for. A file's columns go by their own names, and by those in lower case."""
    packed = json.loads(row[COLUMNS]) if COLUMNS in row else {}
    columns = {column_key(name): value for name, value in packed.items()} | packed
    return columns | {name: row[name] for name in row if name not in (COLUMNS, CHAT, POST, COLLATED)}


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
    written: list[str] | None = None  # the responses' text, where they come from data

    @cached_property
    def prompts(self) -> list[str]:
        """Text, or a `Chat`."""
        pairs = zip(self.rows, self.sequences.prompts, strict=True)
        return [prompt_of(row) or self._text(tokens) for row, tokens in pairs]

    @cached_property
    def responses(self) -> list[str]:
        if self.written is not None:
            return self.written
        is_chat = [isinstance(prompt, Chat) for prompt in self.prompts]
        end = (ChatEncoder(self.tokenizer).end_of_turn,) if any(is_chat) and self.tokenizer.chat_template else None
        rows = zip(is_chat, self.sequences.completions, strict=True)
        return [self._text(tokens[:-1] if chat and tokens[-1:] == end else tokens) for chat, tokens in rows]

    def texts(self, entry: int) -> tuple[str, str]:
        """Plain ones are decoded in one piece, because some tokenizers drop the space that a response opens with."""
        if isinstance(self.prompts[entry], Chat) or self.written is not None:
            return self.prompts[entry], self.responses[entry]
        asked, answer = self.sequences.prompts[entry], self.sequences.completions[entry]
        whole, length = self._text(asked + answer), len(self._text(asked))
        return whole[:length], whole[length:]

    def _text(self, tokens: Tokens) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=True)
