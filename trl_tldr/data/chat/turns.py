"""How a template frames the assistant's turn, as seen from the way that it renders a few small conversations."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from trl_tldr.data.chat.conversation import REASONING_KEYS, THINK_END, Messages
from trl_tldr.data.tokens import common_prefix

QUESTION, REPLY, _THOUGHT, _NEXT = "Aardvark", "Zebra", "Quokka", "Narwhal"
_ASKED = {"role": "user", "content": QUESTION}
_ANSWERED = {"role": "assistant", "content": REPLY}
_REASONED = _ANSWERED | dict.fromkeys(REASONING_KEYS, _THOUGHT)
_ASKED_AGAIN = {"role": "user", "content": _NEXT}
_CALL = "123456789"  # Mistral wants an id of nine characters
_RESULT = {"role": "tool", "name": "look", "tool_call_id": _CALL, "content": _NEXT}


class TurnFrame:
    """
    Args:
        render: From messages, and whether the assistant's turn is to be opened, to text. Empty if they are refused.
    """

    def __init__(self, tokenizer: Any, render: Callable[[Messages, bool], str]) -> None:
        self._tokenizer, self._render = tokenizer, render

    @cached_property
    def two_turns(self) -> str:
        return self._render([_ASKED, _ANSWERED, _ASKED_AGAIN], False)

    @property
    def end_of_turn(self) -> int | None:
        """The token that ends an answer. In a few templates it opens the user's next turn."""
        return next(iter(self._answer_ends), None)

    @property
    def end_of_call(self) -> int | None:
        """The token that ends a turn of tool calls."""
        return next(iter(self._call_ends), self.end_of_turn)

    @cached_property
    def ends(self) -> frozenset[int]:
        """Every token with which the assistant hands over, and none that merely parts reasoning, text and calls."""
        return frozenset([*self._answer_ends, *self._call_ends])

    @cached_property
    def closes_last_turn(self) -> bool:
        """Whether an answer ends even if no message follows it."""
        return bool(self._markers(self._render([_ASKED, _ANSWERED], False).partition(REPLY)[2]))

    @cached_property
    def earlier_ends(self) -> frozenset[int]:
        """What can follow a turn's last piece. gpt-oss closes an earlier answer as it closes reasoning."""
        if self.ends.isdisjoint(markers := self._markers(_between(self.two_turns, REPLY, _NEXT))):
            return self.ends.union(markers[:1])
        return self.ends

    def readable(self, ids: Sequence[int]) -> str:
        """A response's text. Reasoning that special tokens set apart, as in gpt-oss, goes between `<think>` tags."""
        plain = self._tokenizer.decode(list(ids), skip_special_tokens=True)
        if self._channels is None:
            return plain
        opens_reasoning, parts, opens_answer = self._channels
        text = self._tokenizer.decode(list(ids), skip_special_tokens=False)
        reasoning, has_answer, answer = text.removeprefix(opens_reasoning).partition(parts)
        if has_answer and reasoning:
            return f"<think>{self._specials.sub('', reasoning)}{THINK_END}{self._specials.sub('', answer)}"
        if opens_answer and text.startswith(opens_answer):
            return self._specials.sub("", text.removeprefix(opens_answer))
        if opens_reasoning and text.startswith(opens_reasoning):
            return "<think>" + self._specials.sub("", reasoning)
        return plain

    @cached_property
    def _channels(self) -> tuple[str, str, str] | None:
        """What opens reasoning, what parts it from the answer, and what opens an answer without any."""
        reasoned, opened = self._render([_ASKED, _REASONED], False), self._render([_ASKED], True)
        parts = _between(reasoned, _THOUGHT, REPLY).strip()
        if not self._specials.search(parts):
            return None
        answered = self._render([_ASKED, _ANSWERED], False)
        return _opening(opened, reasoned, _THOUGHT), parts, _opening(opened, answered, REPLY)

    @cached_property
    def _answer_ends(self) -> list[int]:
        inside = _between(self._render([_ASKED, _REASONED], False), _THOUGHT, REPLY)
        return self._ends_of(self._render([_ASKED, _ANSWERED], False), self.two_turns, inside)

    @cached_property
    def _call_ends(self) -> list[int]:
        """Empty where calls end as an answer does."""
        for as_text in (False, True):
            one, two = _calling([REPLY], as_text), _calling([_THOUGHT, REPLY], as_text)
            if REPLY in (final := self._render([_ASKED, one], False)):
                if not set(self._answer_ends).isdisjoint(self._markers(final.partition(REPLY)[2])):
                    return []
                inside = _between(self._render([_ASKED, two], False), _THOUGHT, REPLY)
                return self._ends_of(final, self._render([_ASKED, one, _RESULT], False), inside)
        return []

    def _ends_of(self, final: str, followed: str, inside: str) -> list[int]:
        """From a turn as a conversation's last, the same before another message, and the text between its parts."""
        last, earlier = self._markers(final.partition(REPLY)[2]), self._markers(_between(followed, REPLY, _NEXT))
        inner = set(self._markers(inside))
        if last and last[-1:] == self._markers(self._render([_ASKED], True))[-1:]:  # it always opens another turn
            last = last[: next((at + 1 for at, token in enumerate(last) if token not in inner), 1)]
        shared = list(common_prefix(last, earlier))
        if closing := [token for token in shared if token not in inner]:
            return closing[-1:]
        ends = [*earlier[len(shared) :][:1], *last[len(shared) :][-1:]]
        return [token for token in ends if token not in inner] or shared[-1:]

    def _markers(self, text: str) -> list[int]:
        ids = self._tokenizer.encode(text, add_special_tokens=False, split_special_tokens=False, verbose=False)
        return [token for token in ids if token in self._added]

    @cached_property
    def _added(self) -> set[int]:
        return {number for text, number in self._tokenizer.get_added_vocab().items() if text.strip()}

    @cached_property
    def _specials(self) -> re.Pattern[str]:
        texts = [token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special]
        return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def _calling(values: list[str], as_text: bool) -> dict[str, Any]:
    """Some templates take arguments only as JSON text, and only in a message without content."""
    arguments = [f'{{"for": "{value}"}}' if as_text else {"for": value} for value in values]
    calls = [{"type": "function", "id": _CALL, "function": {"name": "look", "arguments": one}} for one in arguments]
    return {"role": "assistant", "content": None if as_text else "", "tool_calls": calls}


def _between(text: str, first: str, second: str) -> str:
    between, found, _ = text.partition(first)[2].partition(second)
    return between if found else ""


def _opening(prompt: str, whole: str, piece: str) -> str:
    """What the assistant itself writes before a piece."""
    return whole[len(common_prefix(prompt, whole)) :].partition(piece)[0].strip()
