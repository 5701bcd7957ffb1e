"""From run folders to their report. Loads no torch."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from trl_tldr.audits.cartography import MARGINS_FILE
from trl_tldr.data.chat.conversation import chat_or_text
from trl_tldr.data.pairs import Row, write_whole
from trl_tldr.errors import UserError
from trl_tldr.kinds import DEFAULT_EVALUATION, DEFAULT_REWARD, RECIPE_FILE
from trl_tldr.pipeline.runs.folder import RunFolder, parsed, row_files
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
    """By the run's first evaluation, with any others as `further`."""
    folder = RunFolder(path)
    stages, kinds = folder.finished(), folder.kinds()
    states = {stage: file for stage in stages if (file := path / stage / "trainer_state.json").is_file()}
    logs = {stage: parsed(file, json.loads)["log_history"] for stage, file in states.items()}
    scorer = next((stage for stage in stages if kinds[stage].makes == "reward model"), DEFAULT_REWARD)
    margins = [file for file in [path / scorer / MARGINS_FILE] if scorer in stages and file.is_file()]

    def by(evaluation: str) -> Results:
        files = [*(row_files(path / evaluation, kinds) if evaluation in stages else ()), *margins]
        rows = {file.stem: parsed(file, _rows_in) for file in files}
        return Results(name or path.resolve().name, folder.recipe(), stages, logs, rows, evaluation)

    first, *further = map(by, folder.evaluations() or [DEFAULT_EVALUATION])
    return replace(first, further=further)


def _rows_in(text: str) -> list[Row]:
    return [chat_or_text(json.loads(line)) for line in text.split("\n") if line.strip()]


def write_report(paths: Sequence[Path], output: Path, sweeps: Sequence[Path] = ()) -> None:
    """The page has the length tables of those of `paths` and `sweeps` that are a sweep's folder."""
    tables = (parsed(path / TABLE_FILE, json.loads) for path in (*paths, *sweeps) if (path / TABLE_FILE).is_file())
    studies = [study for table in tables for study in table.get("length", ())]
    runs = list(dict.fromkeys(run.resolve() for path in paths for run in find_runs(path)))
    top = os.path.commonpath([run.parent for run in runs])
    records = ([RunFolder(run).record(stage) or {} for stage in RunFolder(run).kinds()] for run in runs)
    settings = [{key: value for record in own for key, value in record.get("settings", {}).items()} for own in records]
    results = [read_results(run, run.relative_to(top).as_posix()) for run in runs]
    write_whole(output, render(results, settings, studies))
