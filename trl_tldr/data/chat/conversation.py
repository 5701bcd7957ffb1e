"""A conversation, and reading messages from a cell of any file."""

import ast
import json
import re
from typing import Any

from trl_tldr.errors import UserError

Messages = list[dict[str, Any]]

TOOLS, OPTIONS = "tools", "chat_template_kwargs"  # columns beside the messages
REASONING_KEYS, THINK_END = ("reasoning_content", "thinking", "reasoning"), "</think>"  # beside a text, or within it
ROLES = {"human": "user", "prompter": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}
ROLES |= {"model": "assistant", "observation": "tool"}
_SPELLED_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["'](role|content|from|value)["']\s*:""", re.IGNORECASE)
_SPEAKERS = re.compile(r"""["'](role|from)["']\s*:\s*["'](user|human|assistant|gpt|system)["']""", re.IGNORECASE)


class Chat(str):
    """Messages, with the tools and options for their template.

    As a string it is their transcript, or the text of a lone message. So judges, ballots and reports show a
    conversation as they show any prompt, and only what tokenises has to tell the two apart.
    """

    messages: Messages
    tools: list[Any] | None
    options: dict[str, Any]

    def __new__(cls, messages: Messages, tools: Any = None, options: Any = None) -> "Chat":
        tools, options = structured(tools, TOOLS, list), structured(options, OPTIONS, dict)
        lines = [f"Tools: {_as_json(tools)}"] if tools else []
        lines += [f"{message['role'].capitalize()}: {_text_of(message)}" for message in messages]
        chat = super().__new__(cls, _text_of(messages[0]) if len(lines) == len(messages) == 1 else "\n\n".join(lines))
        chat.messages, chat.tools, chat.options = messages, tools or None, options or {}
        return chat

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.messages, self.tools, self.options

    @classmethod
    def of(cls, prompt: str) -> "Chat":
        """Text becomes one message of the user's."""
        return prompt if isinstance(prompt, Chat) else cls([{"role": "user", "content": prompt}])

    @classmethod
    def unpack(cls, packed: str) -> "Chat":
        return cls(*json.loads(packed))

    def packed(self) -> str:
        return _as_json(self.__getnewargs__())

    def columns(self) -> dict[str, Any]:
        """As a row in TRL's layout."""
        beside = {TOOLS: self.tools, OPTIONS: self.options}
        return {"prompt": self.messages} | {name: value for name, value in beside.items() if value}

    def with_messages(self, messages: Messages) -> "Chat":
        return Chat(messages, self.tools, self.options)

    def turns_of(self, role: str) -> list[int]:
        return [at for at, message in enumerate(self.messages) if message["role"] == role]

    def from_turn(self, number: int) -> "Chat":
        """Without what comes before this turn of the user's, but for the system prompt."""
        starts = self.turns_of("user")
        system = [message for message in self.messages[: starts[0]] if message["role"] in ("system", "developer")]
        return self.with_messages(system + self.messages[starts[number] :]) if number else self

    @property
    def is_begun(self) -> bool:
        """Whether a response goes on with an assistant's turn that is already there."""
        return self.messages[-1]["role"] == "assistant"

    def answered(self, response: str) -> "Chat":
        reply = response.messages if isinstance(response, Chat) else [{"role": "assistant", "content": response}]
        *earlier, last = self.messages
        if self.is_begun and reply[0]["role"] == "assistant":
            joined = last | reply[0] | {"content": last["content"] + reply[0]["content"]}
            return self.with_messages([*earlier, joined, *reply[1:]])
        return self.with_messages([*self.messages, *reply])


def answered(prompt: str, response: str) -> str:
    """A prompt and its response as one text."""
    if isinstance(prompt, Chat) and len(prompt.messages) > 1:
        return str(prompt.answered(response))
    return prompt + ("" if prompt[-1:].isspace() else " ") + response.strip()


def messages_in(cell: Any) -> Messages | None:
    """From TRL's `role` and `content` or ShareGPT's `from` and `value`, also as a table spells them. None is text."""
    if isinstance(cell, str):
        is_spelled = _SPELLED_MESSAGES.match(cell) and _SPEAKERS.search(cell)  # other JSON may be a response
        cell = _parsed(cell, "a list of messages") if is_spelled else None
    listed = [cell] if isinstance(cell, dict) else cell
    if not (isinstance(listed, list | tuple) and listed and isinstance(listed[0], dict)):
        return None
    return list(map(_message, listed)) if {"role", "from"} & {str(key).lower() for key in listed[0]} else None


def chat_or_text(row: dict[str, Any]) -> dict[str, Any]:
    """The reverse of `Chat.columns`."""
    if (messages := messages_in(row.get("prompt"))) is None:
        return row
    others = {name: value for name, value in row.items() if name not in (TOOLS, OPTIONS)}
    return others | {"prompt": Chat(messages, row.get(TOOLS), row.get(OPTIONS))}


def _message(given: Any) -> dict[str, Any]:
    fields = {str(key).lower(): value for key, value in given.items()} if isinstance(given, dict) else {}
    is_blank = fields.keys().isdisjoint(("content", "value", "tool_calls"))
    fields = _without_nulls(fields)
    role, content = fields.pop("role", fields.pop("from", None)), fields.pop("content", fields.pop("value", ""))
    if not isinstance(role, str) or is_blank:
        raise UserError(f"the message {given!r:.60} needs a `role` and a `content`, or a `from` and a `value`.")
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str | int | float):
        raise UserError(f"a message holds {content!r:.60}, but only text can be read.")
    if not re.fullmatch(r"[a-z_-]+", role := role.strip().lower()):  # templates skip roles that they don't know
        raise UserError(f"a message's role is {role!r:.40}, but must be a word such as system, user or assistant.")
    if role == "function_call":  # ShareGPT's, with one call or a list of them as JSON
        calls = _parsed(str(content), "a function call")
        calls = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
        return {"role": "assistant", "content": "", "tool_calls": calls}
    return {"role": ROLES.get(role, role), "content": str(content)} | fields


def _without_nulls(value: Any) -> Any:
    """Arrow gives every mapping the keys of all the others in its column. A schema's `default` may really be null."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None or key == "default"}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def structured(cell: Any, name: str, kind: type) -> Any:
    value = _parsed(cell, f"`{name}`") if isinstance(cell, str) and cell.strip() else cell
    if not value or value != value or isinstance(value, str):
        return None
    if not isinstance(value, kind):
        raise UserError(f"`{name}` is {value!r:.60}, but must be a {'list' if kind is list else 'mapping'}.")
    return _without_nulls(value) if isinstance(value, dict) or name == TOOLS else value


def _parsed(text: str, what: str) -> Any:
    for parse in (json.loads, ast.literal_eval):  # pandas writes the second
        try:
            return parse(text.strip())
        except (ValueError, SyntaxError, RecursionError, MemoryError):
            continue
    raise UserError(f"{text!r:.60} should be {what}, but is not valid JSON. A spreadsheet may have cut it short.")


def _text_of(message: dict[str, Any]) -> str:
    return message["content"] + (_as_json(message["tool_calls"]) if message.get("tool_calls") else "")


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
