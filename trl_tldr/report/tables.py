"""The one kind of table, and its text for a terminal. The macro `table` of base.html puts it on a page."""

import io
from collections.abc import Sequence
from dataclasses import dataclass

import rich.box
import rich.console
import rich.table

Cells = dict[str, str]  # one row, by column

# Only a rule under the headings, in characters that every terminal has.
_RULES = rich.box.Box("    \n    \n -- \n    \n    \n    \n    \n    \n", ascii=True)
_NEVER_WRAP = 10_000  # characters. A number that is wrapped or cut would be misread


@dataclass(frozen=True)
class Table:
    """
    Args:
        columns: The headings. If all are empty, there is no line for them.
        notes: Sentences that stand below it.
        text_columns: So many at the left hold words, and are aligned left. The others hold numbers.
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""
    notes: Sequence[str] = ()
    text_columns: int = 1

    @classmethod
    def of(cls, rows: Sequence[Cells], title: str = "", notes: Sequence[str] = (), text_columns: int = 1) -> "Table":
        """Without the columns that no row fills. Their order is that of the fullest row."""
        named = dict.fromkeys(column for row in sorted(rows, key=len, reverse=True) for column in row)
        columns = [column for column in named if any(row.get(column) for row in rows)]
        return cls(columns, [[row.get(column, "") for column in columns] for row in rows], title, notes, text_columns)


def terminal_text(*parts: Table | str) -> str:
    """Tables and sentences, one below another. Empty ones are left out, and a blank line sets off each table."""
    text = ""
    for part in parts:
        if isinstance(part, str):
            text += f"{part}\n" if part else ""
        elif lines := _lines_of(part):
            text = text.rstrip("\n") + "\n\n" + "\n".join(lines) + "\n\n"
    return text.strip("\n")


def _lines_of(table: Table) -> list[str]:
    if not table.rows:
        return list(table.notes)
    grid = rich.table.Table(box=_RULES, show_header=any(table.columns), show_edge=False, padding=(0, 0, 0, 1))
    for number, column in enumerate(table.columns):
        grid.add_column(column, justify="left" if number < table.text_columns else "right")
    for row in table.rows:
        grid.add_row(*row)
    # Without markup and emoji, a name such as `[/b]` or `:x:` is printed as it is.
    output = io.StringIO()
    console = rich.console.Console(
        file=output, width=_NEVER_WRAP, markup=False, emoji=False, force_terminal=False, force_jupyter=False
    )
    console.print(grid)
    lines = [table.title] if table.title else []
    return [*lines, *map(str.rstrip, output.getvalue().splitlines()), *table.notes]
