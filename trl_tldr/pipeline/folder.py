"""The run folder: which stages have finished, with which settings and figures."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from trl_tldr import __version__
from trl_tldr.data.pairs import write_whole
from trl_tldr.errors import UserError
from trl_tldr.pipeline.recipe import RECIPE_FILE, STAGES

FORMAT = 1
SUMMARY_FILE = "summary.json"
RECORD_FILE = "stage.json"
# The files of rows that the eval stage writes, as eval/NAME.jsonl. Any other there is the judge's calls, or the user's.
EVAL_ROWS = (
    *(f"{kind}-{name}" for kind in ("samples", "verdicts") for name in ("reference", "sft", "ppo", "dpo")),
    *("pairs", "pairs-cnndm", "tokens", "pool", "checkpoints", "verdicts-longest", "verdicts-gold"),
)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def record(self, stage: str) -> dict[str, Any] | None:
        """A started stage's `settings`, and a finished one's `figures` too."""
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
        return record

    def figures(self, stage: str) -> dict[str, Any] | None:
        return (self.record(stage) or {}).get("figures")

    def write_record(self, stage: str, settings: dict[str, Any], figures: dict[str, Any] | None = None) -> None:
        record = {"format": FORMAT, "settings": settings, "figures": figures}
        self.write(f"{stage}/{RECORD_FILE}", json.dumps(record, indent=2) + "\n")

    def write_summary(self) -> None:
        libraries = ("trl", "transformers", "torch", "accelerate", "datasets", "peft")
        summary = {
            "format": FORMAT,
            "versions": {"trl_tldr": __version__} | {name: version(name) for name in libraries},
            "stages": {stage: figures for stage in STAGES if (figures := self.figures(stage)) is not None},
        }
        self.write(SUMMARY_FILE, json.dumps(summary, indent=2) + "\n")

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
        if before == settings or not (finished or any(folder.glob("checkpoint-*"))):
            return
        changes = "; ".join(
            f"`{key}` was {_shown(before, key)} and is now {_shown(settings, key)}"
            for key in sorted(before.keys() | settings.keys())
            if _shown(before, key) != _shown(settings, key)
        )
        redo = "`trl_tldr eval` evaluates again" if stage == "eval" else f"delete {folder} and the stages after it"
        raise UserError(
            f"The {stage} stage in {self.path} {'finished' if finished else 'has checkpoints'} with other settings: "
            f"{changes}. To go on as before, use {self.path / RECIPE_FILE} as the recipe. For the new settings, choose "
            f"another `--output_dir`, or {redo}."
        )

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = FileLock(self.path / ".lock").acquire(timeout=0)
        except Timeout as error:
            raise UserError(
                f"Another trl_tldr is running in {self.path}. Wait, or choose another `--output_dir`."
            ) from error
        except OSError as error:
            raise UserError(f"Cannot write to `output_dir` {self.path}: {error.strerror}.") from error
        with held:
            yield


def _shown(settings: dict[str, Any], key: str) -> str:
    return json.dumps(settings[key], sort_keys=True) if key in settings else "the default"
