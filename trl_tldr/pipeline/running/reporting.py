"""From run folders to their report. That of one run loads no torch."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from trl_tldr.audits.cartography import MARGINS_FILE
from trl_tldr.data.chat.conversation import chat_or_text
from trl_tldr.data.pairs import write_whole
from trl_tldr.errors import UserError
from trl_tldr.kinds import DEFAULT_EVALUATION, DEFAULT_REWARD, RECIPE_FILE
from trl_tldr.pipeline.context.upgrade import is_outdated, upgrade
from trl_tldr.pipeline.recipe.fields import field_defaults
from trl_tldr.pipeline.recipe.stage import class_of
from trl_tldr.records import Row
from trl_tldr.report.browser import MOST_CHARACTERS, MOST_COMPLETIONS
from trl_tldr.report.page import run_page, runs_page
from trl_tldr.report.results import Results
from trl_tldr.runs.folder import RunFolder, parsed, row_files
from trl_tldr.runs.rollouts import ROLLOUTS_FOLDER, SavedRollouts

TABLE_FILE = "sweep.json"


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
    stages, unfinished, kinds = folder.finished(), folder.unfinished(), folder.kinds()
    logs = {stage: log for stage in (*stages, *unfinished) if (log := folder.log(stage))}
    scorer = next((stage for stage in stages if kinds[stage].makes == "reward model"), DEFAULT_REWARD)
    margins = [file for file in [path / scorer / MARGINS_FILE] if scorer in stages and file.is_file()]

    def by(evaluation: str) -> Results:
        files = [*(row_files(path / evaluation, kinds) if evaluation in stages else ()), *margins]
        rows = {file.stem: parsed(file, _rows_in) for file in files}
        if evaluation in stages:
            stages[evaluation], rows = upgrade(stages[evaluation], rows, path, folder.recipe())
        return Results(name or path.resolve().name, folder.recipe(), stages, logs, rows, evaluation)

    first, *further = map(by, folder.evaluations() or [DEFAULT_EVALUATION])
    return replace(first, further=further, unfinished=unfinished)


def current_metrics(folder: RunFolder) -> dict[str, dict[str, Any]]:
    """Each finished stage's figures, with an earlier release's evaluations counted again. Show only these."""
    stages = folder.finished()
    is_current = not any(is_outdated(stages[name]) for name in folder.evaluations())
    return stages if is_current else read_results(folder.path).stages


def _rows_in(text: str) -> list[Row]:
    return [chat_or_text(json.loads(line)) for line in text.split("\n") if line.strip()]


def write_report(paths: Sequence[Path], output: Path, sweeps: Sequence[Path] = ()) -> None:
    """The page has the length tables of those of `paths` and `sweeps` that are a sweep's folder."""
    tables = (parsed(path / TABLE_FILE, json.loads) for path in (*paths, *sweeps) if (path / TABLE_FILE).is_file())
    studies = [study for table in tables for study in table.get("length", ())]
    runs = list(dict.fromkeys(run.resolve() for path in paths for run in find_runs(path)))
    top = os.path.commonpath([run.parent for run in runs])
    results = [replace(read_results(run, run.relative_to(top).as_posix()), variant=_variant_of(run)) for run in runs]
    is_one = len(runs) == 1
    write_whole(output, _page_of(runs[0], results[0]) if is_one else runs_page(results, _settings_of(runs), studies))


def _page_of(path: Path, run: Results) -> str:
    online = [name for name in (*run.stages, *run.unfinished) if run.kinds[name].is_online]
    excerpts, unread = {}, []
    for name in reversed(online):
        saved = SavedRollouts(path / name / ROLLOUTS_FOLDER)
        try:
            excerpts[name] = saved.excerpt(MOST_COMPLETIONS / len(online), MOST_CHARACTERS / len(online))
        except UserError as error:  # which must not cost the rest of the report
            unread.append(f"The episodes of {name} are not shown. {error}")
    return run_page(run, excerpts, unread)


def _variant_of(run: Path) -> str | None:
    """From the table of the sweep that it is in, as RECIPE/VARIANT/SEED."""
    table = run.parent.parent.parent / TABLE_FILE
    for row in parsed(table, json.loads)["rows"] if table.is_file() else ():
        if any(Path(one["folder"]).parts[-3:] == run.parts[-3:] for one in row["runs"]):
            return row["variant"]
    return None


def _settings_of(runs: Sequence[Path]) -> list[dict[str, Any]]:
    """A record leaves out a key at its default. Where another run states that key, this one's value is filled in."""
    folders = list(map(RunFolder, runs))
    records = [{stage: record for stage in folder.kinds() if (record := folder.record(stage))} for folder in folders]
    settings = [{key: value for one in own.values() for key, value in one["settings"].items()} for own in records]
    keys = {key for own in settings for key in own}
    for folder, started, own in zip(folders, records, settings, strict=True):
        recipe = folder.recipe()
        for key in keys - own.keys():
            section, _, field = key.partition(".")
            if section in ("data", "lora", *started) and field in (recipe.get(section) or {}):
                own[key] = recipe[section][field]
            elif section in started:
                own[key] = _defaults_of(recipe[section].get("kind", section)).get(field)
    return settings


def _defaults_of(kind: str) -> dict[str, Any]:
    """Only the config classes know them, so this alone loads torch."""
    defaults = field_defaults(class_of(kind).CONFIG)
    return json.loads(json.dumps(defaults, default=str))
