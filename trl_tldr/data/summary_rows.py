"""Finding the rows in which a spreadsheet sums up the others, such as a last one named Total."""

import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from typing import Any

from trl_tldr.data.tables import LeftOut
from trl_tldr.records import Row

_LABEL = re.compile(
    r"(?:(?:grand |overall |sub[- ]?)?totals?|sum|count|average|avg|mean|median"
    r"|summe|gesamt(?:summe|ergebnis)?|totale|totaal|total général|итого|合计|总计|合計)"
    r"(?: (?:count|rows|prompts|items))?(?: ?[:=(] ?(?:\d[\d,.]*(?: (?:rows|prompts|items))?\)?)?)?",
    re.IGNORECASE,
)
_FIGURE = re.compile(r"[-+(]?[$€£]? ?\d[\d,.'\s]*(?:e[-+]?\d+)?\)? ?[%$€£]?|=\w+\(.*\)|#[A-Z/0]+[!?]?|[-\u2013\u2014]+")
_LONGEST_FIGURE = 40  # characters
_ROWS_COMPARED = 20


def with_summary_rows_marked(rows: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Each row with its place, and `LeftOut` for one that sums up the rows above it.

    Such a row has a label and at most some figures. A real one can look like that too, as the word "mean" with its
    length does, so it must also end the file or stand out from the rows above.
    """
    above = _RowsAbove()
    waiting: list[tuple[str, Row]] = []  # until it is known whether they end the file
    for place, row in rows:
        if isinstance(row, dict) and above.recent and _labelled_column(row) is not None:
            waiting.append((place, row))
            continue
        # A repeated header shows where one of several joined files ended.
        yield from above.judged(waiting, are_last=isinstance(row, LeftOut))
        waiting = []
        if isinstance(row, dict):
            above.add(row)
        yield place, row
    yield from above.judged(waiting, are_last=True)


class _RowsAbove:
    def __init__(self) -> None:
        self.recent: deque[Row] = deque(maxlen=_ROWS_COMPARED)
        self._sums: dict[str, float] = defaultdict(float)
        self._terms: Counter[str] = Counter()

    def add(self, row: Row) -> None:
        self.recent.append(row)
        for column, cell in row.items():
            if number := _number(cell):
                self._sums[column] += number
                self._terms[column] += 1

    def judged(self, rows: list[tuple[str, Row]], are_last: bool) -> Iterator[tuple[str, Any]]:
        for place, row in rows:
            column = str(_labelled_column(row))
            ends_the_file = are_last and not self._lists_words(column)
            if ends_the_file or self._lacks_text(column) or self._adds_up(row):
                yield place, LeftOut(f'summary row "{row[column].strip()}"')
            else:
                self.add(row)
                yield place, row

    def _lists_words(self, column: str) -> bool:
        """Whether a word such as Total is at home in this column."""
        cells = {str(row.get(column)).strip() for row in self.recent}
        return len(cells) > 2 and all(cell.isalpha() and cell.isascii() for cell in cells)

    def _lacks_text(self, labelled: str) -> bool:
        """Whether the rows above all have text in another column, where a row of figures has none."""
        others = (column for column in self.recent[-1] if column != labelled)
        return any(all(_is_text(above.get(column)) for above in self.recent) for column in others)

    def _adds_up(self, row: Row) -> bool:
        numbers = {column: _number(cell) for column, cell in row.items() if self._terms[column] > 1}
        return any(number and math.isclose(number, self._sums[column]) for column, number in numbers.items())


def _labelled_column(row: Row) -> str | None:
    """That of the first label, if the row holds no other text."""
    texts = []
    for column, cell in row.items():
        if _is_text(cell):
            if not (isinstance(cell, str) and _LABEL.fullmatch(cell.strip())):
                return None
            texts.append(column)
    return next(iter(texts), None)


def _is_text(cell: Any) -> bool:
    if isinstance(cell, str):
        return bool(cell.strip()) and not (len(cell) <= _LONGEST_FIGURE and _FIGURE.fullmatch(cell.strip()))
    return not (cell is None or isinstance(cell, int | float))


def _number(cell: Any) -> float | None:
    if not isinstance(cell, str | int | float):
        return None
    try:
        return float(cell)
    except (ValueError, OverflowError):
        return None
