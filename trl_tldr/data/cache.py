"""Tokenised splits on disk, each named by a hash of all that decides its rows."""

import hashlib
import json
import logging
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import datasets
import pyarrow as pa
import tokenizers
import transformers

from trl_tldr.data.report import DataReport

logger = logging.getLogger(__name__)

MOST_BYTES, MOST_FILES, MOST_IDLE_SECONDS = 2 << 30, 64, 30 * 24 * 3600
LONGEST_WRITE_SECONDS = 3600

Tokenised = tuple[pa.Table, DataReport]


def cached(build: Callable[[], Tokenised], files: list[Path], tokenizer: Any, settings: object) -> Tokenised:
    """What `build` returns. It may depend on the content of `files`, on `tokenizer` and on `repr(settings)`."""
    if not (datasets.is_caching_enabled() and (rules := _tokenizer_rules(tokenizer)) and (content := _content(files))):
        return build()
    versions = [sys.version, *(library.__version__ for library in (datasets, pa, tokenizers, transformers))]
    versions.append(version("trl"))  # for its chat templates
    key = hashlib.sha256(repr((content, rules, settings, versions)).encode()).hexdigest()
    path = Path(datasets.config.HF_DATASETS_CACHE).expanduser() / "trl_tldr_tokens" / key
    if found := _read(path):
        _prune(path)
        return found
    built = build()
    if content == _content(files):  # or else a file changed while it was read
        try:
            _write(path, *built)
        except OSError as error:
            _warn_once(path.parent, error.strerror or str(error))
    _prune(path)
    return built


def _prune(used: Path) -> None:
    """Mark this file as used now, and remove the longest unused ones beyond the limits, and drafts that were left."""
    with suppress(OSError):  # the folder may be read-only, or another process may be doing the same
        now = time.time()
        if used.is_file():
            used.touch()
        entries = sorted(((path.stat(), path) for path in used.parent.iterdir()), key=lambda entry: -entry[0].st_mtime)
        size = files = 0
        for status, path in entries:
            idle = now - status.st_mtime
            if path.is_dir():
                if idle > LONGEST_WRITE_SECONDS:
                    shutil.rmtree(path)
                continue
            size, files = size + status.st_size, files + 1
            if path != used and (size > MOST_BYTES or files > MOST_FILES or idle > MOST_IDLE_SECONDS):
                path.unlink(missing_ok=True)


def _content(files: list[Path]) -> list[tuple[str, bytes]] | None:
    """Not `content_name`, which trusts a file whose size and time it has seen. A pipe can be read only once."""
    try:
        return (
            [("".join(path.suffixes[-2:]), _digest(path)) for path in files] if all(map(Path.is_file, files)) else None
        )
    except OSError:
        return None  # the reader says what is wrong


def _tokenizer_rules(tokenizer: Any) -> object | None:
    """All that decides a tokenizer's ids, or `None` if Python code or chance has a say."""
    own, plain = type(tokenizer), transformers.PreTrainedTokenizerFast
    steps = ("__call__", "_encode_plus", "_switch_to_input_mode")
    is_plain = all(getattr(own, step, None) is getattr(plain, step, None) for step in steps)
    if not (is_plain and own.__module__.startswith("transformers.")):
        return None
    backend = tokenizer.backend_tokenizer
    if any(getattr(backend.model, name, None) for name in ("dropout", "alpha")):
        return None
    backend.no_padding()  # left by the last call, and cleared by tokenising too
    backend.no_truncation()
    try:
        rules = backend.to_str()
    except Exception:  # a component written in Python; `tokenizers` has no narrower class
        return None
    special = tokenizer.bos_token, tokenizer.eos_token, sorted(tokenizer.all_special_tokens)
    return rules, special, tokenizer.chat_template, tokenizer.model_max_length


def _digest(path: Path) -> bytes:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.digest()


def _read(path: Path) -> Tokenised | None:
    try:
        content = memoryview(path.read_bytes())
    except OSError:
        return None
    if hashlib.sha256(content[:-32]).digest() != content[-32:]:
        return None
    table = pa.ipc.open_stream(content[:-32]).read_all()
    return table.replace_schema_metadata(), DataReport.from_dict(json.loads(table.schema.metadata[b"report"]))


def _write(path: Path, table: pa.Table, report: DataReport) -> None:
    """An Arrow stream and then its SHA-256, as Arrow would not notice a changed byte."""
    schema = table.schema.with_metadata({"report": json.dumps(report.to_dict())})
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.touch(0o600)
        with draft.open("ab") as file:
            with pa.ipc.new_stream(file, schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as stream:
                stream.write_table(table)
            file.flush()
            file.write(_digest(draft))
        draft.replace(path)


@cache
def _warn_once(folder: Path, reason: str) -> None:
    logger.warning("Tokenised data cannot be kept in %s (%s). Set HF_DATASETS_CACHE to another folder.", folder, reason)
