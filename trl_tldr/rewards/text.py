"""Reward models that have a tokenizer of their own, and so must be given text."""

import copy
from functools import partial
from typing import Any

from torch import nn

from trl_tldr.models.inspection import bare, first_position, reads_last_token
from trl_tldr.models.scoring import follow_transformers_scoring
from trl_tldr.models.sequences import Sequences

Messages = list[dict[str, Any]]


class TextReader:
    """Encodes text as a sequence classifier saw it in training. Too long a text loses its start, not its answer."""

    def __init__(self, model: nn.Module, tokenizer: Any) -> None:
        self.tokenizer = copy.deepcopy(tokenizer)
        self.tokenizer.truncation_side = "left"
        self.limit = tokenizer.model_max_length
        if positions := getattr(bare(model).config, "max_position_embeddings", None):
            self.limit = min(self.limit, positions - first_position(model))
        self.closing = [tokenizer.eos_token_id] if tokenizer.eos_token and reads_last_token(model) else []
        if self.closing:
            follow_transformers_scoring(model, tokenizer.eos_token_id)

    @property
    def reads_chats(self) -> bool:
        return self.tokenizer.chat_template is not None

    def encode(self, texts: list[str | Messages]) -> tuple[Sequences, list[bool]]:
        """The rows, and whether each was cut."""
        rows, cut = zip(*map(self._encode, texts), strict=True)
        return Sequences.cut(rows, [1] * len(rows)), list(cut)

    def _encode(self, given: str | Messages) -> tuple[tuple[int, ...], bool]:
        is_plain = isinstance(given, str)
        text = given if is_plain else self.tokenizer.apply_chat_template(given, tokenize=False)
        closing = self.closing if is_plain else []
        encode = partial(self.tokenizer.encode, text, add_special_tokens=is_plain, split_special_tokens=is_plain)
        ids, room = encode(verbose=False), self.limit - len(closing)
        is_cut = len(ids) > room
        return (*(encode(truncation=True, max_length=room) if is_cut else ids), *closing), is_cut


def joined(prompt: Any, completion: Any) -> Any:
    """Text, or messages. A completion goes on with an assistant's turn that the prompt has begun."""
    if isinstance(prompt, str) or not prompt[-1]["role"] == completion[0]["role"] == "assistant":
        return prompt + completion
    return [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + completion[0]["content"]}, *completion[1:]]
