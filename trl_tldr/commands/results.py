"""Showing and saving the results of an audit or a judge. Earlier rows stay until new ones are complete."""

import argparse
import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from trl_tldr.data.pairs import read_records, write_rows
from trl_tldr.errors import UserError
from trl_tldr.records import Metrics, Row
from trl_tldr.replacing import replace_files


def show(args: argparse.Namespace, metrics: Metrics, describe: Callable[[Metrics], str]) -> None:
    print(json.dumps(metrics) if args.json else describe(metrics))


def earlier_rows(path: Path) -> list[Row]:
    try:
        return read_records(path, (), dict) if path.is_file() else []
    except UserError:  # empty or torn, so there is no result to keep
        return []


def _answered(rows: Sequence[Row]) -> int:
    is_unreadable = all(row.get("winner", "") is None for row in rows)
    return 0 if is_unreadable else sum("failed" not in row for row in rows)


def is_worse(rows: Sequence[Row], earlier: Sequence[Row], place: Path) -> bool:
    """Whether the new rows lack answers, and the earlier ones in `place` are complete or have more. Says so."""
    new, old = _answered(rows), _answered(earlier)
    if worse := new < len(rows) and old > 0 and (old == len(earlier) or old > new):
        print(f"trl_tldr: {place} keeps its earlier results until the new ones are complete.", file=sys.stderr)
    return worse


def save_together(folder: Path, files: Mapping[Path, Iterable[Row]], texts: Mapping[Path, str] | None = None) -> None:
    """All of these files of `folder` are replaced, or none."""
    drafts = {path.with_name(f".{path.name}.new"): path for path in files}
    for draft, path in drafts.items():
        write_rows(draft, files[path])
    replace_files(folder, texts or {}, drafts)


def save_audit(folder: Path, named: Mapping[str, list[Row]], texts: Mapping[Path, str] | None = None) -> None:
    files = {folder / f"{name}.jsonl": rows for name, rows in named.items()}
    if not any(is_worse(rows, earlier_rows(path), folder) for path, rows in files.items()):
        save_together(folder, files, texts)
