"""Running a recipe: check all of it, then do each stage that is not finished."""

import logging
import textwrap
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object

from trl_tldr.errors import RunStopped, UserError, is_out_of_memory
from trl_tldr.kinds import ORIGINAL, RECIPE_FILE
from trl_tldr.models.devices import peak_bytes, reset_peak
from trl_tldr.models.processes import failing_together, on_main_process
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.context.dependencies import dependencies
from trl_tldr.pipeline.context.inputs import (
    complete_record,
    damaged_outputs,
    inputs_of,
    outputs_in,
    require_same_inputs,
    written_by_rewards,
)
from trl_tldr.pipeline.context.progress import require_callbacks
from trl_tldr.pipeline.context.upgrade import attribute_earlier_calls
from trl_tldr.pipeline.planning.forecast import forecast_text
from trl_tldr.pipeline.planning.judge_costs import cost_text, judge_costs
from trl_tldr.pipeline.planning.plan import prepare_device
from trl_tldr.pipeline.recipe.loading import Recipe
from trl_tldr.pipeline.recipe.stage import lineage, resolved_recipe
from trl_tldr.pipeline.running.drafts import discard_draft, finish, mention_draft, open_draft, supersedes
from trl_tldr.pipeline.running.holding import holding
from trl_tldr.pipeline.running.hub import open_repositories, push_stage, repository_of, write_stage_card
from trl_tldr.pipeline.running.reporting import read_results, write_report
from trl_tldr.pipeline.running.schedule import pending_stages
from trl_tldr.pipeline.sizing.memory import GIB
from trl_tldr.pipeline.stages.base import Stage, check_stage, check_stages
from trl_tldr.records import Metrics
from trl_tldr.report.collapse import collapse_warnings
from trl_tldr.report.evaluation_tables import print_evaluation
from trl_tldr.report.findings import findings
from trl_tldr.report.results import Results
from trl_tldr.runs.folder import REPORT_FILE, RunFolder
from trl_tldr.trainers.checkpoints import newest_checkpoint, remove_checkpoints

logger = logging.getLogger(__name__)

DISCARD_FILE = ".discard-checkpoints"

Planned = dict[str, dict[str, Any]]  # the stages to run, in order, each with its settings


def run_stages(recipe: Recipe, only: str | None = None, callbacks: Sequence[Any] = ()) -> None:
    """Run the recipe's stages, or `only` one. Asked for by name, an evaluation always starts afresh."""
    require_callbacks(callbacks)
    stages, folder = check_stages(recipe), RunFolder(Path(recipe.output_dir).expanduser())
    context, state = Context(recipe, stages, folder, callbacks=callbacks), PartialState()
    wanted = [only] if only else recipe.stages
    with holding(folder):  # a plan holds only while no other command can write
        planned = on_main_process(partial(_plan, context, wanted, afresh=only is not None))
        context.pending = list(planned)
        _prepare(context, wanted, planned)
        standing = on_main_process(partial(_standing, context, wanted, planned))
        for name in context.pending:
            _run_stage(context, name, planned[name], standing)
            standing.discard(name)
        if state.is_main_process:
            _write_results(context, wanted, standing)
    for name in wanted:
        if reason := stages[name].shortfall(folder.metrics(name) or {}):
            raise RunStopped(reason)


def _plan(context: Context[Stage], wanted: list[str], afresh: bool) -> Planned:
    return {name: dependencies(name, context.stages) for name in pending_stages(context, wanted, afresh)}


def _standing(context: Context[Stage], wanted: list[str], planned: Planned) -> set[str]:
    """A result that still stands keeps the section of the saved recipe that gave it."""
    stages, folder = context.stages, context.folder
    superseded = {name for name in planned if supersedes(stages[name], folder, planned[name])}
    return superseded | {
        name for name in stages if stages[name].evaluates and name not in wanted and folder.metrics(name)
    }


def _require_same_recipe(stages: dict[str, Stage], planned: Planned) -> None:
    """Another machine may have its own copy of the recipe, the model or the data."""
    for name, first in planned.items():
        own = dependencies(name, stages)
        if keys := sorted(key for key in own.keys() | first.keys() if own.get(key) != first.get(key)):
            here, there = (settings.get(keys[0], "the default") for settings in (own, first))
            raise UserError(
                f"`{keys[0]}` is {here}, but {there} in the first process. Give every machine the same command, "
                "recipe, model and data."
            )


