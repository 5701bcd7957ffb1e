"""Running a recipe: check all of it, then do each stage that is not finished."""

import logging
import textwrap
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from accelerate import PartialState
from accelerate.utils import gather_object

from trl_tldr.data import check_source
from trl_tldr.data.config import SOURCES
from trl_tldr.errors import RunStopped, UserError, is_out_of_memory
from trl_tldr.evaluation.tables import print_evaluation
from trl_tldr.kinds import ORIGINAL, RECIPE_FILE
from trl_tldr.models.devices import peak_bytes, reset_peak
from trl_tldr.pipeline.planning.forecast import forecast_text
from trl_tldr.pipeline.planning.memory import GIB
from trl_tldr.pipeline.planning.plan import prepare_device
from trl_tldr.pipeline.recipe.loading import Recipe
from trl_tldr.pipeline.runs.context import Context
from trl_tldr.pipeline.runs.continuing import has_raised_budget, reopen
from trl_tldr.pipeline.runs.dependencies import dependencies
from trl_tldr.pipeline.runs.folder import RunFolder, row_files
from trl_tldr.pipeline.runs.hub import open_repositories, push_stage, repository_of, stage_card
from trl_tldr.pipeline.runs.reporting import REPORT_FILE, read_results, write_report
from trl_tldr.pipeline.stages.base import Stage, check_stage, check_stages, lineage, resolved_recipe
from trl_tldr.pipeline.stages.trained import check_adapters
from trl_tldr.report.findings import findings
from trl_tldr.trainers.checkpoints import newest_checkpoint, remove_checkpoints

logger = logging.getLogger(__name__)

DISCARD_FILE = ".discard-checkpoints"


def run(recipe: Recipe, only: str | None = None) -> None:
    """Run the recipe's stages, or `only` one. Asked for by name, an evaluation always starts afresh."""
    stages, folder = check_stages(recipe), RunFolder(Path(recipe.output_dir).expanduser())
    wanted, is_main = [only] if only else recipe.stages, PartialState().is_main_process
    context = Context(recipe, stages, folder)
    _plan(context, wanted, afresh=only is not None)
    for name in context.pending:
        stages[name].check(context)
    context.check_model()
    with folder.locked() if is_main else nullcontext():
        pushed = [stages[name] for name in wanted if stages[name].is_pushed]
        if is_main:
            open_repositories(pushed)
        _announce(context, prepare_device(context))
        PartialState().wait_for_everyone()
        if is_main:
            folder.write_recipe(resolved_recipe(recipe, stages))
            for name in stages:
                _discard_checkpoints(folder, name)
        PartialState().wait_for_everyone()
        for name in (name for name in wanted if name not in context.pending):
            logger.info("%s is finished already.", name)
        for name in context.pending:
            _run_stage(context, name)
        if is_main:
            folder.write_summary()
            for name in (name for name, figures in folder.finished().items() if "steps" in figures and name in stages):
                folder.write(f"{name}/README.md", stage_card(folder, name).text())
            write_report([folder.path], folder.path / REPORT_FILE)
            for name in (name for name in wanted if stages[name].evaluates):
                print_evaluation(folder.figures(name) or {}, folder.kinds())
            for stage in pushed:
                push_stage(folder, stage.name, repository_of(stage))
            _conclude(folder)
    for reason in filter(None, (stages[name].shortfall(folder.figures(name) or {}) for name in wanted)):
        raise RunStopped(reason)


def _announce(context: Context, hours: dict[str, float]) -> None:
    if names := [name for name in context.pending if context.stages[name].kind_name != ORIGINAL]:
        logger.info("%s", "\n".join([forecast_text(names, hours), *context.data.losses]))


def _conclude(folder: RunFolder) -> None:
    """As the report begins."""
    for title, sentences in zip(
        ("What the figures show", "What to doubt"), findings(read_results(folder.path)), strict=True
    ):
        if sentences:
            print(
                f"\n{title}:",
                *(textwrap.fill(text, 118, initial_indent="- ", subsequent_indent="  ") for text in sentences),
                sep="\n",
            )
    print(f"\nThe report is {folder.path / REPORT_FILE}.", flush=True)


def is_unfinished(stages: dict[str, Stage], name: str, folder: RunFolder, is_wanted: bool = True) -> bool:
    """Raises if the folder holds work that was done with other settings. A stage that is wanted may go on."""
    settings = dependencies(name, stages)
    if is_wanted and has_raised_budget(stages[name], folder, settings):
        return True
    folder.require_same_settings(name, settings)
    if folder.figures(name) is None or not (is_wanted and stages[name].has_new_input(folder)):
        return folder.figures(name) is None
    if readers := [
        other for other in stages if other != name and name in lineage(stages, [other]) and folder.record(other)
    ]:
        logger.warning(
            "%s has new input, which is not read: %s trained on the old. Delete those to use it.",
            name,
            ", ".join(readers),
        )
    return not readers


