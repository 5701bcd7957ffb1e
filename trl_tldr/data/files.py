"""Rows from one JSONL, JSON, CSV, TSV or Parquet file, each with its place for error messages."""

import csv
import gzip
import io
import json
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any, TextIO
from zlib import error as ZlibError

import charset_normalizer

from trl_tldr.data.report import format_counts
from trl_tldr.data.summary_rows import with_summary_rows_marked
from trl_tldr.data.tables import LeftOut, column_key, table_rows
from trl_tldr.errors import UserError

logger = logging.getLogger(__name__)

Rows = Iterator[tuple[str, Any]]

EXTENSIONS = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
TABLES = (".csv", ".tsv")
EVERY_COLUMN = "*"  # among the wanted ones
MAX_ROW_CHARACTERS = 5_000_000
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Shorten or remove it."
_ENCODINGS = ["utf_16", "cp1252"]  # in which Excel and Notepad save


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
    """`wanted` holds the column keys of interest: they find a table's header and spare decoding other columns.

    A table's header that comes again, and a row that sums up the others, are `LeftOut`.
    """
    return with_summary_rows_marked(_read_rows(path, wanted))


def _read_rows(path: Path, wanted: Collection[str]) -> Rows:
    if (suffix := format_of(path)) in TABLES:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
        yield from table_rows(str(path), list(_lines(path, io.StringIO(read_text(path), None))), wanted)
        return
    with _opened(path) as file:
        if suffix == ".parquet":
            yield from _read_parquet(path, file, wanted)
        else:
            yield from _read_json(path, io.TextIOWrapper(file, json.detect_encoding(file.peek(4)[:4])))


def rows_in(path: Path, wanted: Collection[str]) -> list[tuple[str, Any]]:
    """For a file that the user has named, and whose rows no data report counts."""
    if not path.is_file():
        raise UserError(f"{path} is not a file.")
    require_format(path)
    found = list(read_file(path, {*wanted, EVERY_COLUMN}))
    if reasons := Counter(row.reason for _, row in found if isinstance(row, LeftOut)):
        logger.warning("These rows of %s are left out: %s.", path, format_counts(reasons))
    return [(place, row) for place, row in found if not isinstance(row, LeftOut)]


def read_text(path: Path) -> str:
    with _opened(path) as file:
        content = file.read()
    with suppress(UnicodeDecodeError):  # the detector can take valid UTF-8, such as "350°F", for cp1252
        return content.decode("utf-8-sig")
    if (text := charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS).best()) is None:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    logger.info("%s is not UTF-8, and is read as %s.", path, text.encoding)
    return str(text)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            yield file
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None
    except (OSError, EOFError, ZlibError) as error:
        raise UserError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def decoded(columns: list[str], wanted: Collection[str]) -> list[str]:
    return [name for name in columns if column_key(name) in wanted or EVERY_COLUMN in wanted] or columns[:1]


def read_batches(name: str, columns: list[str], batches: Iterable[Any]) -> Rows:
    """Rows of Arrow batches. Undecoded `columns` come as nulls, so that a message can list them."""
    rows = chain.from_iterable(batch.to_pylist() for batch in batches)
    for number, row in enumerate(rows, 1):
        yield f"{name}, row {number}", dict.fromkeys(columns) | row


def _read_parquet(path: Path, source: Any, wanted: Collection[str]) -> Rows:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(source) as file:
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
        yield line.removeprefix("\ufeff")  # files that were joined each bring their own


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
        return json.loads(text, parse_constant=lambda _: None)  # NaN is how pandas writes a missing value
    except (ValueError, RecursionError) as error:
        line = first_line + getattr(error, "lineno", 1) - 1
        raise UserError(
            f"{path}, line {line}: invalid JSON ({getattr(error, 'msg', error)}). "
            "The file must hold one JSON object per line, or one array of objects."
        ) from None
