"""The rows of a CSV or TSV file, as spreadsheets save them and as people type and join them."""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from trl_tldr.errors import UserError

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 20
_QUOTED = re.compile(r'"(?:[^"]|"")*"')


@dataclass(frozen=True)
class LeftOut:
    """Stands for a row that holds no data, so that it can be counted."""

    reason: str


def column_key(name: object) -> str:
    return "_".join(str(name).lower().split())


def table_rows(name: str, lines: list[str], wanted: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Each row's place, and its cells by column. `wanted` holds the column keys that show which line is the header."""
    skipped, delimiter = _find_header(lines[:_HEADER_SEARCH_LINES], wanted)
    records = _records(name, lines[skipped:], delimiter, skipped)
    place, header = next(records, ("", []))
    keys = [column_key(name) for name in header]
    if repeated := [key for key in keys if key in wanted and keys.count(key) > 1]:
        raise UserError(f"{place}: the header has {repeated[0]!r} twice. Rename one of the columns.")
    named, names = max((index for index, key in enumerate(keys, 1) if key), default=0), sorted(filter(None, keys))
    for place, cells in records:
        # A further file's header may have another order. A row of the votes a and b is none.
        own = [column_key(cell) for cell in cells]
        if own == keys or (sorted(filter(None, own)) == names and any(len(key) > 1 for key in names)):
            header = [header[[*map(column_key, header)].index(key)] if key else "" for key in own]
            yield place, LeftOut("repeated header")
        elif len(cells) < named or any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(
                f"{place}: the header has {len(header)} columns but this row has {len(cells)}. Give every row a "
                f"cell per column, and put double quotes around text that holds {delimiter!r} or a line break."
            )
        else:
            yield place, dict(zip(header, cells, strict=False))


def _find_header(top: list[str], wanted: Collection[str]) -> tuple[int, str]:
    """The index and delimiter of the first line that names two wanted columns, or else of the best line."""
    best = (0, 0, 0, ",")
    for index, line in enumerate(top):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [key for key in map(column_key, cells) if key in wanted]
            known = len(names) if any(len(name) > 1 for name in names) else 0  # letters alone are likelier votes
            best = max(best, (known, -index, len(cells), delimiter), key=lambda candidate: candidate[:3])
        if best[0] >= 2:
            break
    return -best[1], best[3]


def _has_quoting(lines: list[str]) -> bool:
    """Whether a TSV file's quotes are around its cells, as a program puts them, and not part of their text."""
    rows = [line.rstrip("\n").split("\t") for line in lines if line.strip()]
    width = max(at for at, cell in enumerate(rows[0], 1) if cell.strip())
    if width < 2 or any(len(row) < width or any(row[len(rows[0]) :]) for row in rows):  # a cell holds a tab or a break
        return True
    with_quotes = [cell for cell in chain(*rows) if '"' in cell]
    is_needed = any('"' in cell for cell in rows[0]) or any(re.search('[",;]', cell[1:-1]) for cell in with_quotes)
    return is_needed and all(_QUOTED.fullmatch(cell.strip()) for cell in with_quotes)


def _records(name: str, lines: list[str], delimiter: str, skipped: int) -> Iterator[tuple[str, list[str]]]:
    # A cell's leading space is text, unless the header shows that this file pads its delimiters.
    header = lines[0] if lines else ""
    padded = header.count(delimiter + " ") == header.count(delimiter) > 0
    quoting: Any = csv.QUOTE_NONE if delimiter == "\t" and not _has_quoting(lines) else csv.QUOTE_MINIMAL
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=padded, quoting=quoting)
    line = skipped + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield f"{name}, line {line}", cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{name}, line {line}: malformed table ({error}). Close every quoted cell, and double the quotes inside it."
        ) from None
