"""Following a conversation through a template: a mark in each piece shows whether and where it comes out."""

import re
from itertools import count
from typing import Any, Literal, NamedTuple

from trl_tldr.data.chat.conversation import REASONING_KEYS, THINK_END, Messages

Kind = Literal["text", "reasoning", "tool call", "arguments"]


class Piece(NamedTuple):
    turn: int
    kind: Kind
    mark: str


class MarkedMessages:
    """A template renders `messages` as it does those that were given, but for the marks."""

    def __init__(self, messages: Messages) -> None:
        spelled = repr(messages)
        self._stem = next(stem for number in count() if (stem := f"zq{number}x") not in spelled)
        self.pieces: list[Piece] = []
        self.messages = [self._message(turn, message) for turn, message in enumerate(messages)]

    def unmarked(self, text: str) -> str:
        return re.sub(rf"{self._stem}\d+x", "", text)

    def places(self, text: str) -> dict[Piece, int]:
        """Where each piece that a rendering shows has its mark."""
        return {piece: text.index(piece.mark) for piece in self.pieces if piece.mark in text}

    def _mark(self, turn: int, kind: Kind) -> str:
        self.pieces.append(Piece(turn, kind, f"{self._stem}{len(self.pieces)}x"))
        return self.pieces[-1].mark

    def _message(self, turn: int, message: dict[str, Any]) -> dict[str, Any]:
        marked = dict(message)
        # The copies of one reasoning under several keys share a mark, because a template reads only one of them.
        keys = [key for key in REASONING_KEYS if isinstance(message.get(key), str) and message[key].strip()]
        marks = {text: self._mark(turn, "reasoning") for text in dict.fromkeys(message[key] for key in keys)}
        marked |= {key: _inserted(message[key], marks[message[key]]) for key in keys}
        reasoning, end, answer = message["content"].rpartition(THINK_END)
        before, opening, reasoning = reasoning.rpartition("<think>")
        marked["content"] = (
            before + opening + self._text(turn, "reasoning", reasoning) + end + self._text(turn, "text", answer)
        )
        if isinstance(message.get("tool_calls"), list):
            marked["tool_calls"] = [self._call(turn, call) for call in message["tool_calls"]]
        elif message.get("tool_calls"):
            marked["tool_calls"] = self._text(turn, "tool call", str(message["tool_calls"]))
        return marked

    def _text(self, turn: int, kind: Kind, text: str) -> str:
        return _inserted(text, self._mark(turn, kind)) if text.strip() else text

    def _call(self, turn: int, call: Any) -> Any:
        if not isinstance(call, dict):
            return self._text(turn, "tool call", str(call))
        if isinstance(call.get("function"), dict):
            return call | {"function": self._call(turn, call["function"])}
        marked = call | {"name": f"{call.get('name', '')}{self._mark(turn, 'tool call')}"}
        if call.get("arguments"):
            marked["arguments"] = self._arguments(turn, call["arguments"])
        return marked

    def _arguments(self, turn: int, arguments: Any) -> Any:
        if isinstance(arguments, dict):
            last = max(arguments, key=str.lower)  # which stays the last for a template that sorts them
            return {key + self._mark(turn, "arguments") if key == last else key: arguments[key] for key in arguments}
        key = re.search(r'"[^"]*(?="\s*:)', arguments) if isinstance(arguments, str) else None
        if key is None:
            return arguments
        return arguments[: key.end()] + self._mark(turn, "arguments") + arguments[key.end() :]


def _inserted(text: str, mark: str) -> str:
    """After the first word, since templates trim a text and look at how it starts and ends."""
    return re.sub(r"\S+", lambda word: word[0] + mark, text, count=1)
