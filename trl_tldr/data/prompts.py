"""From a row to its prompt's token ids. The loaders, the trainers and the evaluation all come through here."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from trl_tldr.data.chat.conversation import Chat
from trl_tldr.data.chat.layouts import prompt_of
from trl_tldr.data.chat.template import ChatEncoder
from trl_tldr.data.tokens import TextEncoder, Tokens, adds_bos
from trl_tldr.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

ID_COLUMNS = ("input_ids", "prompt_ids")
TEXT_COLUMNS = ("prompt", "messages")


class PromptEncoder:
    """Call it with a row that holds token ids, text or messages. Ids come first, and are taken as they are.

    Args:
        as_trl: Tokenise plain text as TRL's trainers do, by calling the tokenizer. Otherwise a special token that the
            text spells out stays text, and no EOS follows the prompt. Messages are encoded alike either way.
    """

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", as_trl: bool = False) -> None:
        self.tokenizer = tokenizer
        self._as_trl = as_trl

    def __call__(self, row: Mapping[str, Any]) -> Tokens:
        ids = given_ids(row)
        if ids is not None:
            return ids
        prompt = prompt_of(row)
        if prompt is None and row.keys().isdisjoint(TEXT_COLUMNS):
            raise UserError(
                "Prompts are read from `input_ids`, `prompt_ids`, `prompt` or `messages`, but the columns are "
                f"{', '.join(row)}. Rename one."
            )
        if not prompt:
            raise UserError(f"A prompt is empty, in the row {row!r:.200}. Filter such rows out.")
        return tuple(self.encode(prompt))

    def encode(self, prompt: str) -> list[int]:
        """Text, or a `Chat` up to where the assistant writes."""
        if isinstance(prompt, Chat):
            return self.template.prompt(prompt)
        return self.encode_texts([prompt])[0]

    def encode_texts(self, texts: Sequence[str]) -> list[list[int]]:
        """Plain texts, in one batch. One that `is_rendered` keeps its control tokens, and gains none."""
        plain = [text for text in texts if not self.is_rendered(text)]
        ids = [self.tokenizer(text)["input_ids"] for text in plain] if self._as_trl else self.text.prompts(plain)
        found = iter(ids)
        options = {"add_special_tokens": False, "split_special_tokens": False, "verbose": False}
        return [self.tokenizer.encode(text, **options) if self.is_rendered(text) else next(found) for text in texts]

    def is_rendered(self, text: str) -> bool:
        """Whether it has been through a chat template, as its opening with the model's BOS shows."""
        return self._bos is not None and not isinstance(text, Chat) and text.startswith(self._bos)

    @cached_property
    def _bos(self) -> str | None:
        """None if neither the tokenizer nor its template opens a text with one, as in Pythia, whose BOS is its EOS."""
        bos = self.tokenizer.bos_token
        if not bos or adds_bos(self.tokenizer):
            return bos or None
        return bos if self.tokenizer.chat_template and self.template.turns.two_turns.startswith(bos) else None

    @cached_property
    def text(self) -> TextEncoder:
        return TextEncoder(self.tokenizer)

    @cached_property
    def template(self) -> ChatEncoder:
        """Made at the first conversation, because a tokenizer needs no chat template for plain text."""
        return ChatEncoder(self.tokenizer)


class ForeignPromptEncoder(PromptEncoder):
    """For a model with a tokenizer of its own, to which a row's token ids mean nothing."""

    def __call__(self, row: Mapping[str, Any]) -> Tokens:
        prompt = prompt_of(row) or ""
        if isinstance(prompt, Chat) and not self.tokenizer.chat_template:
            prompt = str(prompt.answered("")).rstrip()  # the model goes on with the conversation's transcript
        return tuple(self.encode(prompt))


def given_ids(row: Mapping[str, Any]) -> Tokens | None:
    """The prompt's ids, if the row brings them: in a list, an array or a tensor."""
    ids = row.get("input_ids", row.get("prompt_ids"))
    if ids is None:
        return None
    return tuple(ids.tolist() if hasattr(ids, "tolist") else map(int, ids))
