"""Replacing several files as one step, so that old results stay whole until all the new ones are."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from trl_tldr.data.pairs import write_whole
from trl_tldr.errors import UserError

JOURNAL_FILE = ".replacing.json"


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def sync(paths: Iterable[Path]) -> None:
    """Have these files or folders, and their entries in their own folders, reach the disk."""
    for path in {place for given in paths for place in (given, given.parent)}:
        if os.name == "posix" or path.is_file():  # Windows cannot open a folder, and syncs only what it may write
            descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def replace_files(
    folder: Path, texts: Mapping[Path, str], moves: Mapping[Path, Path] | None = None, stale: Iterable[Path] = ()
) -> None:
    """Write `texts`, move drafts to their places, and delete the `stale` files that none replaces, all in `folder`.

    The plan is saved first. If the process dies after that, `finish_replacing` does the rest.
    """
    drafts = dict(moves or {})
    for place, text in texts.items():
        write_whole(draft := place.with_name(f".{place.name}.new"), text)
        drafts[draft] = place
    places = set(drafts.values())
    plan = {
        "moves": [[path.relative_to(folder).as_posix() for path in move] for move in drafts.items()],
        "stale": [path.relative_to(folder).as_posix() for path in stale if path not in places],
    }
    journal, unsaved = folder / JOURNAL_FILE, folder / f"{JOURNAL_FILE}.part"
    unsaved.write_text(json.dumps(plan), encoding="utf-8")
    sync([*drafts, unsaved])
    os.replace(unsaved, journal)
    sync([journal])
    finish_replacing(folder)


def finish_replacing(folder: Path) -> None:
    """Carry out the plan that is saved in `folder`, if there is one. Whoever reads the folder calls this first."""
    if not (journal := folder / JOURNAL_FILE).is_file():
        return
    with FileLock(folder / ".replacing.lock"):
        if not journal.is_file():  # another process has just done it
            return
        plan = json.loads(journal.read_text(encoding="utf-8"))
        moves = [(_inside(folder, draft), _inside(folder, place)) for draft, place in plan["moves"]]
        stale = [_inside(folder, name) for name in plan["stale"]]
        moves = [(draft, place) for draft, place in moves if draft.is_file()]
        for draft, place in moves:
            place.parent.mkdir(parents=True, exist_ok=True)
            os.replace(draft, place)
            draft.unlink(missing_ok=True)  # renaming does nothing where both are links to one file
        for file in stale:
            file.unlink(missing_ok=True)
        sync(place for _, place in moves)
        journal.unlink()
        for emptied in {file.parent for file in (*stale, *dict(moves))}:
            with suppress(OSError):  # it holds other files
                os.removedirs(emptied)


def _inside(folder: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise UserError(f"{folder / JOURNAL_FILE} names a file outside its folder. Delete it.")
    return folder / name
