"""Where a stage works while an earlier result of it still stands, and how the new result takes its place."""

import logging
import shutil
from contextlib import suppress
from typing import Any

from trl_tldr.kinds import RECIPE_FILE, RECORD_FILE
from trl_tldr.pipeline.context.continuing import copy_checkpoints, has_raised_budget
from trl_tldr.pipeline.context.inputs import changed_inputs
from trl_tldr.pipeline.recipe.stage import StageSpec
from trl_tldr.publish.card_files import CARD_FILE
from trl_tldr.replacing import files_in, replace_files, sync
from trl_tldr.runs.folder import RunFolder, record_text, row_files
from trl_tldr.runs.rollouts import ROLLOUTS_FOLDER
from trl_tldr.trainers.checkpoints import complete_checkpoints, newest_checkpoint, set_aside

logger = logging.getLogger(__name__)


def supersedes(stage: StageSpec, folder: RunFolder, settings: dict[str, Any]) -> bool:
    """Whether running it would replace a result, or checkpoints of a smaller budget."""
    if not folder.has_saved_work(stage.name):
        return False
    return folder.metrics(stage.name) is not None or has_raised_budget(stage, folder, settings)


def open_draft(stage: StageSpec, folder: RunFolder, record: dict[str, Any]) -> None:
    """Training goes on with an earlier draft towards the same or a smaller budget. All else starts afresh."""
    drafts, name = folder.drafts, stage.name
    earlier = drafts.record(name)
    can_go_on = (
        earlier is not None
        and not changed_inputs(earlier, record["inputs"])
        and (earlier["settings"] == record["settings"] or has_raised_budget(stage, drafts, record["settings"]))
        and newest_checkpoint(drafts.path / name) is not None
    )
    if not can_go_on:
        reached = (folder.metrics(name) or {}).get("steps", 0)
        further = [path for step, path in complete_checkpoints(drafts.path / name) if step > reached]
        set_aside(further, folder.path / name)
        discard_draft(folder, name)
        if stage.trains:
            copy_checkpoints(folder, name, drafts.path / name)
    drafts.write_record(name, record)


def discard_draft(folder: RunFolder, name: str) -> None:
    (folder.drafts.path / name / RECORD_FILE).unlink(missing_ok=True)  # first, so that no remnant passes for a draft
    shutil.rmtree(folder.drafts.path / name, ignore_errors=True)
    with suppress(OSError):  # it holds another
        folder.drafts.path.rmdir()


def finish(stage: StageSpec, folder: RunFolder, workspace: RunFolder, record: dict[str, Any], recipe: str) -> None:
    """In one step: the stage's files and record, the recipe that gave them, and the evaluations that they outdate."""
    name, path = stage.name, folder.path / stage.name
    texts = {f"{name}/{RECORD_FILE}": record_text(record), RECIPE_FILE: recipe}
    earlier = (folder.record(name) or {}).get("outputs", {})
    for evaluation in folder.evaluations():
        old = folder.record(evaluation) or {}
        read = {own for parts in old.get("inputs", {}).values() for own in (parts or {}).values()}
        if name in old["figures"]["models"] or not read.isdisjoint(earlier.values()):  # the latter, as its judge
            # Its figures and rows are kept, though no longer shown, until a new evaluation replaces them.
            outdated = old | {"figures": None, "outdated_figures": old["figures"]}
            texts[f"{evaluation}/{RECORD_FILE}"] = record_text(outdated)
    moves, stale = {}, []
    if workspace == folder:
        sync(path / file for file in record["outputs"])
    else:
        staying = [
            workspace.path / name / file for file in (RECORD_FILE, CARD_FILE)
        ]  # its owner may have edited a card
        files = (file for file in files_in(workspace.path / name) if file not in staying)
        moves = {file: folder.path / file.relative_to(workspace.path) for file in files}
        stale = [path / file for file in earlier]
        stale += [file for checkpoint in path.glob("checkpoint-*") for file in files_in(checkpoint)]
        stale += files_in(path / ROLLOUTS_FOLDER)
        stale += row_files(path, folder.kinds()) if stage.evaluates else []
    replace_files(folder.path, {folder.path / file: text for file, text in texts.items()}, moves, stale)
    if workspace != folder:
        discard_draft(folder, name)


def mention_draft(folder: RunFolder, name: str) -> None:
    if any((path := folder.drafts.path / name).glob("checkpoint-*")):
        logger.info("Its work towards a larger budget is in %s. Ask for that budget to go on with it.", path)
