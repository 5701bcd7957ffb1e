"""Running a recipe: check all of it, then do each stage that is not finished."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import yaml
from accelerate import PartialState

from trl_tldr.data import check_source
from trl_tldr.data.sources import NEWS_SPLIT
from trl_tldr.errors import UserError, is_out_of_memory
from trl_tldr.evaluation.tables import print_evaluation
from trl_tldr.models.weights.loading import require_same_tokens
from trl_tldr.pipeline import training
from trl_tldr.pipeline.context import Context
from trl_tldr.pipeline.dependencies import dependencies
from trl_tldr.pipeline.evaluating import evaluate, evaluated_sources, reads_news
from trl_tldr.pipeline.folder import SUMMARY_FILE, RunFolder
from trl_tldr.pipeline.hub import open_repositories, push_stage
from trl_tldr.pipeline.judging import check_judge
from trl_tldr.pipeline.optimization import draws_pool
from trl_tldr.pipeline.planning.plan import prepare_device
from trl_tldr.pipeline.preflight import check_adapters
from trl_tldr.pipeline.recipe import NO_MODEL, RECIPE_FILE, STAGES, TRAINING_STAGES, Recipe
from trl_tldr.pipeline.reporting import REPORT_FILE, write_report
from trl_tldr.pipeline.rewards import check_named_files
from trl_tldr.pipeline.settings import check_stage, check_stages, resolved_recipe, trained_configs
from trl_tldr.trainers.checkpoints import newest_checkpoint, remove_checkpoints

logger = logging.getLogger(__name__)

DISCARD_FILE = ".discard-checkpoints"
RUNNERS = {
    "sft": training.train_sft,
    "reward": training.train_reward,
    "ppo": training.train_ppo,
    "dpo": training.train_dpo,
    "eval": evaluate,
}


def run(recipe: Recipe, only: str | None = None) -> None:
    """Run the recipe's stages, or `only` one. Asked for by name, `eval` always evaluates afresh."""
    context = Context(recipe, check_stages(recipe), RunFolder(Path(recipe.output_dir).expanduser()))
    wanted, is_main = [only] if only else recipe.stages, PartialState().is_main_process
    pending = _plan(context, wanted, redo_eval=only == "eval")
    with context.folder.locked() if is_main else nullcontext():
        pushed = [context.stages[name] for name in wanted if context.stages[name].repository]
        if is_main:
            open_repositories(pushed)
        prepare_device(recipe, context.stages, pending)
        _load_data(context, pending)
        PartialState().wait_for_everyone()
        if is_main:
            context.folder.write(RECIPE_FILE, yaml.safe_dump(resolved_recipe(recipe, context.stages), sort_keys=False))
            for name in STAGES:
                _discard_checkpoints(context.folder, name)
        PartialState().wait_for_everyone()
        # Models named by `from` go first, so that an unfit one shows before any training.
        for name in sorted(STAGES, key=lambda name: context.stages[name].source is None):
            if name in pending:
                _run_stage(context, name)
            elif name in wanted:
                logger.info("%s is finished already.", name)
        if is_main:
            context.folder.write_summary()
            write_report([context.folder.path], context.folder.path / REPORT_FILE)
            if "eval" in wanted:
                print_evaluation(context.folder.figures("eval") or {})
            for stage in pushed:
                push_stage(context.folder, stage.name, str(stage.repository))
    logger.info("The figures are in %s and %s.", context.folder.path / REPORT_FILE, SUMMARY_FILE)


