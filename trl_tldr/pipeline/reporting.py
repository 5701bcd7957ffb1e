"""From run folders to their report. Loads no torch."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from trl_tldr.audits.cartography import MARGINS_FILE
from trl_tldr.data.pairs import write_whole
from trl_tldr.errors import UserError
from trl_tldr.pipeline.folder import EVAL_ROWS, RunFolder
from trl_tldr.pipeline.recipe import RECIPE_FILE, STAGES, TRAINING_STAGES
from trl_tldr.report.page import render
from trl_tldr.report.results import Results

REPORT_FILE, TABLE_FILE = "report.html", "sweep.json"


def find_runs(path: Path) -> list[Path]:
    """A run folder, or the runs in a sweep's."""
    runs = (
        [path]
        if (path / RECIPE_FILE).is_file()
        else sorted(file.parent for file in path.glob(f"*/*/seed-*/{RECIPE_FILE}"))
    )
    if not runs:
        raise UserError(f"{path} is neither a run's folder nor a sweep's: there is no {RECIPE_FILE} in it.")
    return runs


def read_results(path: Path, name: str | None = None) -> Results:
    folder = RunFolder(path)
    stages = {stage: figures for stage in STAGES if (figures := folder.figures(stage)) is not None}
    logs = {stage: path / stage / "trainer_state.json" for stage in TRAINING_STAGES if stage in stages}
    files = [file for name in EVAL_ROWS if "eval" in stages and (file := path / f"eval/{name}.jsonl").is_file()]
    files += [file for file in [path / "reward" / MARGINS_FILE] if "reward" in stages and file.is_file()]
    return Results(
        name or path.resolve().name,
        _parsed(path / RECIPE_FILE, yaml.safe_load),
        stages,
        {stage: _parsed(file, json.loads)["log_history"] for stage, file in logs.items() if file.is_file()},
        {
            file.stem: _parsed(file, lambda text: [json.loads(line) for line in text.split("\n") if line.strip()])
            for file in files
        },
    )


def _parsed(file: Path, parse: Any) -> Any:
    try:
        return parse(file.read_text(encoding="utf-8"))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"{file} is missing or damaged. Restore it, or run its stage again.") from error


def write_report(paths: Sequence[Path], output: Path, sweeps: Sequence[Path] = ()) -> None:
    """The page has the length tables of those of `paths` and `sweeps` that are a sweep's folder."""
    tables = (_parsed(path / TABLE_FILE, json.loads) for path in (*paths, *sweeps) if (path / TABLE_FILE).is_file())
    studies = [study for table in tables for study in table.get("length", ())]
    runs = list(dict.fromkeys(run.resolve() for path in paths for run in find_runs(path)))
    top = os.path.commonpath([run.parent for run in runs])
    settings = [
        {
            key: value
            for stage in STAGES
            for key, value in (RunFolder(run).record(stage) or {}).get("settings", {}).items()
        }
        for run in runs
    ]
    results = [read_results(run, run.relative_to(top).as_posix()) for run in runs]
    write_whole(output, render(results, settings, studies))