def _prepare(context: Context[Stage], wanted: list[str], planned: Planned) -> None:
    """Find whatever would stop a stage, and only then touch the folder."""
    stages, folder, state = context.stages, context.folder, PartialState()
    with failing_together():
        for name in context.pending:
            stages[name].check(context)
        context.check_model(lambda stage: stage.longest_text(context))
        if not state.is_main_process:
            _require_same_recipe(stages, planned)
    with failing_together():
        if state.is_main_process:
            open_repositories([stages[name] for name in wanted if stages[name].is_pushed])
        _announce(context, prepare_device(context))
    with failing_together():
        if state.is_main_process:
            attribute_earlier_calls(folder)
            for name in stages:
                _discard_checkpoints(folder, name)
                if name not in context.pending and (name in wanted or not stages[name].evaluates):
                    complete_record(name, stages, folder)
    for name in wanted:
        if name not in context.pending:
            logger.info("%s is finished already.", name)
            mention_draft(folder, name)


def _write_results(context: Context[Stage], wanted: list[str], standing: set[str]) -> None:
    stages, folder = context.stages, context.folder
    folder.write(RECIPE_FILE, folder.recipe_text(resolved_recipe(context.recipe, stages), standing))
    folder.write_summary()
    _write_cards(folder, stages)
    write_report([folder.path], folder.path / REPORT_FILE)
    results = read_results(folder.path)
    for warning in collapse_warnings(results):  # before any table shows a gain
        print(f"{warning.text()}\n")
    for name in wanted:
        if stages[name].evaluates:
            print_evaluation(results.stages[name], folder.kinds())
    for name in wanted:
        if stages[name].is_pushed:
            push_stage(folder, name, repository_of(stages[name]))
    _conclude(folder, results)


def _write_cards(folder: RunFolder, stages: dict[str, Stage]) -> None:
    for name, metrics in folder.finished().items():
        if "steps" in metrics and name in stages and not damaged_outputs(folder, name):
            write_stage_card(folder, name)


def _announce(context: Context, hours: dict[str, float]) -> None:
    if names := [name for name in context.pending if context.stages[name].kind_name != ORIGINAL]:
        costs = map(cost_text, judge_costs(context, PartialState().num_processes))
        logger.info("%s", "\n".join([forecast_text(names, hours), *costs, *context.data.drop_warnings]))


def _conclude(folder: RunFolder, results: Results) -> None:
    """As the report begins."""
    for warning in collapse_warnings(results):
        print(f"\n{textwrap.fill(warning.headline, 118)}")
    for title, sentences in zip(("What the figures show", "What to doubt"), findings(results), strict=True):
        if sentences:
            print(
                f"\n{title}:",
                *(textwrap.fill(text, 118, initial_indent="- ", subsequent_indent="  ") for text in sentences),
                sep="\n",
            )
    print(f"\nThe report is {folder.path / REPORT_FILE}.", flush=True)


