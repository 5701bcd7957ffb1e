"""A response as a judge reads it. Its tags say who wrote what, so nothing that was written can spell one."""

import json
from typing import Any

from trl_tldr.data.chat.conversation import REASONING_KEYS, Chat, Messages
from trl_tldr.llm.templates import escape_tags

_TAGS = ("turn", "call")


def messages_of(response: Any) -> Messages:
    """From text, a `Chat`, or the messages that a reward function gets."""
    if isinstance(response, Chat):
        return response.messages
    return [{"role": "assistant", "content": response}] if isinstance(response, str) else list(response)


def transcript(messages: Messages) -> str:
    """A lone reply is just its text."""
    if len(messages) == 1:
        return _text_of(messages[0])
    return "\n".join(f"<turn {_author_of(message)}>\n{_text_of(message)}\n</turn>" for message in messages)


def _author_of(message: dict[str, Any]) -> str:
    """A tool's name is the policy's own text, if the policy called one that is not there."""
    named = (key for key in ("role", "name") if message.get(key))
    return " ".join(f"{key}={_escaped(_as_json(str(message[key])))}" for key in named)


def _text_of(message: dict[str, Any]) -> str:
    thoughts = "".join(f"<think>{message[key]}</think>" for key in REASONING_KEYS if message.get(key))
    content = message.get("content")
    text = thoughts + ("" if content is None else content if isinstance(content, str) else _as_json(content))
    calls = (call.get("function", call) for call in message.get("tool_calls") or ())
    return "\n".join(filter(None, [_escaped(text), *(f"<call>{_escaped(_as_json(call))}</call>" for call in calls)]))


def _escaped(text: str) -> str:
    return escape_tags(text, _TAGS)


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
