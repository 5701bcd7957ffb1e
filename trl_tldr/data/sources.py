"""From a source string to the rows of each split: bundled sample, file, folder or Hub dataset."""

import logging
import os
import re
from collections.abc import Callable, Collection
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from trl_tldr.data.files import EXTENSIONS, Rows, decoded, format_of, read_batches, read_file, require_format
from trl_tldr.errors import UserError

logger = logging.getLogger(__name__)

NEWS_SPLIT = "validation_cnndm"  # in the authors' comparisons
TEST = "test"  # a use of a source, and the one split that it then has: rows that are all for evaluating
_BUNDLED = {f"bundled:{name}": Path(__file__).parent / "sample" / name for name in ("summaries", "comparisons")}
_SPLIT_NAMES = {"train": ("train",), "validation": ("validation", "valid", "val", "dev"), NEWS_SPLIT: (NEWS_SPLIT,)}
_SPLIT_FILE = re.compile(  # such as train-00001-of-00002-5f3a, and a browser's train-2 (1)
    r"(?P<name>(?P<split>[a-z]+(?:_[a-z]+)?)(?:[-_. ]?\d+(?:-of-(?P<shards>\d+))?(?:-[0-9a-f]+)?)?)(?: ?\(\d+\))?"
)
_NAMES_A_SPLIT = re.compile(r"train|test|val|dev|held|-of-", re.IGNORECASE)  # such a file is never taken for another
_HUB_ID = re.compile(r"(?P<id>\w[\w.-]*/\w[\w.-]*)(?::(?P<name>[\w.-]+))?(?:@(?P<revision>[\w./-]+))?", re.ASCII)
# UltraFeedback and UltraChat have splits for each use, such as train_prefs and test_prefs.
_USES = {"completions": ("sft",), "comparisons": ("prefs",), "feedback": ("prefs",), "prompts": ("gen", "prefs", "sft")}


class Reader(NamedTuple):
    rows: Callable[[], Rows]
    files: list[Path]  # that hold the rows; none for a Hub dataset that is only in memory


def check_source(source: str, use: str = "completions") -> None:
    """Raise `UserError` for a source that cannot work, without opening a file or the network."""
    source_files(source, use)


def hub_id(source: str) -> str:
    """Without its config name and revision."""
    return match["id"] if (match := _HUB_ID.fullmatch(source)) else source


def open_source(source: str, wanted: Collection[str], use: str) -> dict[str, Reader]:
    """A row reader for `train`, and for each other split that the source has.

    `use` is its field in `DataConfig`, or `TEST`.
    """
    files = source_files(source, use)
    if files is None:
        return _open_hub(source, wanted, use)
    return {split: Reader(partial(_read_files, paths, wanted), paths) for split, paths in files.items()}


def _split_names(present: Collection[str], use: str) -> dict[str, tuple[str, ...]]:
    """The names that each split may have, in a source that has these."""
    if use == TEST:
        held_out = (TEST, *(f"test_{end}" for end in _USES["prompts"]), *_SPLIT_NAMES["validation"])
        found = [name for name in held_out if name in present] or (list(present) if len(present) == 1 else [TEST])
        return {TEST: (found[0],)}
    if "train" not in present and (end := next((end for end in _USES[use] if f"train_{end}" in present), None)):
        return {"train": (f"train_{end}",), "validation": (f"test_{end}",)}
    has_only_test = use == "prompts" and not any(name in present for name in _SPLIT_NAMES["validation"])
    return _SPLIT_NAMES | ({"validation": ("test",)} if has_only_test else {})


def _needed_split(use: str) -> str:
    return TEST if use == TEST else "train"


def _read_files(paths: list[Path], wanted: Collection[str]) -> Rows:
    for path in paths:
        yield from read_file(path, wanted)


def source_files(source: str, use: str) -> dict[str, list[Path]] | None:
    """The files of each split, or `None` for what can only be a Hub id."""
    if not source.strip():
        raise UserError("The data source is empty. Give a file, a folder or a Hub id.")
    if source.startswith("bundled:") and source not in _BUNDLED:
        raise UserError(f"There is no sample {source!r}. Choose from {', '.join(_BUNDLED)}.")
    path = _BUNDLED.get(source) or Path(os.path.expanduser(source))
    if os.path.isdir(path):
        return _folder_files(path, use)
    if os.path.exists(path):
        require_format(path)
        return {_needed_split(use): [path]}
    if format_of(path) or not _HUB_ID.fullmatch(source):
        raise UserError(
            f"The data source {source!r} does not exist (looked for {path.absolute()}). "
            "Give a file, a folder, or a Hub id of the form org/name, org/name:config or org/name@revision."
        )
    return None


