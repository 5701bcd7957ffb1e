"""Doing a sweep's runs, and its table of means and spreads."""

import json
import logging
import os
import shutil
from contextlib import nullcontext, suppress
from functools import partial
from itertools import compress, groupby
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import release_memory

from trl_tldr.errors import UserError, Waiting
from trl_tldr.kinds import DEFAULT_EVALUATION, RECIPE_FILE
from trl_tldr.models.processes import on_main_process
from trl_tldr.pipeline.context.dependencies import dependencies
from trl_tldr.pipeline.context.inputs import Inputs, changed_inputs, inputs_of
from trl_tldr.pipeline.running.holding import holding
from trl_tldr.pipeline.running.reporting import TABLE_FILE, current_metrics, write_report
from trl_tldr.pipeline.running.runner import run_stages
from trl_tldr.pipeline.running.schedule import is_unfinished
from trl_tldr.pipeline.stages.base import Stage, check_stages
from trl_tldr.pipeline.studies.length_study import length_tables
from trl_tldr.pipeline.studies.sweep_files import Run
from trl_tldr.records import Metrics
from trl_tldr.report.length_table import length_table
from trl_tldr.report.results import headlines, spreads, subjects_of
from trl_tldr.report.tables import Table, terminal_text
from trl_tldr.report.variants import spread_table
from trl_tldr.runs.folder import FORMAT, REPORT_FILE, RunFolder

logger = logging.getLogger(__name__)

FAILURE_FILE = "failure.txt"
# Keys that change what a stage's folder holds, though not its model.
RECORDED = ("guard", "keep_checkpoints", "save_", "record_margins")

Plan = tuple[dict[str, Any], Inputs]  # a stage's settings, and the fingerprints of what it reads


def run_sweep(runs: list[Run], path: Path, with_length: bool = False) -> dict[str, Any]:
    """Do what is left of each run, and return the table. A run that fails is noted, and the others go on."""
    plans = check_runs(runs)
    folder, is_main = RunFolder(path), PartialState().is_main_process
    with holding(folder):
        has_failed = on_main_process(lambda: [(_folder(run).path / FAILURE_FILE).is_file() for run in runs])
        ordered = [runs[at] for at in sorted(range(len(runs)), key=has_failed.__getitem__)]
        for number, run in enumerate(ordered, start=1):
            logger.info("\n==== Run %d of %d: %s ====", number, len(runs), run.recipe.output_dir)
            PartialState().wait_for_everyone()
            if is_main:
                (_folder(run).path / FAILURE_FILE).unlink(missing_ok=True)
                _reuse_stages(run, runs, plans[run.recipe.output_dir])
            PartialState().wait_for_everyone()
            try:
                _attempt(run)
            finally:
                if is_main:
                    folder.write(TABLE_FILE, json.dumps(sweep_table(runs), indent=2) + "\n")
            release_memory()
        table = on_main_process(partial(sweep_table, runs))
        if with_length:
            is_finished = on_main_process(lambda: [_outcome(run)["status"] == "finished" for run in runs])
            table["length"] = length_tables(runs, list(compress(runs, is_finished)))
            if is_main:
                folder.write(TABLE_FILE, json.dumps(table, indent=2) + "\n")
        if is_main and (started := [_folder(run).path for run in runs if (_folder(run).path / RECIPE_FILE).is_file()]):
            write_report(started, path / REPORT_FILE, [path])
        PartialState().wait_for_everyone()
    return table


def check_runs(runs: list[Run]) -> dict[str, dict[str, Plan]]:
    """So that a mistake in the last run shows before the first trains. Gives its stages' settings and inputs."""
    plans = {}
    for run in runs:
        try:
            stages = check_stages(run.recipe)
        except UserError as error:
            raise UserError(f"In {run.recipe_name}, {run.variant}: {error}") from error
        if any(stage.is_pushed for stage in stages.values()):
            raise UserError("A sweep's runs would overwrite one repository. Push those you want with `trl_tldr push`.")
        plans[run.recipe.output_dir] = on_main_process(partial(_plans_of, run, stages))
    return plans


def _plans_of(run: Run, stages: dict[str, Stage]) -> dict[str, Plan]:
    for name in run.recipe.stages:
        is_unfinished(stages, name, _folder(run))
    shared = (name for name in run.recipe.stages if stages[name].kind.makes != "figures")
    return {name: (dependencies(name, stages), inputs_of(name, stages, _folder(run))) for name in shared}


