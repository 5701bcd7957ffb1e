"""The run folder: which stages have finished, with which settings and figures."""

import copy
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from trl_tldr.data.pairs import write_whole
from trl_tldr.errors import UserError
from trl_tldr.kinds import DEFAULT_EVALUATION, DRAFTS_FOLDER, RECIPE_FILE, RECORD_FILE, REFERENCES, Kind, kinds_in
from trl_tldr.renamed import with_current_names
from trl_tldr.replacing import finish_replacing
from trl_tldr.version import __version__

FORMAT = 1
SUMMARY_FILE, REPORT_FILE, LOCK_FILE = "summary.json", "report.html", ".lock"
STATE_FILE = "trainer_state.json"
CALLS_FILE = "calls.jsonl"  # to a judge
VERDICTS, BALLOT_FILE = "verdicts", "ballot.csv"  # of a label stage


def row_files(folder: Path, stages: Iterable[str]) -> list[Path]:
    """Those that an evaluation has written. Any other file there is the judge's calls, or the user's."""
    names = [f"{rows}-{name}" for rows in ("samples", "verdicts", "attempts") for name in (REFERENCES, *stages)]
    names += ["pairs", "pairs-cnndm", "tokens", "pool", "checkpoints", "verdicts-longest", "verdicts-gold"]
    names += ["card-people", "card-padded"]
    return [file for name in dict.fromkeys(names) if (file := folder / f"{name}.jsonl").is_file()]


def parsed(file: Path, parse: Callable[[str], Any]) -> Any:
    try:
        return parse(file.read_text(encoding="utf-8"))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"{file} is missing or damaged. Restore it, or run its stage again.") from error


@lru_cache(maxsize=16)
def _read_yaml(text: str) -> Any:
    """A run reads its recipe for every card and table, and PyYAML is slow."""
    return yaml.safe_load(text)