def _run_stage(context: Context, name: str, planned: dict[str, Any], standing: set[str]) -> None:
    """`standing` has the stages whose earlier results are still in the folder. Such a one works in a draft."""
    # A new config makes accelerate forget the last stage's engine and precision.
    stage, folder, state = check_stage(name, context.recipe), context.folder, PartialState()
    started, recipe = time.monotonic(), resolved_recipe(context.recipe, context.stages)
    record = on_main_process(partial(_starting_record, context, stage, planned))
    workspace = folder.drafts if name in standing or stage.evaluates else folder
    if stage.trains:
        stage.config.output_dir = str(workspace.path / name)
    if stage.kind_name != ORIGINAL:
        subsets = context.data.subsets.get(name)
        logger.info("\n== %s ==%s", name, f"\nIt uses {', '.join(subsets)}." if subsets else "")
    if state.is_main_process:
        if name not in standing:
            folder.write(RECIPE_FILE, folder.recipe_text(recipe, standing))
            if (earlier := folder.record(name)) is None:
                discard_draft(folder, name)  # of a stage that the user has deleted
            folder.write_record(name, (earlier or {}) | record)
        if workspace != folder:
            open_draft(stage, folder, record)
    state.wait_for_everyone()
    reset_peak(state.device)
    try:
        with context.working_on(stage, workspace), _advice_if_out_of_memory(name, folder, workspace):
            metrics = stage.run(context)
    except BaseException:
        if state.is_main_process:
            with suppress(UserError, OSError):  # as on a full disk. What cut the stage short matters more
                if written := _waive_what_rewards_wrote(context, name, record):
                    workspace.write_record(name, record | {"inputs": record["inputs"] | written})
        raise
    metrics["seconds"] = round(metrics.get("seconds", 0) + time.monotonic() - started, 1)
    metrics["peak_gib"] = round(max(gather_object([peak_bytes(state.device)])) / GIB, 2)
    on_main_process(partial(_require_no_worse, stage, metrics, folder))
    if state.is_main_process:
        outputs = dict.fromkeys(context.saved_files) | (outputs_in(workspace.path / name) if stage.trains else {})
        if not stage.values.get("keep_checkpoints"):
            (workspace.path / name / DISCARD_FILE).touch()
        record["inputs"] |= _waive_what_rewards_wrote(context, name, record)
        record |= {"figures": metrics, "outputs": outputs}
        finish(stage, folder, workspace, record, folder.recipe_text(recipe, standing - {name}))
        folder.write_summary()
        _discard_checkpoints(folder, name)
        if stage.trains and workspace != folder:  # its card is of the model that has just been replaced
            write_stage_card(folder, name)
    state.wait_for_everyone()


def _waive_what_rewards_wrote(context: Context, name: str, record: dict[str, Any]) -> dict[str, None]:
    """The inputs of this stage that are a reward's log or cache. Other stages with that reward stop comparing them."""
    folder = context.folder
    written = written_by_rewards(record["inputs"], inputs_of(name, context.stages, folder))
    parts = tuple(key.partition(".")[2] for key in written)  # without the stage's name
    for other in folder.finished() if written else ():
        saved = folder.record(other) or {}
        if other != name and (same := [key for key in saved.get("inputs", ()) if key.partition(".")[2] in parts]):
            folder.write_record(other, saved | {"inputs": saved["inputs"] | dict.fromkeys(same)})
    return written


def _starting_record(context: Context, stage: Stage, planned: dict[str, Any]) -> dict[str, Any]:
    """Raises if a finished stage that it reads no longer fits, as when the one before that has just been redone."""
    stages, folder = context.stages, context.folder
    for name in lineage(stages, context.models() if stage.evaluates else [need.stage for need in stage.needs]):
        require_same_inputs(name, stages, folder)
    data = {key: value for key, value in planned.items() if key.startswith("data.")}  # which was read before any stage
    inputs: dict[str, Any] = inputs_of(stage.name, stages, folder)
    for name in lineage(stages, [stage.name]):  # what is waived for a stage is so for those that build on it
        inputs |= {key: None for key, was in (folder.record(name) or {}).get("inputs", {}).items() if was is None}
    settings, stated = dependencies(stage.name, stages) | data, sorted(context.recipe.sections[stage.name])
    return {"settings": settings, "stated": stated, "inputs": inputs, "figures": None}


def _require_no_worse(stage: Stage, metrics: Metrics, folder: RunFolder) -> None:
    """A result that falls short, as when a judge was down, does not replace a complete one."""
    earlier = folder.metrics(stage.name)
    if earlier is not None and not stage.shortfall(earlier) and (reason := stage.shortfall(metrics)):
        raise RunStopped(
            f"{reason} The earlier result of {stage.name} stays, and the new rows are under {folder.drafts.path}."
        )


def _discard_checkpoints(folder: RunFolder, name: str) -> None:
    """A finished stage's. Left behind by a kill, they would pass for kept ones, and be evaluated."""
    if (marker := folder.path / name / DISCARD_FILE).is_file():
        if folder.metrics(name) is not None:
            remove_checkpoints(marker.parent)
        marker.unlink()


@contextmanager
def _advice_if_out_of_memory(name: str, folder: RunFolder, workspace: RunFolder) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        checkpoint = newest_checkpoint(workspace.path / name)
        raise MemoryError(
            f"{name} ran out of memory. Finished stages are kept{f', and so is {checkpoint}' if checkpoint else ''}. "
            f"Close other programs on the device, or run `trl_tldr plan {folder.path / RECIPE_FILE} --memory GIB` with "
            "less than it has, and add the overrides that it prints."
        ) from error
