"""Doing a sweep's runs, and its table of means and spreads."""

import json
import logging
import os
import shutil
import statistics
from contextlib import nullcontext
from functools import reduce
from itertools import groupby
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import release_memory
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trl_tldr.errors import UserError
from trl_tldr.pipeline.dependencies import dependencies
from trl_tldr.pipeline.folder import FORMAT, RunFolder
from trl_tldr.pipeline.recipe import TRAINING_STAGES
from trl_tldr.pipeline.run import run as run_recipe
from trl_tldr.pipeline.settings import check_stages
from trl_tldr.pipeline.sweeps import Run

logger = logging.getLogger(__name__)

TABLE_FILE, FAILURE_FILE = "sweep.json", "failure.txt"
# name: its column, its format, and where it is among the eval stage's figures
FIGURES = {
    "sft_rougeL": ("SFT ROUGE-L", ".3f", ("policies", "sft", "rougeL")),
    "reward_accuracy": ("RM accuracy", ".3f", ("preferences", "reward", "accuracy")),
    "dpo_accuracy": ("DPO accuracy", ".3f", ("preferences", "dpo", "accuracy")),
    "ppo_score_gain": ("PPO gain", ".2f", ("policies", "ppo", "score_gain")),
    "ppo_kl": ("PPO KL", ".1f", ("policies", "ppo", "kl")),
    "ppo_rougeL": ("PPO ROUGE-L", ".3f", ("policies", "ppo", "rougeL")),
    "ppo_tokens": ("PPO tokens", ".1f", ("policies", "ppo", "tokens")),
    "ppo_eos_rate": ("PPO EOS", ".2f", ("policies", "ppo", "eos_rate")),
}


def run_sweep(runs: list[Run], path: Path) -> dict[str, Any]:
    """Do what is left of each run, and return the table. A run that fails is noted, and the others go on."""
    settings = {}
    for run in runs:  # so that a mistake in the last run shows before the first has trained
        try:
            stages = check_stages(run.recipe)
        except UserError as error:
            raise UserError(f"In {run.recipe_name}, {run.variant}: {error}") from error
        wanted = [name for name in TRAINING_STAGES if name in run.recipe.stages]
        settings[run.recipe.output_dir] = {name: dependencies(name, run.recipe, stages) for name in wanted}
        for name, values in settings[run.recipe.output_dir].items():
            _folder(run).require_same_settings(name, values)

    folder, is_main = RunFolder(path), PartialState().is_main_process
    ordered = sorted(runs, key=lambda run: (_folder(run).path / FAILURE_FILE).is_file())
    with folder.locked() if is_main else nullcontext():
        for number, run in enumerate(ordered, start=1):
            logger.info("\n==== Run %d of %d: %s ====", number, len(runs), run.recipe.output_dir)
            PartialState().wait_for_everyone()
            if is_main:
                (_folder(run).path / FAILURE_FILE).unlink(missing_ok=True)
                _reuse_stages(run, runs, settings[run.recipe.output_dir])
            PartialState().wait_for_everyone()
            try:
                _attempt(run)
            finally:
                if is_main:
                    folder.write(TABLE_FILE, json.dumps(sweep_table(runs), indent=2) + "\n")
            release_memory()
    return sweep_table(runs)


def _folder(run: Run) -> RunFolder:
    return RunFolder(Path(run.recipe.output_dir).expanduser())


def _attempt(run: Run) -> None:
    try:
        run_recipe(run.recipe)
    except Exception as error:
        _folder(run).write(FAILURE_FILE, f"{type(error).__name__}: {error}\n")
        if PartialState().num_processes > 1:  # the others may be waiting for this one, inside a step
            raise
        logger.error(
            "This run failed: %s", error, exc_info=not isinstance(error, UserError | FloatingPointError | MemoryError)
        )


def _reuse_stages(run: Run, runs: list[Run], settings: dict[str, dict[str, Any]]) -> None:
    """Link in each stage that another run has finished with the same settings."""
    for stage in (stage for stage in settings if not (_folder(run).path / stage).exists()):
        records = ((_folder(other), _folder(other).record(stage)) for other in runs)
        done = (
            other for other, record in records if record and record["figures"] and record["settings"] == settings[stage]
        )
        if (other := next(done, None)) is not None:
            draft = _folder(run).path / f".{stage}.part"
            shutil.rmtree(draft, ignore_errors=True)
            shutil.copytree(other.path / stage, draft, copy_function=_link_or_copy)
            draft.rename(_folder(run).path / stage)
            logger.info("%s is taken from %s.", stage, other.path)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # the file system has no links
        shutil.copy2(source, target)


def sweep_table(runs: list[Run]) -> dict[str, Any]:
    """A row for each recipe and variant. Its figures are over the seeds that finished; `sd` is the sample's."""
    rows = []
    for (recipe, variant), seeds in groupby(runs, key=lambda run: (run.recipe_name, run.variant)):
        outcomes = list(map(_outcome, seeds))
        finished = [outcome["figures"] for outcome in outcomes if outcome["status"] == "finished"]
        values = {name: [figures[name] for figures in finished if name in figures] for name in FIGURES}
        spreads = {
            name: {"mean": statistics.fmean(seen), "sd": statistics.stdev(seen) if len(seen) > 1 else None}
            for name, seen in values.items()
            if seen
        }
        rows.append(
            {"recipe": recipe, "variant": variant, "finished": len(finished), "figures": spreads, "runs": outcomes}
        )
    failed = sum(outcome["status"] == "failed" for row in rows for outcome in row["runs"])
    return {"format": FORMAT, "failed": failed, "rows": rows}


def _outcome(run: Run) -> dict[str, Any]:
    folder, outcome = _folder(run), {"seed": run.recipe.seed, "folder": run.recipe.output_dir}
    if (folder.path / FAILURE_FILE).is_file():
        return outcome | {"status": "failed", "error": (folder.path / FAILURE_FILE).read_text(encoding="utf-8").strip()}
    if any(folder.figures(stage) is None for stage in run.recipe.stages):
        return outcome | {"status": "unfinished"}
    evaluation = folder.figures("eval") or {}
    found = {name: reduce(lambda at, key: at.get(key, {}), keys, evaluation) for name, (*_, keys) in FIGURES.items()}
    return outcome | {"status": "finished", "figures": {name: value for name, value in found.items() if value != {}}}


def print_sweep(table: dict[str, Any]) -> None:
    names = [name for name in FIGURES if any(name in row["figures"] for row in table["rows"])]
    shown = Table("recipe", "variant", "finished", *(FIGURES[name][0] for name in names), box=box.SIMPLE_HEAD)
    for row in table["rows"]:
        cells = (_cell(row["figures"].get(name), FIGURES[name][1]) for name in names)
        shown.add_row(Text(row["recipe"]), Text(row["variant"]), f"{row['finished']} of {len(row['runs'])}", *cells)
    Console(width=max(Console().width, 200)).print(shown)
    print("Mean ± standard deviation over the seeds that finished.")
    for outcome in (outcome for row in table["rows"] for outcome in row["runs"] if outcome["status"] == "failed"):
        print(f"{outcome['folder']} failed. {outcome['error']}")


def _cell(spread: dict[str, Any] | None, style: str) -> str:
    if spread is None:
        return ""
    return format(spread["mean"], style) + ("" if spread["sd"] is None else f" ± {spread['sd']:{style}}")
