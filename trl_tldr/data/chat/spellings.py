"""Datasets and templates disagree on how reasoning and tool calls are written. These are the ways to try."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from trl_tldr.data.chat.conversation import REASONING_KEYS, THINK_END, Messages

_READS_REASONING_KEY = re.compile(r"""reasoning_content|\.(thinking|reasoning)\b|["'](thinking|reasoning)["']""")


class Spelling(NamedTuple):
    """By default, messages stay as they are, in the tokenizer's own template."""

    reasoning: Literal["as given", "under every key", "in the text"] = "as given"
    calls: Literal["as given", "other arguments", "no content", "both"] = "as given"
    template: str | None = None

    def applied(self, messages: Messages) -> Messages:
        return [self._with_calls(self._with_reasoning(message)) for message in messages]

    def _with_reasoning(self, message: dict[str, Any]) -> dict[str, Any]:
        reasoning = next(filter(None, map(message.get, REASONING_KEYS)), None)
        if self.reasoning == "as given" or reasoning is None:
            return message
        if self.reasoning == "under every key":
            return message | dict.fromkeys(REASONING_KEYS, reasoning)
        return message | {"content": f"<think>\n{reasoning}\n{THINK_END}\n\n{message['content']}"}

    def _with_calls(self, message: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(message.get("tool_calls"), list):
            return message
        if self.calls in ("other arguments", "both"):
            message = message | {"tool_calls": list(map(_with_other_arguments, message["tool_calls"]))}
        if self.calls in ("no content", "both") and not message["content"]:
            message = message | {"content": None}
        return message


AS_GIVEN = Spelling()


def has_more_than_text(messages: Messages) -> bool:
    """Whether they hold reasoning or tool calls, which many templates erase."""
    return any(
        THINK_END in (message.get("content") or "") or any(map(message.get, ("tool_calls", *REASONING_KEYS)))
        for message in messages
        if message["role"] == "assistant"
    )


def spellings(messages: Messages, template: str) -> Iterator[Spelling]:
    """Those that differ for these messages, the least changed first."""
    reasonings: list[Any] = ["as given"]
    if any(message.get(key) for message in messages for key in REASONING_KEYS):
        is_inline = "think>" in template and not _READS_REASONING_KEY.search(template)
        reasonings.append("in the text" if is_inline else "under every key")
    calls: list[Any] = ["as given"]
    if any(message.get("tool_calls") for message in messages):
        calls += ["other arguments", "no content", "both"]
    return (Spelling(reasoning, call) for reasoning in reasonings for call in calls)


def training_template(tokenizer: Any) -> str | None:
    """TRL's variant of a well-known template, which keeps the reasoning that the original erases."""
    from trl.chat_template_utils import get_training_chat_template

    try:
        return get_training_chat_template(tokenizer)
    except ValueError:  # it has none
        return None


def _with_other_arguments(call: Any) -> Any:
    """A mapping for JSON text, and the reverse."""
    if not isinstance(call, dict):
        return call
    if isinstance(call.get("function"), dict):
        return call | {"function": _with_other_arguments(call["function"])}
    if not isinstance(arguments := call.get("arguments", {}), str):
        return call | {"arguments": json.dumps(arguments, ensure_ascii=False, default=str)}
    with suppress(ValueError):
        return call | {"arguments": json.loads(arguments)}
    return call