def _folder(run: Run) -> RunFolder:
    return RunFolder(Path(run.recipe.output_dir).expanduser())


def _attempt(run: Run) -> None:
    try:
        run_stages(run.recipe)
    except Exception as error:
        with suppress(UserError) if PartialState().num_processes > 1 else nullcontext():  # all may write it at once
            _folder(run).write(FAILURE_FILE, f"{type(error).__name__}: {error}\n")
        if PartialState().num_processes > 1:  # the others may be waiting for this one, inside a step
            raise
        logger.error(
            "This run failed: %s",
            error,
            exc_info=not isinstance(error, UserError | Waiting | FloatingPointError | MemoryError),
        )


def _reuse_stages(run: Run, runs: list[Run], planned: dict[str, Plan]) -> None:
    """Link in each stage that another run has finished with the same settings and inputs."""
    for stage, plan in planned.items():
        if (_folder(run).path / stage).exists():
            continue
        donor = next((other for other in runs if _has_finished_alike(other, run, stage, plan)), None)
        if donor is not None:
            draft = _folder(run).path / f".{stage}.part"
            shutil.rmtree(draft, ignore_errors=True)
            shutil.copytree(_folder(donor).path / stage, draft, copy_function=_link_or_copy)
            draft.rename(_folder(run).path / stage)
            logger.info("%s is taken from %s.", stage, _folder(donor).path)


def _has_finished_alike(other: Run, run: Run, stage: str, plan: Plan) -> bool:
    if stage not in other.recipe.sections or _recorded(other, stage) != _recorded(run, stage):
        return False
    record, (settings, inputs) = _folder(other).record(stage), plan
    return bool(record and record["figures"] and record["settings"] == settings and not changed_inputs(record, inputs))


def _recorded(run: Run, stage: str) -> dict[str, Any]:
    return {key: value for key, value in run.recipe.sections[stage].items() if key.startswith(RECORDED)}


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # the file system has no links
        shutil.copy2(source, target)


def sweep_table(runs: list[Run]) -> dict[str, Any]:
    """A row for each recipe and variant. Its metrics are over the seeds that finished; `sd` is the sample's."""
    rows = []
    for (recipe, variant), seeds in groupby(runs, key=lambda run: (run.recipe_name, run.variant)):
        outcomes = list(map(_outcome, seeds))
        finished = [outcome["figures"] for outcome in outcomes if outcome["status"] == "finished"]
        rows.append(
            {
                "recipe": recipe,
                "variant": variant,
                "finished": len(finished),
                "subjects": list(dict.fromkeys(name for outcome in outcomes for name in outcome.pop("subjects", ()))),
                "figures": spreads(finished),
                "runs": outcomes,
            }
        )
    failed = sum(outcome["status"] == "failed" for row in rows for outcome in row["runs"])
    return {"format": FORMAT, "failed": failed, "rows": rows}


def _outcome(run: Run) -> dict[str, Any]:
    folder, outcome = _folder(run), {"seed": run.recipe.seed, "folder": run.recipe.output_dir}
    if (folder.path / FAILURE_FILE).is_file():
        return outcome | {"status": "failed", "error": (folder.path / FAILURE_FILE).read_text(encoding="utf-8").strip()}
    if any(folder.metrics(stage) is None for stage in run.recipe.stages):
        return outcome | {"status": "unfinished"}
    evaluation = next(iter(folder.evaluations()), DEFAULT_EVALUATION)
    metrics = headlines(stages := current_metrics(folder), evaluation)
    return outcome | {"status": "finished", "figures": metrics, "subjects": subjects_of(stages.get(evaluation, {}))}


def print_sweep(table: Metrics) -> None:
    parts: list[Table | str] = [length_table(study) for study in table.get("length", ())]
    if table.get("length") == []:
        parts.append("There is no length table: it needs the first variant's sft, reward and eval stages.")
    if not table.get("length"):
        labels = [
            {"recipe": row["recipe"], "variant": row["variant"], "finished": f"{row['finished']} of {len(row['runs'])}"}
            for row in table["rows"]
        ]
        parts += [spread_table(table["rows"], labels), "Mean ± standard deviation over the seeds that finished."]
    for row in table["rows"]:
        parts += [f"{run['folder']} failed. {run['error']}" for run in row["runs"] if run["status"] == "failed"]
    print(terminal_text(*parts))
