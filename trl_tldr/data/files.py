"""Rows from one JSONL, JSON, CSV, TSV or Parquet file, each with its place for error messages."""

import csv
import gzip
import json
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO
from zlib import error as ZlibError

from trl_tldr.errors import UserError

Rows = Iterator[tuple[str, Any]]

EXTENSIONS = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
TABLES = (".csv", ".tsv")
EVERY_COLUMN = "*"  # among the wanted ones
MAX_ROW_CHARACTERS = 5_000_000
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Shorten or remove it."
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 20


def column_key(name: object) -> str:
    return str(name).strip().lower()


def format_of(path: Path) -> str | None:
    """The extension, without a `.gz` after it, if it is one that can be read."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in EXTENSIONS else None


def require_format(path: Path) -> None:
    if format_of(path) is None:
        raise UserError(f"{path} has an unknown extension. Save it as one of {', '.join(EXTENSIONS)}.")


def require_columns(raw: Any) -> None:
    if not isinstance(raw, dict):
        raise UserError(f"the row is {raw!r:.40}, but it must be an object of named columns.")


def read_file(path: Path, wanted: Collection[str]) -> Rows:
    """`wanted` holds the column keys of interest: they find a table's header and spare decoding other columns."""
    suffix, opened = format_of(path), gzip.open if path.suffix.lower() == ".gz" else open
    try:
        if suffix == ".parquet":
            yield from _read_parquet(path, wanted)
            return
        with opened(path, "rt", encoding="utf-8-sig") as file:
            yield from _read_table(path, file, wanted) if suffix in TABLES else _read_json(path, file)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except (OSError, EOFError, ZlibError) as error:
        raise UserError(f"{path} cannot be read: {error}.") from None


def decoded(columns: list[str], wanted: Collection[str]) -> list[str]:
    return [name for name in columns if column_key(name) in wanted or EVERY_COLUMN in wanted] or columns[:1]


def read_batches(name: str, columns: list[str], batches: Iterable[Any]) -> Rows:
    """Rows of Arrow batches. Undecoded `columns` come as nulls, so that a message can list them."""
    rows = chain.from_iterable(batch.to_pylist() for batch in batches)
    for number, row in enumerate(rows, 1):
        yield f"{name}, row {number}", dict.fromkeys(columns) | row


def _read_parquet(path: Path, wanted: Collection[str]) -> Rows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            columns = file.schema_arrow.names
            yield from read_batches(str(path), columns, file.iter_batches(1000, columns=decoded(columns, wanted)))
    except pa.ArrowException as error:
        raise UserError(f"{path} is not a readable Parquet file ({error}). Export or download it again.") from None


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise UserError(f"{path}, line {number}: {TOO_LARGE}")
        if "\0" in line:
            raise UserError(f"{path}, line {number}: it holds a NUL byte. Save the file as UTF-8 text without any.")
        yield line


def _read_json(path: Path, file: TextIO) -> Rows:
    is_array = file.read(4096).lstrip().startswith("[")
    file.seek(0)
    if is_array:
        for number, row in enumerate(_parse_json(path, file.read(), first_line=1), 1):
            yield f"{path}, row {number}", row
        return
    for number, line in enumerate(_lines(path, file), 1):
        if line.strip():
            yield f"{path}, line {number}", _parse_json(path, line.rstrip(), number)


def _parse_json(path: Path, text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise UserError(
            f"{path}, line {line}: invalid JSON ({getattr(error, 'msg', error)}). "
            "The file must hold one JSON object per line, or one array of objects."
        ) from None


def _read_table(path: Path, file: TextIO, wanted: Collection[str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    lines = _lines(path, file)
    top = list(islice(lines, _HEADER_SEARCH_LINES))
    skipped, delimiter = _find_header(top, wanted)
    records = _records(path, chain(top[skipped:], lines), delimiter, skipped)
    place, header = next(records, ("", []))
    keys = [column_key(name) for name in header]
    if repeated := [key for key in keys if key in wanted and keys.count(key) > 1]:
        raise UserError(f"{place}: the header has {repeated[0]!r} twice. Rename one of the columns.")
    named = max((index for index, key in enumerate(keys, 1) if key), default=0)
    for place, cells in records:
        if len(cells) < named or any(cell.strip() for cell in cells[len(header) :]):
            raise UserError(
                f"{place}: the header has {len(header)} columns but this row has {len(cells)}. Give every row a "
                f"cell per column, and put double quotes around text that holds {delimiter!r} or a line break."
            )
        if [column_key(cell) for cell in cells] != keys:  # joined exports repeat their header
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


def _records(path: Path, lines: Iterator[str], delimiter: str, skipped: int) -> Iterator[tuple[str, list[str]]]:
    # A cell's leading space is text, unless the header shows that this file pads its delimiters.
    header = next(lines, "")
    padded = header.count(delimiter + " ") == header.count(delimiter) > 0
    reader = csv.reader(chain([header], lines), delimiter=delimiter, strict=True, skipinitialspace=padded)
    line = skipped + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield f"{path}, line {line}", cells
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {line}: malformed table ({error}). Close every quoted cell, and double the quotes inside it."
        ) from None
