"""Which of a recipe's stages are left to do, given what its folder holds."""

from dataclasses import replace
from pathlib import Path

from trl_tldr.data import check_source
from trl_tldr.data.config import SOURCES
from trl_tldr.errors import UserError
from trl_tldr.kinds import RECIPE_FILE
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.context.continuing import has_raised_budget
from trl_tldr.pipeline.context.dependencies import dependencies
from trl_tldr.pipeline.context.inputs import (
    damaged_outputs,
    require_intact,
    require_same_inputs,
)
from trl_tldr.pipeline.recipe.stage import lineage
from trl_tldr.pipeline.stages.base import Stage
from trl_tldr.pipeline.stages.trained import check_adapters
from trl_tldr.runs.folder import RunFolder


def is_unfinished(stages: dict[str, Stage], name: str, folder: RunFolder, is_wanted: bool = True) -> bool:
    """Raises if the folder holds work that was done with other settings or inputs. A stage that is wanted may go on."""
    stage, settings = stages[name], dependencies(name, stages)
    goes_on = is_wanted and has_raised_budget(stage, folder, settings)
    if not goes_on:
        folder.require_same_settings(name, settings)
    require_same_inputs(name, stages, folder)
    if goes_on or folder.metrics(name) is None:
        return True
    if stage.evaluates and damaged_outputs(folder, name):
        return True
    readers = (other for other in stages if other != name and name in lineage(stages, [other]))
    trained = ", ".join(filter(folder.has_saved_work, readers))
    if (trained and not is_wanted) or not stage.has_new_input(folder):
        return False
    if trained:
        raise UserError(
            f"{name} has new votes, but {trained} trained on the old. To use the new ones, delete {trained} from "
            f"{folder.path}. To go on without them, leave {name} out of `--stages`."
        )
    return True


def pending_stages(context: Context[Stage], wanted: list[str], afresh: bool) -> list[str]:
    """In order. Raises if the recipe or the folder does not allow them."""
    recipe, stages, folder = context.recipe, context.stages, context.folder
    for use in SOURCES:
        for source in recipe.data.sources(use):
            check_source(source, use)
    makers = [name for name in stages if not stages[name].evaluates]
    evaluations = [name for name in wanted if name not in makers]
    read = lineage(stages, [*wanted, *(makers if evaluations else ())])
    for name in makers:
        _check_from(name, stages[name].source, folder)
        if name in read:
            require_intact(folder, name)
    unfinished = [name for name in makers if is_unfinished(stages, name, folder, name in wanted)]

    # Models named by `from` go first, so that an unfit one shows before any training.
    due = [name for name in read if stages[name].source]
    due += [name for name in read if name in wanted or folder.metrics(name)]  # a finished one may have new votes
    pending = [name for name in dict.fromkeys(due) if name in unfinished]
    for name in pending:
        _require_inputs(stages[name], context, missing=[other for other in unfinished if other not in pending])
    check_adapters(recipe, [stages[name] for name in pending])

    has_new_models, models = bool(pending), set(replace(context, pending=pending).models())
    for name in evaluations:
        evaluated = set((folder.metrics(name) or {}).get("models", ()))
        is_behind = evaluated and any(folder.metrics(model) is not None for model in models - evaluated)
        if afresh or is_behind or is_unfinished(stages, name, folder) or has_new_models or evaluated != models:
            pending.append(name)
    return pending


def _require_inputs(stage: Stage, context: Context[Stage], missing: list[str]) -> None:
    for need in stage.needs:
        if need.stage in missing:
            instead = f", or name a model with `--{need.stage}.from`" if context.stages[need.stage].kind.trains else ""
            instead += ", or name other `rewards`" if need.key == "rewards" else ""
            raise UserError(
                f"{stage.name} needs the result of {need.stage}, and {context.folder.path} has none. Run the "
                f"{need.stage} stage first{instead}."
            )
    for source in stage.datasets:
        if not context.recipe.data.sources(source):
            others = " or `data.completions`" if source == "prompts" else ""
            raise UserError(f"{stage.name} needs `data.{source}`{others}: a Hub id, a folder or a file.")


def _check_from(name: str, source: str | None, folder: RunFolder) -> None:
    if source is None:
        return
    if Path(source).resolve() == (folder.path / name).resolve():
        raise UserError(
            f"`{name}.from` is this run's own {name} stage. Leave it out, or choose another `--output_dir`."
        )
    if (Path(source) / RECIPE_FILE).is_file():
        raise UserError(f"`{name}.from` names a run folder. Name the model in it: {Path(source) / name}.")
