"""From a source string to the rows of each split: bundled sample, file, folder or Hub dataset."""

import os
import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from trl_tldr.data.files import EXTENSIONS, Rows, column_key, read_batches, read_file
from trl_tldr.errors import UserError

NEWS_SPLIT = "validation_cnndm"  # in the authors' comparisons
_BUNDLED = {f"bundled:{name}": Path(__file__).parent / "sample" / name for name in ("summaries", "comparisons")}
_SPLIT_NAMES = {"train": ("train",), "validation": ("validation", "valid", "val", "dev"), NEWS_SPLIT: (NEWS_SPLIT,)}
_SPLIT_FILE = re.compile(r"(?P<split>[a-z]+(?:_cnndm)?)(?:[-_.]?\d+(?:-of-(?P<shards>\d+))?(?:-[0-9a-f]+)?)?")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


class Reader(NamedTuple):
    rows: Callable[[], Rows]
    files: list[Path]  # that hold the rows; none for a Hub dataset that is only in memory


def check_source(source: str) -> None:
    """Raise `UserError` for a source that cannot work, without opening a file or the network."""
    source_files(source)


def open_source(source: str, wanted: Collection[str]) -> dict[str, Reader]:
    """A row reader for `train`, and for each other split that the source has."""
    files = source_files(source)
    if files is None:
        return _open_hub(source, wanted)
    return {split: Reader(partial(_read_files, paths, wanted), paths) for split, paths in files.items()}


def _read_files(paths: list[Path], wanted: Collection[str]) -> Rows:
    for path in paths:
        yield from read_file(path, wanted)


def source_files(source: str) -> dict[str, list[Path]] | None:
    """The files of each split, or `None` for what can only be a Hub id."""
    if not source.strip():
        raise UserError("The data source is empty. Give a file, a folder or a Hub id.")
    if source.startswith("bundled:") and source not in _BUNDLED:
        raise UserError(f"There is no sample {source!r}. Choose from {', '.join(_BUNDLED)}.")
    path = _BUNDLED.get(source) or Path(os.path.expanduser(source))
    readable = path.suffix.lower() in EXTENSIONS
    if os.path.isdir(path):
        return _folder_files(path)
    if os.path.exists(path):
        if not readable:
            raise UserError(f"{path} has an unknown extension. Save it as one of {', '.join(EXTENSIONS)}.")
        return {"train": [path]}
    if readable or not _HUB_ID.fullmatch(source):
        raise UserError(
            f"The data source {source!r} does not exist (looked for {path.absolute()}). "
            "Give a file, a folder, or a Hub id of the form org/name."
        )
    return None


def _folder_files(folder: Path) -> dict[str, list[Path]]:
    paths = sorted(path for path in [*folder.glob("*"), *folder.glob("data/*")] if path.suffix.lower() in EXTENSIONS)
    files = {split: found for split, names in _SPLIT_NAMES.items() if (found := _split_files(paths, names))}
    if "train" not in files:
        held = ", ".join(path.name for path in paths[:10]) or f"no {', '.join(EXTENSIONS)} file"
        raise UserError(
            f"{folder} has no train file; it holds {held}. Name one like train.jsonl or "
            "train-00000-of-00002.parquet, or give the path of a single file."
        )
    return files


def _split_files(paths: list[Path], names: tuple[str, ...]) -> list[Path]:
    found = {path: m for path in paths if (m := _SPLIT_FILE.fullmatch(path.stem.lower())) and m["split"] in names}
    listing = ", ".join(map(str, found))
    series = {(path.parent, path.suffix, m["split"], m["shards"], m[0] == m["split"]) for path, m in found.items()}
    if len(series) > 1:
        raise UserError(f"The {names[0]} split is there more than once: {listing}. Keep one file or set of shards.")
    for match in found.values():
        if match["shards"] and int(match["shards"]) != len(found):
            raise UserError(f"The {names[0]} split needs {int(match['shards'])} shards but has {listing}. Restore it.")
    return list(found)


def _open_hub(source: str, wanted: Collection[str]) -> dict[str, Reader]:
    import datasets

    try:
        splits = datasets.load_dataset(source)
    except Exception as error:  # network, access and format failures share no base class
        raise UserError(
            f"{source!r} is not a local path (looked for {Path(source).absolute()}), and loading it as a Hub "
            f"dataset failed: {error}. Check the path, or the id and your access to the Hub."
        ) from error
    if "train" not in splits:
        raise UserError(f"The Hub dataset {source!r} has no train split, only {', '.join(splits)}. Choose another.")
    names = {split: next((name for name in names if name in splits), None) for split, names in _SPLIT_NAMES.items()}
    return {split: _hub_reader(f"{source} ({name})", splits[name], wanted) for split, name in names.items() if name}


def _hub_reader(name: str, dataset: Any, wanted: Collection[str]) -> Reader:
    return Reader(partial(_read_hub, name, dataset, wanted), [Path(file["filename"]) for file in dataset.cache_files])


def _read_hub(name: str, dataset: Any, wanted: Collection[str]) -> Rows:
    columns = dataset.column_names
    used = dataset.select_columns([column for column in columns if column_key(column) in wanted] or columns[:1])
    return read_batches(name, columns, used.with_format("arrow").iter(1000))