def record_text(record: dict[str, Any]) -> str:
    return json.dumps({"format": FORMAT} | record, indent=2) + "\n"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def name(self) -> str:
        """For a tracker or the Hub. A sweep's run goes by its recipe, variant and seed."""
        parts = self.path.resolve().parts
        return re.sub(r"[^\w.]+", "-", "-".join(parts[-3:] if re.fullmatch(r"seed-\d+", parts[-1]) else parts[-1:]))

    @property
    def drafts(self) -> "RunFolder":
        """Where stages work while an earlier result of theirs stands here."""
        return RunFolder(self.path / DRAFTS_FOLDER)

    def recipe(self) -> dict[str, Any]:
        """The one that gave the folder's results."""
        finish_replacing(self.path)
        saved = copy.deepcopy(parsed(self.path / RECIPE_FILE, _read_yaml))
        return {name: with_current_names(keys) if isinstance(keys, dict) else keys for name, keys in saved.items()}

    def kinds(self) -> dict[str, Kind]:
        return kinds_in(self.recipe())

    def finished(self) -> dict[str, dict[str, Any]]:
        """The figures of each stage that has any."""
        return {stage: metrics for stage in self.kinds() if (metrics := self.metrics(stage)) is not None}

    def unfinished(self) -> list[str]:
        """The stages that are running, or were stopped."""
        return [stage for stage in self.kinds() if self.record(stage) and self.metrics(stage) is None]

    def log(self, stage: str) -> list[dict[str, Any]]:
        """What its trainer logged. Of an unfinished stage, up to its last whole checkpoint."""
        if self.metrics(stage) is not None:
            file = self.path / stage / STATE_FILE
            return parsed(file, json.loads)["log_history"] if file.is_file() else []
        logs = []
        for file in (self.path / stage).glob(f"checkpoint-*/{STATE_FILE}"):
            with suppress(UserError):  # it is being written or removed just now
                logs.append(parsed(file, json.loads)["log_history"])
        return max(logs, key=len, default=[])

    def evaluations(self) -> list[str]:
        """Those that have finished."""
        return [name for name, kind in self.kinds().items() if kind.makes == "figures" and self.metrics(name)]

    def record(self, stage: str) -> dict[str, Any] | None:
        """A started stage's `settings` and `inputs`, and a finished one's `metrics` and `outputs` too."""
        finish_replacing(self.path)
        file = self.path / stage / RECORD_FILE
        if not file.is_file():
            return None
        try:
            record = json.loads(file.read_text(encoding="utf-8"))
            written_as = record["format"]
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(
                f"{file} is damaged. Restore it, or delete {file.parent} to run that stage again."
            ) from error
        if written_as > FORMAT:
            raise UserError(f"{file} was written by a newer trl_tldr (format {written_as}). Upgrade to open it.")
        return record | {"settings": with_current_names(record["settings"])}

    def metrics(self, stage: str) -> dict[str, Any] | None:
        return (self.record(stage) or {}).get("figures")

    def write_record(self, stage: str, record: dict[str, Any]) -> None:
        self.write(f"{stage}/{RECORD_FILE}", record_text(record))

    def recipe_text(self, recipe: dict[str, Any], unchanged: Collection[str]) -> str:
        """A stage that has work here keeps its section if the new recipe lacks it, or if it is among `unchanged`."""
        earlier = self.recipe() if (self.path / RECIPE_FILE).is_file() else {}
        names = (name for name in kinds_in(earlier) if name not in recipe or name in unchanged)
        return yaml.safe_dump(recipe | {name: earlier[name] for name in names if self.record(name)}, sort_keys=False)

    def summary(self) -> dict[str, Any]:
        libraries = ("trl", "transformers", "torch", "accelerate", "datasets", "peft")
        return {
            "format": FORMAT,
            "versions": {"trl_tldr": __version__} | {name: version(name) for name in libraries},
            "stages": self.finished(),
        }

    def write_summary(self) -> None:
        self.write(SUMMARY_FILE, json.dumps(self.summary(), indent=2) + "\n")

    def write(self, name: str, text: str) -> None:
        write_whole(self.path / name, text)

    def require_same_settings(self, stage: str, settings: dict[str, Any]) -> None:
        """Refuse to mix the results of two sets of settings. A stage that has saved nothing yet may change."""
        record, folder = self.record(stage), self.path / stage
        if record is None:
            if folder.is_dir() and any(not file.name.startswith(".") for file in folder.iterdir()):
                raise UserError(f"{folder} holds files that trl_tldr did not write. Choose another `--output_dir`.")
            return
        finished, before = record["figures"] is not None, record["settings"]
        if before == settings or not self.has_saved_work(stage):
            return
        changes = "; ".join(
            f"`{key}` was {_shown(before, key)} and is now {_shown(settings, key)}"
            for key in sorted(before.keys() | settings.keys())
            if _shown(before, key) != _shown(settings, key)
        )
        raise UserError(
            f"The {stage} stage in {self.path} {'finished' if finished else 'has saved work'} with other settings: "
            f"{changes}. To go on as before, use {self.path / RECIPE_FILE} as the recipe. For the new settings, choose "
            f"another `--output_dir`, or {self.how_to_redo(stage)}."
        )

    def has_saved_work(self, stage: str) -> bool:
        folder = self.path / stage
        return self.metrics(stage) is not None or any(folder.glob("checkpoint-*")) or (folder / BALLOT_FILE).is_file()

    def how_to_redo(self, stage: str) -> str:
        if stage == DEFAULT_EVALUATION:
            return "`trl_tldr eval` evaluates again"
        if ((folder := self.path / stage) / BALLOT_FILE).is_file():
            return f"move {folder}, which holds the votes, out of the run and delete the stages after it"
        return f"delete {folder} and the stages after it"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """A folder that is made only for the lock goes with it."""
        made, lock = [path for path in (self.path, *self.path.parents) if not path.exists()], self.path / LOCK_FILE
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = FileLock(lock).acquire(timeout=0)
        except Timeout as error:
            raise UserError(
                f"Another trl_tldr is running in {self.path}. Wait, or choose another `--output_dir`."
            ) from error
        except OSError as error:
            raise UserError(f"Cannot write to `output_dir` {self.path}: {error.strerror}.") from error
        with held:
            try:
                finish_replacing(self.path)
                yield
            finally:
                if made and list(self.path.iterdir()) == [lock]:
                    with suppress(OSError):  # a parent holds another run by now
                        lock.unlink()
                        for path in made:
                            path.rmdir()


def _shown(settings: dict[str, Any], key: str) -> str:
    return json.dumps(settings[key], sort_keys=True) if key in settings else "the default"
