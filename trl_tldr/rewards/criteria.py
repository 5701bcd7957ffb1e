"""A rubric's weighted criteria: reading them from a recipe, a file or a cell, and how they add up to a score."""

import ast
import io
import json
import math
import re
import tokenize
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from trl_tldr.data.files import format_of, read_text, rows_in
from trl_tldr.data.tables import column_key
from trl_tldr.errors import UserError

LONGEST_NAME = 40  # characters of a text that stand for it in the logs
# Each key of a criterion, with the words that published rubrics have for it. They also have labels that decide nothing.
_KEYS = {"text": "text", "criterion": "text", "description": "text", "weight": "weight", "points": "weight"}
_KEYS |= {"name": "name", "title": "name"}
_LABELS = ("id", "tags")
_YAML, _LINES = (".yaml", ".yml"), (".txt", ".md")
_SPELLS_LIST = re.compile(r"""\[\s*["'{\u2018\u201c]|\{\s*["'\u2018\u201c]|\[(?:\s*\[.*|[^\]]*)\]\Z""", re.S)
_BULLET = re.compile(r"^(?:[-*\u2022]|\d+[.)])\s+")


class Criterion(NamedTuple):
    name: str  # in the logs
    text: str
    weight: float  # below 0 for a fault, and 0 for what is only logged


Rubric = tuple[Criterion, ...]


def score_of(criteria: Rubric, met: Sequence[float | None], less_is_better: bool = False) -> float:
    """The share of all weight that a response earns, from 0 to 1. It earns a fault's by not having that fault.

    A verdict that could not be read counts against the response, so no policy gains by confusing the judge.
    """
    earned = (
        abs(one.weight) * (float(less_is_better) if value is None else value if one.weight > 0 else 1 - value)
        for one, value in zip(criteria, met, strict=True)
    )
    return sum(earned) / sum(abs(one.weight) for one in criteria)


def read_rubric(given: Any) -> Rubric | str:
    """The criteria of a list or a file, or else the name of the column that has each row's own."""
    if isinstance(given, str) and _SPELLS_LIST.match(given.strip()):
        given = _items_in_text(given.strip())
    elif isinstance(given, str | Path):
        path, name = Path(given).expanduser(), str(given).strip()
        if name and not (format_of(path) or path.suffix.lower() in (*_YAML, *_LINES)):
            return name
        given = _items_in(path) if name else []
    if not isinstance(given, list | tuple):
        raise UserError(f"The rubric is {given!r:.60}, but must be a list of criteria, a file, or a column's name.")
    if not (criteria := _criteria(given)):
        raise UserError("The rubric has no criteria. List some, or leave `rubric` out for a grade from 1 to 10.")
    names = [one.name for one in criteria]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"Two criteria are logged as `{repeated[0]}`. Remove one, or give each its own `name`.")
    return criteria


def criteria_in(cell: Any) -> Rubric:
    """From a list, from the text that a table spells one with, or from lines of text. An empty cell has none."""
    if isinstance(cell, str):
        cell = _items_in_text(cell.strip())
    elif hasattr(cell, "tolist"):
        cell = cell.tolist()
    if cell is None or cell != cell:
        return ()
    return _criteria(cell if isinstance(cell, list | tuple) else [cell])


def _items_in(path: Path) -> Any:
    if not path.is_file():
        raise UserError(f"The rubric's file, {path}, is not there.")
    if format_of(path):
        return [row for _, row in rows_in(path, _KEYS)]
    if path.suffix.lower() in _LINES:
        lines = read_text(path).strip().splitlines()
        if path.suffix.lower() == ".md":
            lines = [line for line in lines if not re.match(r"#+ ", line)]  # a heading is no criterion
        return _items_in_text("\n".join(lines).strip())
    try:
        items = yaml.load(read_text(path), yaml.BaseLoader)  # to which a criterion named `no` is text
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}.") from error
    if isinstance(items, dict):
        raise UserError(f"{path} must hold only the list of criteria. A recipe can then name that file as `rubric`.")
    return items or []


def _items_in_text(text: str) -> Any:
    if not _SPELLS_LIST.match(text):
        return [_BULLET.sub("", line.strip()) for line in text.splitlines() if line.strip()]
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError, tokenize.TokenError):
        # pandas writes a list as Python does. NumPy leaves out the commas, and Python would join those texts.
        tokens = [token.type for token in tokenize.generate_tokens(io.StringIO(text).readline) if token.string.strip()]
        if (tokenize.STRING, tokenize.STRING) not in pairwise(tokens):
            return ast.literal_eval(text)
    raise UserError(
        f"The criteria {text!r:.60} are not valid JSON. Write them with straight double quotes and commas, or as one "
        "criterion a line."
    )


def _criteria(items: Iterable[Any]) -> Rubric:
    criteria = tuple(map(_criterion, items))
    if criteria and not any(one.weight for one in criteria):
        raise UserError("Every criterion has the weight 0, so nothing would be scored. Give one another weight.")
    return criteria


def _criterion(item: Any) -> Criterion:
    keys = _keys_of(item) if isinstance(item, dict) else {"text": item}
    if not isinstance(text := keys.get("text"), str) or not text.strip():
        raise UserError(f"The criterion {item!r:.80} must be a text, or a mapping with a `text`.")
    if not isinstance(name := keys.get("name", ""), str | int):
        raise UserError(f"The `name` of the criterion {text!r:.60} is {name!r:.40}, but must be text.")
    weight = math.nan
    with suppress(ValueError):
        weight = float(str(keys.get("weight", 1)))
    if not math.isfinite(weight):
        raise UserError(
            f"The `weight` of the criterion {text!r:.60} is {keys['weight']!r:.40}, but must be a number, such as 0.5."
        )
    return Criterion(_plain(str(name)) or _name_for(text.strip()), text.strip(), weight)


def _keys_of(item: dict[Any, Any]) -> dict[str, Any]:
    """Without the empty ones, which Arrow and tables add where another row has that key."""
    keys: dict[str, Any] = {}
    for given, value in item.items():
        key, is_empty = column_key(given), value is None or (isinstance(value, str) and not value.strip())
        if key in _LABELS or (is_empty and key in ("", *_KEYS)):
            continue
        if key not in _KEYS:  # also an empty one, which is what YAML makes of the words after a comma
            raise UserError(
                f"The criterion {item!r:.80} has the key {given!r:.40}, but takes only `text`, `weight` and `name`. In "
                "YAML, put quotes around a text that holds a colon or a comma."
            )
        if _KEYS[key] in keys:
            raise UserError(f"The criterion {item!r:.80} gives its {_KEYS[key]} under two keys. Remove one.")
        keys[_KEYS[key]] = value
    return keys


def _plain(name: str) -> str:
    """In the characters that every tracker takes."""
    return re.sub(r"[^\w-]+", "_", name).strip("_")


def _name_for(text: str) -> str:
    """Its words. Where they may not tell it from another, a checksum follows."""
    name = _plain(text.lower())
    if len(name) <= LONGEST_NAME and re.fullmatch(r"""\w[\w ,'"{}():;-]*[.?]?""", text):
        return name
    return f"{name[:LONGEST_NAME].rstrip('_')}_{zlib.crc32(text.encode(errors='replace')):08x}"