def _folder_files(folder: Path, use: str) -> dict[str, list[Path]]:
    present = sorted(path for path in (*folder.glob("[!.]*"), *folder.glob("data/[!.]*")) if path.is_file())
    paths = list(filter(format_of, present))
    named = {
        path: m for path in paths if (m := _SPLIT_FILE.fullmatch(Path(path.name.lower().removesuffix(".gz")).stem))
    }
    splits = _split_names({match["split"] for match in named.values()}, use)
    files = {split: found for split, names in splits.items() if (found := _split_files(named, names))}
    needed = _needed_split(use)
    if len(paths) == 1 and not files and not _NAMES_A_SPLIT.search(paths[0].name):
        files = {needed: paths}
    if needed not in files:
        held = ", ".join(path.name for path in paths[:10]) or f"no {', '.join(EXTENSIONS)} file"
        raise UserError(
            f"{folder} has no {needed} file; it holds {held}. Name one like {needed}.jsonl or "
            f"{needed}-00000-of-00002.parquet, or give the path of a single file."
        )
    read, starts = {path for own in files.values() for path in own}, sum(splits.values(), ())
    others = [path for path in present if path not in read and (path in paths or path.name.lower().startswith(starts))]
    if use == TEST:  # which asks for one split, so the other usual ones are no surprise
        usual = (*_SPLIT_NAMES["train"], *_SPLIT_NAMES["validation"])
        others = [path for path in others if path not in named or named[path]["split"].partition("_")[0] not in usual]
    _name_passed_over(folder.resolve(), tuple(path.name for path in others))
    return files


@cache
def _name_passed_over(folder: Path, names: tuple[str, ...]) -> None:
    if names:
        logger.warning(
            "Of the folder %s, these files are not read: %s. A split's files have names like train-1.jsonl or "
            "validation.csv.",
            *(folder.name, ", ".join(names)),
        )


def _split_files(named: dict[Path, re.Match[str]], names: tuple[str, ...]) -> list[Path]:
    found = {path: match for path, match in named.items() if match["split"] in names}
    listing = ", ".join(map(str, found))
    series = {(path.parent, m["split"], m["shards"], m["name"] == m["split"]) for path, m in found.items()}
    if len(series) > 1 or len({match["name"] for match in found.values()}) < len(found):
        raise UserError(f"The {names[0]} split is there more than once: {listing}. Keep one file or set of shards.")
    for match in found.values():
        if match["shards"] and int(match["shards"]) != len(found):
            raise UserError(f"The {names[0]} split needs {int(match['shards'])} shards but has {listing}. Restore it.")
    return list(found)


def _open_hub(source: str, wanted: Collection[str], use: str) -> dict[str, Reader]:
    import datasets

    parts = _HUB_ID.fullmatch(source).groupdict()  # type: ignore[union-attr]
    try:
        splits = datasets.load_dataset(parts.pop("id"), **{key: part for key, part in parts.items() if part})
    except Exception as error:  # network, access and format failures share no base class
        raise UserError(
            f"{source!r} is not a local path (looked for {Path(source).absolute()}), and loading it as a Hub "
            f"dataset failed: {error}. Check the path, or the id and your access to the Hub."
        ) from error
    known = _split_names(splits, use)
    names = {split: next((name for name in names if name in splits), None) for split, names in known.items()}
    if names[needed := _needed_split(use)] is None:
        raise UserError(f"The Hub dataset {source!r} has no {needed} split, only {', '.join(splits)}. Choose another.")
    return {split: _hub_reader(f"{source} ({name})", splits[name], wanted) for split, name in names.items() if name}


def _hub_reader(name: str, dataset: Any, wanted: Collection[str]) -> Reader:
    return Reader(partial(_read_hub, name, dataset, wanted), [Path(file["filename"]) for file in dataset.cache_files])


def _read_hub(name: str, dataset: Any, wanted: Collection[str]) -> Rows:
    columns = dataset.column_names
    used = dataset.select_columns(decoded(columns, wanted))
    return read_batches(name, columns, used.with_format("arrow").iter(1000))