def _plan(context: Context, wanted: list[str], redo_eval: bool) -> list[str]:
    """The stages left to do. Raises if the recipe or the folder does not allow them."""
    recipe, stages, folder = context.recipe, context.stages, context.folder
    for source in filter(None, (recipe.data.summaries, recipe.data.comparisons)):
        check_source(source)
    for name in TRAINING_STAGES:
        _check_from(name, stages[name].source, folder)
    for name in STAGES:
        if name != "eval" or ("eval" in wanted and not redo_eval):
            folder.require_same_settings(name, dependencies(name, recipe, stages))

    read = TRAINING_STAGES if "eval" in wanted else [earlier for name in wanted for earlier in stages[name].needs]
    due = [name for name in TRAINING_STAGES if name in wanted or (name in read and stages[name].source)]
    pending = [name for name in due if folder.figures(name) is None]
    models = _models_after(context, pending)
    for name in pending:
        for earlier in () if stages[name].source else stages[name].needs:
            if earlier not in models:
                raise UserError(
                    f"{name} starts from the {earlier} model, and {folder.path} has none. Run the {earlier} stage "
                    f"first, or name a model with `--{earlier}.from`."
                )
        check_named_files(stages[name], recipe.data.reward_keys)
        for source in stages[name].datasets:
            if getattr(recipe.data, source) is None:
                raise UserError(f"{name} needs `data.{source}`: a Hub id, a folder or a file.")
    check_adapters(recipe, trained_configs(stages, pending))
    if "sft" in pending and not (stages["sft"].source or recipe.model):
        raise UserError(NO_MODEL)
    if "eval" in wanted:
        if not evaluated_sources(context, models):
            raise UserError(f"There is nothing to evaluate: {folder.path} has no model for which `data` is set.")
        if redo_eval or pending or (folder.figures("eval") or {}).get("models") != models:
            pending.append("eval")
            if stages["eval"].config.judges and "summaries" not in evaluated_sources(context, models):
                raise UserError(
                    "`eval.judge` compares a policy's summaries, so it needs a policy and `data.summaries`."
                )
            if stages["eval"].config.gold and not (draws_pool(models) and recipe.data.summaries):
                raise UserError("`eval.gold` needs the sft and reward models, and `data.summaries`.")
            check_judge(stages["eval"].config, folder.path)
    return pending


def _check_from(name: str, source: str | None, folder: RunFolder) -> None:
    if source is None:
        return
    if Path(source).resolve() == (folder.path / name).resolve():
        raise UserError(
            f"`{name}.from` is this run's own {name} stage. Leave it out, or choose another `--output_dir`."
        )
    if (Path(source) / RECIPE_FILE).is_file():
        raise UserError(f"`{name}.from` names a run folder. Name the model in it: {Path(source) / name}.")


def _models_after(context: Context, pending: list[str]) -> list[str]:
    return [name for name in TRAINING_STAGES if name in pending or context.has_model(name)]


def _load_data(context: Context, pending: list[str]) -> None:
    """Read every file and tokenizer now, so that a bad one shows before any training."""
    for stage in (context.stages[name] for name in pending):
        if stage.source:
            require_same_tokens(context.tokenizer, *context.location(stage.name))
        for source in evaluated_sources(context, _models_after(context, pending)) if stage.name == "eval" else ():
            context.rows(stage, source, "validation")
            if source == "comparisons" and reads_news(context):
                context.rows(stage, source, NEWS_SPLIT)
        for source in stage.datasets:
            context.rows(stage, source, "train")
        if stage.datasets and not stage.source:
            context.rows(stage, stage.datasets[0], "validation")
    context.warn_of_shared_posts()


def _run_stage(context: Context, name: str) -> None:
    # A new config makes accelerate forget the last stage's engine and precision.
    stage, folder, state = check_stage(name, context.recipe), context.folder, PartialState()
    settings, started = dependencies(name, context.recipe, context.stages), time.monotonic()
    logger.info("\n== %s ==", name)
    if state.is_main_process:
        if name != "eval":  # the saved evaluation is of other models than the folder is about to hold
            _reopen_evaluation(folder)
        folder.write_record(name, settings)
    state.wait_for_everyone()
    with context.working_on(stage), _advice_if_out_of_memory(name, folder):
        figures = (training.adopt_model if stage.source else RUNNERS[name])(context, stage)
    if state.is_main_process:
        if not stage.values.get("keep_checkpoints"):
            (folder.path / name / DISCARD_FILE).touch()
        folder.write_record(name, settings, figures | {"seconds": round(time.monotonic() - started, 1)})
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


def _reopen_evaluation(folder: RunFolder) -> None:
    if (record := folder.record("eval")) is not None:
        folder.write_record("eval", record["settings"])
