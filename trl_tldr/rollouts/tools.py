"""A function that the policy may call: how it is described, and what the policy reads if a call fails."""

import inspect
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError

from trl_tldr.errors import UserError
from trl_tldr.rollouts.activity import Failure
from trl_tldr.rollouts.workers import TimeLimitError, Worker

LONGEST_ERROR = 300  # characters


class Result(NamedTuple):
    name: str
    text: str
    failure: Failure | None = None


def failed(name: str, failure: Failure, reason: str) -> Result:
    """In the form that TRL gives an error."""
    reason = reason if len(reason) <= LONGEST_ERROR else f"{reason[:LONGEST_ERROR]} [...]"
    return Result(as_text(name)[:LONGEST_ERROR], str({"error": as_text(reason)}), failure)


def as_text(value: Any) -> str:
    """Content blocks are joined. Half a Unicode character, which no tokenizer takes, becomes a question mark."""
    if isinstance(value, list) and value and all(isinstance(part, dict) and "type" in part for part in value):
        if all(part["type"] == "text" and "text" in part for part in value):
            value = "".join(str(part["text"]) for part in value)
        elif any(part["type"] == "image" and "image" in part for part in value):
            raise UserError("trl_tldr trains on text only, so a tool or an environment cannot return images.")
    return str(value).encode(errors="replace").decode()


class Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        from transformers.utils import get_json_schema

        if not inspect.isroutine(inspect.unwrap(function)):
            raise UserError(f"A tool is a function or a method, not {function!r:.80}. Wrap it in a function.")
        self.function, self.name = function, function.__name__
        try:
            self.schema: dict[str, Any] = get_json_schema(function)
            hints, self._parameters = get_type_hints(function), self.schema["function"]["parameters"]
            config = ConfigDict(arbitrary_types_allowed=True)
            self._types = {name: TypeAdapter(hints[name], config=config) for name in self._parameters["properties"]}
        except Exception as error:  # transformers has several classes for it
            raise UserError(
                f"The tool `{self.name}` cannot be described to the model: {str(error).rstrip('.')}. It needs type "
                "hints, and a docstring whose `Args:` explains each argument."
            ) from error

    def call(self, arguments: Any, worker: Worker, timeout: float | None) -> Result:
        if fault := self._fault_in(arguments):
            return failed(self.name, "bad_arguments", fault)
        arguments = {name: self._as_hinted(name, value) for name, value in arguments.items()}
        try:
            return Result(self.name, as_text(worker.call(partial(self.function, **arguments), timeout)))
        except TimeLimitError:
            return failed(self.name, "timeout", f"There was no result after {timeout:g} seconds.")
        except UserError:  # of the set-up, which the policy can do nothing about
            raise
        except BaseException as error:  # even `sys.exit`. This is never the main thread
            return failed(self.name, "error", str(error) or type(error).__name__)

    def _as_hinted(self, name: str, value: Any) -> Any:
        """An Enum's member, for one. What JSON can hold stays as the model wrote it, so that 3 does not become 3.0."""
        hinted = value if value is None else self._types[name].validate_json(json.dumps(value), strict=True)
        return value if _is_json(hinted) else hinted

    def _fault_in(self, arguments: Any) -> str | None:
        known = self._parameters["properties"]
        if not isinstance(arguments, Mapping):
            return "The arguments must be an object."
        for name in self._parameters.get("required", ()):
            if name not in arguments:
                return f"The argument {name} is missing."
        for name, value in arguments.items():
            if name not in known:
                return f"There is no argument {name}."
            if value is None and known[name].get("nullable"):
                continue
            try:
                self._types[name].validate_json(json.dumps(value), strict=True)
            except ValidationError as error:
                return f"The argument {name} is wrong: {error.errors()[0]['msg']}."
            if value not in known[name].get("enum", [value]):
                return f"The argument {name} must be one of {known[name]['enum']}."
        return None


def _is_json(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_json, [*value, *value.values()]))
    if type(value) is list:
        return all(map(_is_json, value))
    return value is None or type(value) in (str, int, float, bool)


def by_name(tools: list[Tool]) -> dict[str, Tool]:
    named = {tool.name: tool for tool in tools}
    for tool in tools:
        if named[tool.name] is not tool:
            raise UserError(f"Two tools are named `{tool.name}`, so the model could not tell them apart. Rename one.")
    return named
