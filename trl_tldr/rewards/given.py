"""Reward functions that a recipe is given as Python objects, as from a notebook, and telling when one has changed."""

import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from trl_tldr.fingerprints import Fingerprint, checksum, text_checksum
from trl_tldr.rewards.imports import user_files


@dataclass(frozen=True)
class GivenFunction:
    """It offers what a `NamedFunction` does. The object itself is called, so it keeps its state."""

    identity: str
    function: Callable[..., Any]
    scope = nullcontext

    def fingerprint(self) -> Fingerprint:
        """Of its code, of the code beside it that it uses, and of the user's modules that any of that names."""
        return _Reader(self.function).code

    def variables(self) -> dict[str, str]:
        """The checksum of each default, attribute and outer variable that this code reads."""
        return _Reader(self.function).variables


class _Reader:
    """Follows the names that a function uses. Its place in a file or a cell plays no part."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.code: Fingerprint = {}
        self.variables: dict[str, str] = {}
        self._seen: dict[int, Any] = {}
        self._home: str | None = None  # the module that the function is in
        self._read("self", function)

    def _read(self, name: str, value: Any) -> None:
        if not (callable(value) or inspect.ismodule(value)):
            self._note(self.variables, name, json.dumps(_plain(value, ())))
            return
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        for part_name, part in self._parts_of(value):
            self._read(part_name, part)

    def _parts_of(self, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, partial):
            yield from {"func": value.func, "args": value.args, **value.keywords}.items()
        elif inspect.ismethod(value):
            yield "class", value.__self__ if inspect.isclass(value.__self__) else type(value.__self__)
            yield from _attributes(value.__self__)
        elif hasattr(value, "__wrapped__") and not isinstance(value, FunctionType):  # as `functools.cache` gives
            yield "wrapped", value.__wrapped__
        elif inspect.ismodule(value) or not self._is_at_home(value):
            module = inspect.getmodule(value)
            files = {} if module is None else user_files(module)
            self.code |= {f"the module {name}": checksum(file) for name, file in files.items()}
            if isinstance(value, FunctionType):  # a decorator from elsewhere may hold the user's function
                yield from _enclosed(value)
        elif isinstance(value, FunctionType):
            self._note(self.code, f"the code of {value.__name__}", _code_text(value.__code__))
            yield from _enclosed(value)
            yield from _globals_of(value)
        else:
            yield from [] if inspect.isclass(value) else [("class", type(value))]
            yield from _attributes(value)

    def _is_at_home(self, value: Any) -> bool:
        module = value.__globals__.get("__name__") if isinstance(value, FunctionType) else value.__module__
        self._home = self._home or module
        return module == self._home

    @staticmethod
    def _note(checksums: dict[str, str], name: str, text: str) -> None:
        checksums[name] = text_checksum(checksums.get(name, "") + text)  # several may have one name


def _enclosed(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Its defaults, and the variables of the function that made it."""
    for parameter in inspect.signature(function, follow_wrapped=False).parameters.values():
        if parameter.default is not parameter.empty:
            yield parameter.name, parameter.default
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # it has no value yet
            continue


def _globals_of(function: FunctionType) -> Iterator[tuple[str, Any]]:
    codes, names = [function.__code__], set[str]()
    while codes:
        names.update((code := codes.pop()).co_names)
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return ((name, function.__globals__[name]) for name in sorted(names) if name in function.__globals__)


def _attributes(owner: Any) -> Iterator[tuple[str, Any]]:
    for name, value in getattr(owner, "__dict__", {}).items():
        if isinstance(value, FunctionType) or not name.startswith("__"):
            yield name, value


def _code_text(code: CodeType) -> str:
    constants = [_code_text(one) if isinstance(one, CodeType) else _plain(one, ()) for one in code.co_consts]
    return json.dumps([code.co_code.hex(), code.co_names, code.co_varnames, constants])


def _plain(value: Any, within: tuple[int, ...]) -> Any:
    """Data as JSON that is the same in every process. Any other object, such as a client, goes by its type alone."""
    if isinstance(value, str | bytes | int | float | None):
        return repr(value)
    if isinstance(value, re.Pattern):
        return [repr(value.pattern), value.flags]
    if id(value) in within:
        return "itself"
    within = (*within, id(value))
    if isinstance(value, Mapping):
        return [[_plain(key, within), _plain(item, within)] for key, item in value.items()]
    if isinstance(value, set | frozenset):
        return sorted(json.dumps(_plain(item, within)) for item in value)
    if isinstance(value, list | tuple):
        return [_plain(item, within) for item in value]
    return _code_text(value.__code__) if isinstance(value, FunctionType) else type(value).__name__