def _plan(context: Context, wanted: list[str], afresh: bool) -> None:
    """Put the stages left to do in `context.pending`. Raises if the recipe or the folder does not allow them."""
    recipe, stages, folder = context.recipe, context.stages, context.folder
    for use in SOURCES:
        for source in recipe.data.sources(use):
            check_source(source, use)
    makers = [name for name in stages if not stages[name].evaluates]
    evaluations = [name for name in wanted if name not in makers]
    for name in makers:
        _check_from(name, stages[name].source, folder)
    unfinished = [name for name in makers if is_unfinished(stages, name, folder, name in wanted)]

    # Models named by `from` go first, so that an unfit one shows before any training.
    read = lineage(stages, [*wanted, *(makers if evaluations else ())])
    due = [name for name in read if stages[name].source] + [name for name in read if name in wanted]
    context.pending = [name for name in dict.fromkeys(due) if name in unfinished]
    for stage in (stages[name] for name in context.pending):
        _require_inputs(stage, context, unfinished)
    check_adapters(recipe, [stages[name] for name in context.pending])
    has_new_models = bool(context.pending)
    for name in evaluations:
        is_due = afresh or is_unfinished(stages, name, folder) or has_new_models
        if is_due or set((folder.figures(name) or {})["models"]) != set(context.models()):
            context.pending.append(name)


def _require_inputs(stage: Stage, context: Context, unfinished: list[str]) -> None:
    for need in (need for need in stage.needs if need.stage in unfinished and need.stage not in context.pending):
        instead = f", or name a model with `--{need.stage}.from`" if context.stages[need.stage].kind.trains else ""
        instead += ", or name other `rewards`" if need.key == "rewards" else ""
        raise UserError(
            f"{stage.name} needs the result of {need.stage}, and {context.folder.path} has none. Run the {need.stage} "
            f"stage first{instead}."
        )
    for source in (source for source in stage.datasets if not context.recipe.data.sources(source)):
        others = " or `data.summaries`" if source == "prompts" else ""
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


def _run_stage(context: Context, name: str) -> None:
    # A new config makes accelerate forget the last stage's engine and precision.
    stage, folder, state = check_stage(name, context.recipe), context.folder, PartialState()
    settings, started = dependencies(name, context.stages), time.monotonic()
    if stage.kind_name != ORIGINAL:
        subsets = context.data.subsets.get(name)
        logger.info("\n== %s ==%s", name, f"\nIt uses {', '.join(subsets)}." if subsets else "")
    if state.is_main_process:
        if stage.evaluates:  # an earlier evaluation's rows would pass for this one's
            for file in row_files(folder.path / name, folder.kinds()):
                file.unlink()
        else:  # the saved evaluations are of other models than the folder is about to hold
            for evaluation in folder.evaluations():
                folder.write_record(evaluation, (folder.record(evaluation) or {})["settings"])
        if stage.trains and folder.figures(name) is not None:
            reopen(folder, name)
        folder.write_record(name, settings)
    state.wait_for_everyone()
    reset_peak(state.device)
    with context.working_on(stage), _advice_if_out_of_memory(name, folder):
        figures = stage.run(context)
    figures["seconds"] = round(figures.get("seconds", 0) + time.monotonic() - started, 1)
    figures["peak_gib"] = round(max(gather_object([peak_bytes(state.device)])) / GIB, 2)
    if state.is_main_process:
        if not stage.values.get("keep_checkpoints"):
            (folder.path / name / DISCARD_FILE).touch()
        folder.write_record(name, settings, figures)
        folder.write_summary()
        _discard_checkpoints(folder, name)
    state.wait_for_everyone()


def _discard_checkpoints(folder: RunFolder, name: str) -> None:
    """A finished stage's. Left behind by a kill, they would pass for kept ones, and be evaluated."""
    if (marker := folder.path / name / DISCARD_FILE).is_file():
        if folder.figures(name) is not None:
            remove_checkpoints(marker.parent)
        marker.unlink()


@contextmanager
def _advice_if_out_of_memory(name: str, folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        checkpoint = newest_checkpoint(folder.path / name)
        raise MemoryError(
            f"{name} ran out of memory. Finished stages are kept{f', and so is {checkpoint}' if checkpoint else ''}. "
            f"Close other programs on the device, or run `trl_tldr plan {folder.path / RECIPE_FILE} --memory GIB` with "
            "less than it has, and add the overrides that it prints."
        ) from error
