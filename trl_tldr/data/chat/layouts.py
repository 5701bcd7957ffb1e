"""The layouts that dialogues are published in: TRL's, UltraFeedback's, ShareGPT's, HH-RLHF's and Alpaca's."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from trl_tldr.data.chat.conversation import OPTIONS, TOOLS, Chat, Messages, messages_in, structured
from trl_tldr.data.tokens import common_prefix
from trl_tldr.errors import UserError

CHAT = "_chat"  # a column of the loaders' rows: the prompt's `Chat`, packed
REPLY = "_reply"  # beside it, the packed response if that is more than one message of text

WHOLE_COLUMNS = ("messages", "conversations", "conversation")
TEXT_PROMPTS = ("prompt", "post", "article", "query", "question", "problem")
COLUMNS = (*WHOLE_COLUMNS, *TEXT_PROMPTS, "instruction", "input", "context", "history", "system", TOOLS, OPTIONS)
# HH-RLHF's speakers. A spreadsheet drops the blank lines before the first.
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant):")


class Dialogue(NamedTuple):
    prompt: Chat
    responses: list[str]  # text, or a `Chat` of the messages that answer. Empty text where the row has none
    drop_reason: str | None = None

    @property
    def has_nameless_call(self) -> bool:
        chats = [part for part in (self.prompt, *self.responses) if isinstance(part, Chat)]
        lists = [message.get("tool_calls") for chat in chats for message in chat.messages]
        return not all(_name_of(call) for calls in lists if isinstance(calls, list) for call in calls)


def read_dialogue(row: Mapping[str, Any], answers: Sequence[Any], as_chat: bool = False) -> Dialogue | None:
    """None for a row of plain text.

    Args:
        answers: The cells that hold the row's responses, which are None where it has no such column.
        as_chat: Also read a prompt that is a transcript.
    """
    text = next((row[name] for name in TEXT_PROMPTS if _is_text(row.get(name))), None)
    asked, sides = messages_in(row.get("prompt")), [messages_in(cell) for cell in answers]
    if asked is None and as_chat and (transcript := _transcript(text)):
        asked = transcript[: -1 if transcript[-1] == {"role": "assistant", "content": ""} else None]
    if asked is None and text is not None and not any(sides) and any(cell is not None for cell in answers):
        return None
    whole = next(filter(None, (messages_in(row.get(name)) for name in WHOLE_COLUMNS)), None)
    if whole and not asked and all(cell is None for cell in answers):
        return _split(row, [whole])

    given = asked or whole or (_instruction(row) if text is None else None)
    if given is None and text is None:
        sides = [side or _transcript(cell) for side, cell in zip(sides, answers, strict=True)]
    if any(sides) and not all(sides) and not given:
        return Dialogue(Chat(next(filter(None, sides))), [], "empty completion")
    listed = [side for side in sides if side]
    is_after_prompt = bool(asked and listed) and _said(listed[0][: len(asked or ())]) != _said(asked or [])
    if listed and not is_after_prompt and (listed[0][0]["role"] != "assistant" or not (given or text)):
        return _split(row, listed)  # each side is a whole conversation
    if given is None and not listed:
        return None
    prompt = chat_in(row, given or [{"role": "user", "content": text}])
    cells = zip(sides, answers, strict=True)
    return Dialogue(prompt, [Chat(side) if side else "" if cell is None else cell for side, cell in cells])


def chat_in(row: Mapping[str, Any], messages: Messages) -> Chat:
    """With the row's system prompt, tools and options."""
    if _is_text(row.get("system")) and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": row["system"]}, *messages]
    return Chat(messages, row.get(TOOLS), row.get(OPTIONS))


def prompt_of(row: Mapping[str, Any]) -> str | None:
    """The prompt of a row that a trainer was given, as text or as a `Chat`. None if it has only token ids."""
    if row.get(CHAT):
        return Chat.unpack(row[CHAT])
    chosen, prompt = messages_in(row.get("chosen")), row.get("prompt")
    if isinstance(prompt, str) and prompt and not (chosen or any(map(messages_in, map(row.get, WHOLE_COLUMNS)))):
        return prompt
    dialogue = read_dialogue(row, [None]) or read_dialogue(row, [chosen])
    return dialogue and dialogue.prompt


def _split(row: Mapping[str, Any], sides: list[Messages]) -> Dialogue:
    """Whole conversations, which share all but the assistant's last turn or turns."""
    if len(sides) == 1 and sides[0][-1]["role"] != "assistant":
        return Dialogue(chat_in(row, sides[0]), [""])
    shared = len(common_prefix(_said(sides[0]), *(_said(side[:-1]) for side in sides)))
    if not shared:
        reason = "empty prompt" if min(map(len, sides)) == 1 else "sides differ before the last turn"
        return Dialogue(Chat(sides[0]), [], reason)
    prompt, responses = chat_in(row, sides[0][:shared]), [side[shared:] for side in sides]
    if any(response[-1]["role"] != "assistant" for response in responses):
        return Dialogue(prompt, [], "empty completion")
    is_fair = all(response[0]["role"] == "assistant" for response in responses) and not prompt.is_begun
    return Dialogue(prompt, list(map(Chat, responses)), None if is_fair else "sides differ before the last turn")


def _said(messages: Messages) -> list[tuple[Any, ...]]:
    """Without such keys as an id or a time, in which two copies of a message may differ."""
    return [(message["role"], message["content"], message.get("tool_calls")) for message in messages]


def _transcript(cell: Any) -> Messages | None:
    parts = _SPEAKER.split(cell.replace("\r\n", "\n")) if isinstance(cell, str) else []
    if len(parts) < 5 or parts[0] or parts[1] != "Human":
        return None
    messages: Messages = []
    for speaker, text in zip(parts[1::2], map(str.strip, parts[2::2]), strict=True):
        role = "user" if speaker == "Human" else "assistant"
        if messages and messages[-1]["role"] == role:  # the speaker wrote the label itself
            messages[-1]["content"] = f"{messages[-1]['content']}\n\n{speaker}: {text}".strip()
        else:
            messages.append({"role": role, "content": text})
    return messages


def _instruction(row: Mapping[str, Any]) -> Messages | None:
    if "instruction" not in row:
        return None
    history = structured(row.get("history"), "history", list) or []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UserError(f"`history` is {history!r:.60}, but must be a list of [instruction, output] pairs.")
    parts = (row.get(name) for name in ("instruction", "input", "context"))
    last = "\n\n".join(str(part) for part in parts if part is not None and part == part and str(part).strip())
    texts = [*(str(text) for pair in history for text in pair), last]
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def _name_of(call: Any) -> str | None:
    function = call.get("function", call) if isinstance(call, dict) else None
    return function["name"] if isinstance(function, dict) and _is_text(function.get("name")) else None


def _is_text(cell: Any) -> bool:
    return isinstance(cell, str) and bool(cell.strip())
