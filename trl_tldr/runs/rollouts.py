"""Training's episodes on disk: a compressed file for each step, thinned evenly to stay under a size."""

import gzip
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trl_tldr.data.pairs import write_whole
from trl_tldr.errors import UserError
from trl_tldr.records import Row

ROLLOUTS_FOLDER = "rollouts"
THINNING_FILE = "thinning.json"


@dataclass(frozen=True)
class Excerpt:
    """The episodes of every `keep_every`th prompt of a run, out of `saved` on disk."""

    episodes: list[Row]
    keep_every: int
    saved: int


@dataclass(frozen=True)
class SavedRollouts:
    """Each row has a `step`, and a `group` that numbers the run's prompts in the order in which they were asked.

    Thinning keeps whole groups, so that a response can still be read beside its rivals.
    """

    folder: Path

    @property
    def keep_every(self) -> int:
        """Only the groups whose number is a multiple of this are kept."""
        file = self.folder / THINNING_FILE
        return json.loads(file.read_text())["keep_every"] if file.is_file() else 1

    def read(self, last_step: int | None = None) -> Iterator[Row]:
        keep_every = self.keep_every  # a kill may have cut a thinning short
        for step, file in self._files().items():
            if last_step is None or step <= last_step:
                yield from _thinned(_rows_in(file), keep_every)

    def excerpt(self, most_episodes: float, most_characters: float) -> Excerpt:
        """Thinned until it fits, or only the first group is left. It never holds much more than it returns."""
        keep_every, saved, characters = self.keep_every, 0, 0
        kept: list[Row] = []
        for row in self.read():
            saved += 1
            if row["group"] % keep_every == 0:
                kept.append(row)
                characters += len(json.dumps(row))
            while (len(kept) > most_episodes or characters > most_characters) and kept and kept[-1]["group"] > 0:
                keep_every *= 2
                kept = _thinned(kept, keep_every)
                characters = len(json.dumps(kept))
        return Excerpt(kept, keep_every, saved)

    def size(self) -> int:
        return sum(file.stat().st_size for file in self._files().values())

    def add(self, step: int, rows: list[Row]) -> int:
        """Returns the bytes that it wrote."""
        return _write(self.folder / f"step-{step:06d}.jsonl.gz", _thinned(rows, self.keep_every))

    def thin_to(self, max_bytes: float) -> int:
        """Drop every other group until the rest fit, or only the first is left. Returns their size."""
        while (size := self.size()) > max_bytes and any(row["group"] > 0 for row in self.read()):
            keep_every = 2 * self.keep_every
            write_whole(self.folder / THINNING_FILE, json.dumps({"keep_every": keep_every}))
            for file in self._files().values():
                _write(file, _thinned(_rows_in(file), keep_every))
        return size

    def remove_after(self, last_step: int) -> None:
        for step, file in self._files().items():
            if step > last_step:
                file.unlink()

    def _files(self) -> dict[int, Path]:
        """By step, in order."""
        files = self.folder.glob("step-*.jsonl.gz")
        return dict(sorted((int(file.name.removeprefix("step-").partition(".")[0]), file) for file in files))


def _thinned(rows: list[Row], keep_every: int) -> list[Row]:
    return [row for row in rows if row["group"] % keep_every == 0]


def _rows_in(file: Path) -> list[Row]:
    try:
        with gzip.open(file, "rt", encoding="utf-8") as lines:
            return [json.loads(line) for line in lines]
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise UserError(f"{file} is damaged. Restore it, or delete it to read the other steps.") from error


def _write(file: Path, rows: list[Row]) -> int:
    if not rows:
        file.unlink(missing_ok=True)
        return 0
    text = "".join(json.dumps(row, default=str) + "\n" for row in rows)
    content = gzip.compress(text.encode(), mtime=0)
    write_whole(file, content)
    return len(content)
