"""Rows from one JSONL, JSON, CSV, TSV or Parquet file, each with its place for error messages."""

import csv
import json
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from trl_tldr.errors import UserError

Rows = Iterator[tuple[str, Any]]

EXTENSIONS = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
MAX_ROW_CHARACTERS = 5_000_000
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Shorten or remove it."
_DELIMITERS = ",;\t|"
_HEADER_SEARCH_LINES = 20


def column_key(name: object) -> str:
    return str(name).strip().lower()


def require_columns(raw: Any) -> None:
    if not isinstance(raw, dict):
        raise UserError(f"the row is {raw!r:.40}, but it must be an object of named columns.")


def read_file(path: Path, wanted: Collection[str]) -> Rows:
    """`wanted` holds the column keys of interest: they find a table's header and spare decoding other columns."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".parquet":
            yield from _read_parquet(path, wanted)
            return
        with path.open(encoding="utf-8-sig") as file:
            yield from _read_table(path, file, wanted) if suffix in (".csv", ".tsv") else _read_json(path, file)
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error}.") from None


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
            used = [name for name in columns if column_key(name) in wanted]
            yield from read_batches(str(path), columns, file.iter_batches(1000, columns=used or columns[:1]))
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
