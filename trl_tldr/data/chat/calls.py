"""Tool calls in a chat template: reading them from the assistant's turn, and writing what follows that turn."""

import copy
import inspect
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from trl_tldr.data.chat.conversation import Chat, Messages
from trl_tldr.data.chat.template import ChatEncoder
from trl_tldr.data.chat.turns import QUESTION, REPLY
from trl_tldr.errors import UserError

ADVICE = (
    "Use a model that can call tools, or borrow a template that can, as with `data.chat_template: trl:qwen2_5`. "
    "Your tokenizer needs that template's control tokens, and gets them if you name a chat model there instead."
)
_PROBE_NAME, _PROBE_ARGUMENTS = "look", {"city": REPLY}


class Turn(NamedTuple):
    message: dict[str, Any]
    is_malformed: bool = False  # it opens a call that cannot be read


class CallParser:
    """By the tokenizer's `response_template`, or else by the one of TRL's that fits its chat template."""

    def __init__(self, tokenizer: Any, template: ChatEncoder) -> None:
        self._tokenizer = copy.copy(tokenizer)
        try:
            asked, calling = _probe(template)
        except UserError as error:
            raise UserError(
                f"The chat template has no place for tools, their calls or their results. {ADVICE}"
            ) from error
        for self._tokenizer.response_template in _response_templates(tokenizer):
            with suppress(Exception):  # one for another chat template can fail in any way
                [call] = self._parsed(calling, asked, None)["tool_calls"]
                if (call["function"]["name"], call["function"]["arguments"]) == (_PROBE_NAME, _PROBE_ARGUMENTS):
                    return
        raise UserError(
            f"The chat template's tool calls cannot be read. Set the tokenizer's `response_template`. {ADVICE}"
        )

    def read(self, ids: Sequence[int], before: Sequence[int], tools: list[Any] | None) -> Turn:
        """`ids` are those of one whole turn."""
        try:
            message = self._parsed(ids, before, tools)
            for call in message.get("tool_calls") or ():
                json.dumps(call["function"], ensure_ascii=False).encode()  # JSON can spell half a character
        except Exception:  # the policy can write anything
            return Turn({"role": "assistant"}, is_malformed=True)
        was_parsed = any(value for key, value in message.items() if key not in ("role", "content"))
        return Turn(message, is_malformed=not was_parsed and self._opens_call(ids))

    def _parsed(self, ids: Sequence[int], before: Sequence[int], tools: list[Any] | None) -> dict[str, Any]:
        from trl.chat_template_utils import parse_response

        further = {"tools": tools} if "tools" in inspect.signature(parse_response).parameters else {}
        return parse_response(self._tokenizer, list(ids), prefix=list(before), **further)

    def _opens_call(self, ids: Sequence[int]) -> bool:
        field = self._tokenizer.response_template["fields"]["tool_calls"]
        openings = field.get("open") or []
        patterns = [re.escape(text) for text in ([openings] if isinstance(openings, str) else openings)]
        return re.search(field.get("open_pattern") or "|".join(patterns), self._tokenizer.decode(list(ids))) is not None


def after_results(template: ChatEncoder, results: Messages, options: dict[str, Any]) -> list[int]:
    """See `ChatEncoder.between_turns`. Some templates head a result by its call, which they find by an id."""
    numbered = [result | {"tool_call_id": f"{number:09d}"} for number, result in enumerate(results)]
    return template.between_turns(_calling(numbered), numbered, options)


def after_answer(template: ChatEncoder, reply: dict[str, Any], options: dict[str, Any]) -> list[int]:
    return template.between_turns({"role": "assistant", "content": REPLY}, [reply], options)


def _calling(results: Messages) -> dict[str, Any]:
    calls = [
        {
            "type": "function",
            "id": one["tool_call_id"],
            "function": {"name": one["name"], "arguments": _PROBE_ARGUMENTS},
        }
        for one in results
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _probe(template: ChatEncoder) -> tuple[list[int], list[int]]:
    """The ids of a prompt, and of a turn with one call."""
    result = {"role": "tool", "name": _PROBE_NAME, "tool_call_id": "0" * 9, "content": QUESTION}
    after_results(template, [result], {})
    asked, [calling] = template.split(Chat.of(QUESTION), [Chat([_calling([result])])])
    ends = [at + 1 for at, token in enumerate(calling) if token == template.turns.end_of_call]
    return asked, calling[: min(ends, default=None)]


def _response_templates(tokenizer: Any) -> Iterator[dict[str, Any]]:
    """The likeliest first. Many chat templates that TRL does not know write their calls as one that it does."""
    from trl import chat_template_utils

    if tokenizer.response_template is not None:
        yield tokenizer.response_template
    with suppress(ValueError):
        yield chat_template_utils.add_response_schema(copy.copy(tokenizer)).response_template
    yield from (value for value in vars(chat_template_utils).values() if isinstance(value, dict) and "fields" in value)
