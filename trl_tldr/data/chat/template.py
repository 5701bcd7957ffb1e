"""A tokenizer's chat template: the ids of a conversation, the token that ends a turn, and borrowing one."""

import inspect
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from os.path import expanduser
from pathlib import Path
from typing import Any

from trl_tldr.data.chat.conversation import OPTIONS, Chat
from trl_tldr.data.tokens import TextEncoder, common_prefix
from trl_tldr.errors import UserError

NO_TEMPLATE = (
    "The rows are conversations, but the tokenizer has no chat template. Use a chat model, or borrow the template of "
    "one with `data.chat_template`."
)
_REPLY = "Zebra"
_PROBE = Chat([{"role": "user", "content": "Ant"}])


class RefusedChatError(UserError):
    """The template does not take this one conversation, as when its roles do not alternate."""


class ChatEncoder:
    """Gives the ids of `apply_chat_template`, except that a control token spelled out in a message stays text."""

    def __init__(self, tokenizer: Any) -> None:
        if tokenizer.chat_template is None:
            raise UserError(NO_TEMPLATE)
        self._tokenizer, self._shown_roles = tokenizer, {"user", "assistant"}
        self._reserved = {*inspect.signature(tokenizer.apply_chat_template).parameters} - {"documents", "kwargs"}

    def prompt(self, chat: Chat) -> list[int]:
        """Up to where the assistant writes."""
        return self.ids(chat, add_generation_prompt=not chat.is_begun, continue_final_message=chat.is_begun)

    def split(self, chat: Chat, responses: Sequence[str]) -> tuple[list[int], list[list[int]]]:
        """The prompt's ids and each response's. Joined, they are those of the whole conversation.

        The prompt is shorter than `prompt` gives where a template opens a new turn otherwise than a finished one.
        """
        wholes = [self.ids(chat.answered(response)) for response in responses]
        shared = max(len(common_prefix(self.prompt(chat), *(whole[:-1] for whole in wholes))), 1)
        return wholes[0][:shared], [whole[shared:] for whole in wholes]

    def assistant_mask(self, chat: Chat, ids: list[int]) -> list[int]:
        """1 on what the assistant wrote among a whole conversation's `ids`, with the token that ends each turn."""
        mask, turns = [0] * len(ids), [turn for turn in chat.turns_of("assistant") if turn]
        for turn in turns:
            start = len(common_prefix(self.prompt(chat.with_messages(chat.messages[:turn])), ids))
            end = next((at + 1 for at in range(start, len(ids)) if ids[at] in self.stop_tokens), len(ids))
            mask[start:end] = [1] * (end - start)
        return mask

    def spells_control_token(self, text: str) -> bool:
        return self._controls.search(text) is not None

    @cached_property
    def end_of_turn(self) -> int | None:
        """The first added token after the assistant's text. In a few templates it opens the user's next turn."""
        after = self._encode(self._two_turns.partition(_REPLY)[2])
        added = {number for text, number in self._tokenizer.get_added_vocab().items() if text.strip()}
        return next((token for token in after if token in added), None)

    @property
    def stop_tokens(self) -> set[int]:
        return {token for token in (self.end_of_turn, self._tokenizer.eos_token_id) if token is not None}

    def is_that_of(self, tokenizer: Any) -> bool:
        return self._tokenizer.chat_template == tokenizer.chat_template

    def is_prompt(self, ids: Sequence[int]) -> bool:
        """Whether these ids end as this template's prompts do."""
        return list(ids[-len(self._frame[0]) :]) == self._frame[0]

    def closed(self, response: tuple[int, ...]) -> tuple[int, ...]:
        """With what follows its stop token in a finished turn."""
        return (*response, *self._frame[1]) if response[-1:] == (self.end_of_turn,) else response

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        if not self._two_turns:
            return [], []
        asked, whole = self.prompt(_PROBE), self.ids(_PROBE.answered(_REPLY))
        opening = asked[len(common_prefix(asked, self.ids(_PROBE))) :]
        ends = [at for at, token in enumerate(whole) if token == self.end_of_turn and at >= len(asked)]
        return opening or asked[-1:], whole[ends[0] + 1 :] if ends else []

    @cached_property
    def _two_turns(self) -> str:
        try:
            return self._render(_PROBE.with_messages([*_PROBE.answered(_REPLY).messages, *_PROBE.messages]))
        except RefusedChatError:
            return ""

    @cached_property
    def _controls(self) -> re.Pattern[str]:
        """Special tokens, and the turn markers of templates that do not call theirs special. Not those of reasoning."""
        rendered, added = self._two_turns, self._tokenizer.added_tokens_decoder.values()
        markers = (t.content for t in added if t.special or (t.content in rendered and "think" not in t.content))
        texts = {text for text in (*markers, *self._tokenizer.all_special_tokens) if len(text.strip()) > 1}
        return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")

    @cached_property
    def _plain(self) -> TextEncoder:
        return TextEncoder(self._tokenizer, keeps_special_tokens=True)

    def ids(self, chat: Chat, **options: bool) -> list[int]:
        """`options` are those of `apply_chat_template`."""
        if not self.spells_control_token(chat.packed()):
            return self._encode(self._render(chat, **options))
        # Each one is cut in two, and the pieces are tokenised apart, so that none can hold it whole.
        cut = next(mark for mark in _marks() if mark not in chat.packed())
        marked = Chat(*self._with_cuts([chat.messages, chat.tools, chat.options], cut))
        first, *others = self._render(marked, **options).split(cut)
        pieces = self._plain.continuations(["\n"] * len(others), others)
        return self._encode(first) + [token for piece in pieces for token in piece]

    def _with_cuts(self, value: Any, cut: str) -> Any:
        def halved(found: re.Match[str]) -> str:
            edge = re.search(r"(?<=.)\b(?=.)", found[0])  # where a tokenizer would split it anyway
            at = edge.start() if edge else 1
            return found[0][:at] + cut + self._controls.sub(halved, found[0][at:])

        if isinstance(value, dict):
            return {self._with_cuts(key, cut): self._with_cuts(item, cut) for key, item in value.items()}
        if isinstance(value, list):
            return [self._with_cuts(item, cut) for item in value]
        return self._controls.sub(halved, value) if isinstance(value, str) else value

    def _render(self, chat: Chat, **options: bool) -> str:
        """Many templates pass over a role that they do not know, without an error."""
        text = self._filled(chat, **options)
        for role in sorted({m["role"] for m in chat.messages if m["content"].strip()} - self._shown_roles):
            changed = [m | {"content": _REPLY} if m["role"] == role else m for m in chat.messages]
            if self._filled(chat.with_messages(changed), **options) == text:
                raise RefusedChatError(f"refused by the chat template: it has no place for the role `{role}`")
            self._shown_roles.add(role)
        return text

    def _filled(self, chat: Chat, **options: bool) -> str:
        if reserved := self._reserved.intersection(chat.options):
            raise UserError(f"`{OPTIONS}` has `{min(reserved)}`, which is no variable of a template. Remove it.")
        try:
            return self._tokenizer.apply_chat_template(
                chat.messages, tools=chat.tools, tokenize=False, **options, **chat.options
            )
        except Exception as error:  # a template is the model's own code
            raise RefusedChatError(f"refused by the chat template: {str(error).splitlines()[0]:.100}") from error

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False, verbose=False)


def _marks() -> Iterator[str]:
    return map(chr, range(0xF0000, 0x110000))  # for private use


def borrow_template(tokenizer: Any, source: str | None) -> None:
    """Give a tokenizer the template in a .jinja file, or that of another model with the control tokens that it uses."""
    if source is None or vars(tokenizer).get("_borrowed_from") == source:
        return
    from transformers import AutoTokenizer

    try:
        if source.lower().endswith((".jinja", ".j2")):
            tokenizer.chat_template = Path(expanduser(source)).read_text(encoding="utf-8-sig")
        else:
            _adopt(tokenizer, AutoTokenizer.from_pretrained(expanduser(source), trust_remote_code=False))
    except (OSError, ValueError) as error:
        raise UserError(f"`data.chat_template` cannot be read from '{source}': {str(error).splitlines()[0]}") from error
    tokenizer._borrowed_from = source


def _adopt(tokenizer: Any, lender: Any) -> None:
    if lender.chat_template is None:
        raise ValueError("it has no chat template.")
    tokenizer.chat_template = template = lender.get_chat_template()
    tokenizer.add_tokens(
        [t for t in lender.added_tokens_decoder.values() if t.content.strip() and t.content in template]
    )
