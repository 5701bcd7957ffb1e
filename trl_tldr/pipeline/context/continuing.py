"""Going on with a stage whose budget has been raised."""

import json
import os
import shutil
import time
import warnings
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import LambdaLR
from transformers import TrainerCallback

from trl_tldr.errors import UserError
from trl_tldr.kinds import RECORD_FILE
from trl_tldr.pipeline.recipe.stage import StageSpec
from trl_tldr.runs.folder import STATE_FILE, RunFolder
from trl_tldr.runs.rollouts import ROLLOUTS_FOLDER
from trl_tldr.trainers.checkpoints import complete_checkpoints
from trl_tldr.trainers.common import memory_of
from trl_tldr.trainers.engines import engine_of

BUDGETS = ("max_steps", "total_episodes", "num_train_epochs")  # the first that is set decides
NOT_THE_MODEL = shutil.ignore_patterns(
    "checkpoint-*", "earlier-*", "scout-*", "runs", ".*", RECORD_FILE, ROLLOUTS_FOLDER
)


def has_raised_budget(stage: StageSpec, folder: RunFolder, settings: dict[str, Any]) -> bool:
    """Whether that is all that has changed since the stage ran. Raises if it then cannot go on."""
    if not stage.trains or (record := folder.record(stage.name)) is None:
        return False
    before, defaults = record["settings"], stage.defaults()
    deciding = next(field for field in BUDGETS if (getattr(stage.config, field, None) or 0) > 0)
    key, metrics = f"{stage.name}.{deciding}", record["figures"] or {}
    was = before.get(key, defaults[deciding]) or 0
    if before | {key: 0} != settings | {key: 0} or not 0 < was < getattr(stage.config, deciding):
        return False
    needs_checkpoint = engine_of(stage.config) or getattr(stage.config, "odin", False)
    if metrics.get("kept_step", metrics.get("steps")) != metrics.get("steps"):
        obstacle = f"it kept the model of step {metrics['kept_step']}, which was not its last"
    elif metrics and needs_checkpoint and not _has_last_checkpoint(folder, stage.name):
        obstacle = "DeepSpeed, FSDP and ODIN need the last checkpoint, which only `keep_checkpoints` keeps"
    else:
        return True
    raise UserError(f"{stage.name} cannot go on: {obstacle}. Add a stage with `start: {stage.name}` instead.")


def copy_checkpoints(folder: RunFolder, name: str, draft: Path) -> None:
    """Give a draft the stage's checkpoints to resume from. A finished stage without its last one gives its model."""
    path, metrics = folder.path / name, folder.metrics(name)
    for _, checkpoint in reversed(list(complete_checkpoints(path))):
        shutil.copytree(checkpoint, draft / checkpoint.name, copy_function=_link_or_copy)
    if (path / ROLLOUTS_FOLDER).is_dir():
        shutil.copytree(path / ROLLOUTS_FOLDER, draft / ROLLOUTS_FOLDER, copy_function=_link_or_copy)
    if metrics is not None and not (last := draft / f"checkpoint-{metrics['steps']}").is_dir():
        shutil.copytree(path, last, ignore=NOT_THE_MODEL, copy_function=_link_or_copy)
        last.touch()  # `Trainer` deletes the checkpoints with the oldest times


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # the file system has no links
        shutil.copy2(source, target)


def _has_last_checkpoint(folder: RunFolder, name: str) -> bool:
    return (folder.metrics(name) or {})["steps"] in dict(complete_checkpoints(folder.path / name))


class Continuity(TrainerCallback):
    """Carries a stage's clock over from earlier commands, and moves the learning rate onto a longer schedule."""

    def __init__(self, checkpoint: Path | None) -> None:
        self._planned_steps = checkpoint and json.loads((checkpoint / STATE_FILE).read_text())["max_steps"]
        self.earlier_seconds = self._started = 0.0

    def on_train_begin(self, args: Any, state: Any, control: Any, lr_scheduler: Any = None, **_: Any) -> None:
        self.earlier_seconds, self._started = memory_of(state, "clock").get("seconds", 0.0), time.monotonic()
        if state.best_model_checkpoint:  # it was saved under another path if this is a draft, or the run has moved
            state.best_model_checkpoint = str(Path(args.output_dir, Path(state.best_model_checkpoint).name))
        schedule = getattr(lr_scheduler, "scheduler", lr_scheduler)
        if self._planned_steps and self._planned_steps != state.max_steps and isinstance(schedule, LambdaLR):
            schedule.last_epoch = state.global_step - 1
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # of a step before the optimizer's
                schedule.step()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        memory_of(state, "clock")["seconds"] = self.earlier_seconds + time.monotonic() - self._started
