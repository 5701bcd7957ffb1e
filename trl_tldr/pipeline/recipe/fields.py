"""Checking a recipe's keys and values against the fields of a config class."""

import dataclasses
import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import yaml
from pydantic import ConfigDict, TypeAdapter, ValidationError

from trl_tldr.errors import UserError
from trl_tldr.pipeline.recipe.files import parse_yaml, suggestion


class Typed(str):
    """A value from the command line. Whether `1`, `no` or `a: b` is text depends on the field that it is for."""


def field_types(config_class: Any) -> dict[str, Any]:
    # From the annotations, because `HfArgumentParser` strips None from the type of every field that it sees.
    types = {name: kind for base in config_class.__mro__[::-1] for name, kind in inspect.get_annotations(base).items()}
    return {spec.name: types[spec.name] for spec in dataclasses.fields(config_class) if spec.init}


def field_defaults(config_class: Any) -> dict[str, Any]:
    return {
        spec.name: spec.default if spec.default_factory is dataclasses.MISSING else spec.default_factory()
        for spec in dataclasses.fields(config_class)
    }


def checked(values: dict[str, Any], types: dict[str, Any], section: str = "") -> dict[str, Any]:
    """The values in their fields' types. An unknown key or an unfit value is an error."""
    prefix = f"{section}." if section else ""
    require_known(values, types, prefix)
    return {name: _convert(value, types[name], prefix + name) for name, value in values.items()}


def require_known(names: Iterable[Any], known: Iterable[str], prefix: str = "", hint: str = "") -> None:
    for name in names:
        if name not in known:
            raise UserError(f"Unknown key `{prefix}{name}`.{suggestion(str(name), known) or hint}")


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each single value in nested mappings and lists, with its dotted key. A list's items share the list's."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from leaves(item, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        for item in value:
            yield from leaves(item, key)
    else:
        yield key, value


def _convert(value: Any, annotation: Any, key: str) -> Any:
    adapter = TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False))
    problems = []
    for reading in _readings(value):
        try:
            converted = adapter.validate_python(reading)
        except ValidationError as error:
            problems.append(error.errors()[0]["msg"])
            continue
        if isinstance(reading, bool) and not isinstance(converted, bool):
            problems.append("Input should be a number")
            continue
        return reading if type(reading) is int and type(converted) is float else converted
    raise UserError(f"`{key}` cannot be {value!r}: {problems[0].replace('Input should', 'it should')}.")


def _readings(value: Any) -> list[Any]:
    """What a value might mean, likeliest first."""
    if isinstance(value, dict):  # `--data.columns.prompt question`
        return [{name: _readings(item)[0] for name, item in value.items()}, value]
    if not isinstance(value, str):
        return [value]
    text = str(value)
    readings: list[Any] = [text, [item.strip() for item in text.split(",")]]
    if text == "None":
        return [None, *readings]
    with suppress(yaml.YAMLError):
        if isinstance(value, Typed) and text and not isinstance(parsed := parse_yaml(text), str):
            readings.insert(0, parsed)
    return readings
