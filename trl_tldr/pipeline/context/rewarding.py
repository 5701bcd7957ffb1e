"""From a recipe's `rewards` to scores, in the same way for training, best-of-n, labelling and the evaluation."""

import inspect
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from os.path import expanduser
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import TrainerState

from trl_tldr.data.chat.layouts import prompt_of
from trl_tldr.data.chat.template import RefusedChatError
from trl_tldr.errors import UserError
from trl_tldr.fingerprints import fingerprint, model_identity
from trl_tldr.llm.settings import OF_SERVERS
from trl_tldr.llm.templates import read_template
from trl_tldr.models.devices import to_device
from trl_tldr.models.processes import across_processes
from trl_tldr.models.scoring import measure_all
from trl_tldr.models.sequences import Sequences
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.context.inputs import Inputs, judge_fingerprint
from trl_tldr.pipeline.context.saved_rewards import is_less_better
from trl_tldr.pipeline.recipe.environment import Code, given_function
from trl_tldr.pipeline.recipe.fields import checked, field_types
from trl_tldr.pipeline.recipe.loading import Recipe
from trl_tldr.pipeline.recipe.rewards import RewardEntry
from trl_tldr.pipeline.recipe.stage import StageSpec, resolved_recipe
from trl_tldr.records import Row
from trl_tldr.rewards.classifier import Classifier
from trl_tldr.rewards.criteria import read_rubric
from trl_tldr.rewards.given import GivenFunction
from trl_tldr.rewards.grader import GraderSettings
from trl_tldr.rewards.inputs import RewardInputs, RewardLog
from trl_tldr.rewards.judge import JudgeReward
from trl_tldr.rewards.judge_scorer import JudgeScorer, verdicts_in
from trl_tldr.rewards.named import named_function
from trl_tldr.rewards.scorers import (
    ALWAYS_OFFERED,
    OFFERED_BY_NAME,
    FunctionReward,
    ModelReward,
    Reward,
    environment_reward,
)
from trl_tldr.rewards.sources import read_reward
from trl_tldr.rewards.weighted import Pass, Rewards
from trl_tldr.rollouts.episode import Episode, columns_of, episodes_from_data
from trl_tldr.runs.folder import CALLS_FILE, STATE_FILE
from trl_tldr.waiting import waiting_for

HARMLESS_FOR_JUDGES = (*OF_SERVERS, "patience")
SHIPPED = ("trl.", "trl_tldr.")  # how the names of TRL's functions and of ours start


def identity_of(entry: RewardEntry, recipe: Recipe) -> Any:
    """What decides its scores. Files go by their content."""
    args = {key: value for key, value in entry.args.items() if not (entry.is_judge and key in HARMLESS_FOR_JUDGES)}
    if entry.is_judge:
        args |= {"template": read_template(args["template"])} if args.get("template") else {}
    if entry.rubric is not None:
        rubric = read_rubric(entry.rubric)
        args["rubric"] = rubric if isinstance(rubric, str) else [[one.text, one.weight] for one in rubric]
    is_named = entry.is_judge or entry.source in recipe.sections
    function = _function_of(entry, recipe)
    source = entry.source if is_named else function.identity if function else model_identity(entry.source)
    if entry.label is not None:
        args |= {"label": entry.label, "reads": entry.reads}
    return [source, args, entry.columns] if args or entry.columns else source


def function_behind(entry: RewardEntry, recipe: Recipe) -> Any:
    """Its identity, less the `args` of a shipped function, which only vary one check."""
    return identity_of(replace(entry, args={}) if entry.source.startswith(SHIPPED) else entry, recipe)


def fingerprints_of(entry: RewardEntry, recipe: Recipe) -> Inputs:
    """Of the files and the server behind it, by keys that start with its name. A stage has its own."""
    if entry.is_judge:
        return {entry.name: judge_fingerprint(entry.source, entry.args.get("base_url"))}
    if (function := _function_of(entry, recipe)) is None:
        return {} if entry.source in recipe.sections else {entry.name: fingerprint(entry.source)}
    texts = {key: value for key, value in entry.args.items() if isinstance(value, str)}
    paths = {key: text for key, text in texts.items() if os.path.exists(expanduser(text))}
    found = {f"{entry.name}.args.{key}": fingerprint(path) for key, path in paths.items()}
    if isinstance(function, GivenFunction):
        found |= {f"{entry.name}.variables.{name}": {"value": own} for name, own in function.variables().items()}
    return found | {entry.name: function.fingerprint()}


def _function_of(entry: RewardEntry, recipe: Recipe) -> Code | None:
    if entry.is_judge or entry.source in recipe.sections:
        return None
    return given_function(entry.source, f"The reward `{entry.name}`", recipe.functions) or named_function(entry.source)


def build_reward(context: Context, stage: StageSpec, entry: RewardEntry, beside_policy: bool = False) -> Reward:
    function = _function_of(entry, context.recipe)
    if (entry.columns and function is None) or (entry.args and function is None and not entry.is_judge):
        raise UserError(f"The reward `{entry.name}` is no function, so it takes no `columns`. A model takes no `args`.")
    if entry.is_judge:
        judge = judge_reward(entry, context.folder.path / stage.name / CALLS_FILE)
        judge.grader.workers = max(judge.grader.workers // PartialState().num_processes, 1)
        saved = resolved_recipe(context.recipe, context.stages)
        return JudgeScorer(
            entry.name, -1.0 if is_less_better(saved, context.models(), stage.name, entry) else 1.0, judge
        )
    if entry.source == context.recipe.environment:
        return replace(_environments_own(context, stage, entry), name=entry.name)
    if function is not None:
        with waiting_for(f"the reward `{entry.name}`"), function.scope():
            made = _with_arguments(function.function, entry)
        return FunctionReward(entry.name, 1.0, made, entry.columns, function.scope)
    if entry.source in context.stages:
        if entry.label is not None:
            raise UserError(f"`{entry.source}` is a stage, which gives one score. Only a classifier has a `label`.")
        return replace(context.reward(entry.source, beside_policy), name=entry.name)
    source = entry.source if entry.label is None else Classifier(entry.source, entry.label, entry.reads)
    return read_reward(entry.name, 1.0, source, None, context.tokenizer)


def _environments_own(context: Context, stage: StageSpec, entry: RewardEntry) -> FunctionReward:
    environment = context.environment(stage.name)
    if environment is None or not environment.reward_names or entry.args or entry.columns:
        raise UserError(f"As a reward, `{entry.name}` needs a method `get_reward`, and takes no `args` or `columns`.")
    return environment_reward(environment.reward_names[0])


def judge_reward(entry: RewardEntry, calls: Path | None = None) -> JudgeReward:
    settings = checked(entry.args, field_types(GraderSettings), "rewards.args")
    return JudgeReward(entry.source, entry.rubric, name=entry.name, calls=calls, **settings)


def _with_arguments(function: Callable[..., Any], entry: RewardEntry) -> Callable[..., Any]:
    """One that reads no response, as TRL's `get_...` do not, is called to make the reward."""
    signature = inspect.signature(function)
    kinds = {parameter.kind for parameter in signature.parameters.values()}
    reads = inspect.Parameter.VAR_KEYWORD in kinds or not signature.parameters.keys().isdisjoint(ALWAYS_OFFERED)
    try:
        if reads or not (entry.args or entry.source.startswith(SHIPPED)):
            signature.bind_partial(**entry.args)
            return partial(function, **entry.args) if entry.args else function
        return function(**entry.args)
    except (TypeError, ValueError, ImportError) as error:
        raise UserError(f"The reward `{entry.name}` cannot be made with the `args` {entry.args}: {error}") from error


def check_reward(context: Context, stage: StageSpec, entry: RewardEntry, rows: Sequence[Row]) -> None:
    """Find an unfit function, judge, model or row now, and not after the stages before this one."""
    row = rows[0]
    if entry.source in context.stages and not (entry.args or entry.columns or entry.label is not None):
        return
    if not isinstance(reward := build_reward(context, stage, entry), FunctionReward):
        try:
            reward.reader.encode([prompt_of(row) or "A"], [" B"])
        except RefusedChatError as error:
            raise UserError(f"The reward model `{entry.name}` cannot read the prompts. They are {error}.") from error
        return
    if isinstance(reward, JudgeScorer):
        reward.check_examples(rows)
        reward.function.grader.model.require_ready()
        return
    columns = [*columns_of(row).keys() - {"prompt", "completion", "completion_ids"}]
    for column in entry.columns.values():
        if column not in columns:
            known = ", ".join(columns)
            raise UserError(f"The reward `{entry.name}` is to read {column!r}, but the columns are {known}.")
    # Outside training, episodes are scored once all processes' are together, and an instance stays with its own.
    has_instances = context.recipe.environment and (stage.kind.is_online or PartialState().num_processes == 1)
    offered = [*ALWAYS_OFFERED, *OFFERED_BY_NAME, *(["environments"] if has_instances else [])]
    try:
        reward.names_taken([*offered, *sorted(columns), *entry.columns])
    except UserError as error:
        hint = "Its `columns` can rename one" if context.recipe.data.prompts else "`data.reward_columns` adds columns"
        raise UserError(f"{error} {hint}.") from error
    reward.check_examples(rows)
    if entry.source.startswith(SHIPPED):  # some need a further package or a model, and say so only when they are called
        episodes = episodes_from_data([row], Sequences.of([[0]], [[0]]), ["A 1"])
        try:
            reward.result(RewardInputs(episodes, context.tokenizer))
        except ImportError as error:
            raise UserError(f"The reward `{entry.name}` cannot run: {error}") from error


def score(
    context: Context, stage: StageSpec, entries: Sequence[RewardEntry], episodes: Sequence[Episode], cap: int | None
) -> list[Episode]:
    """The episodes with these rewards."""
    return score_with_verdicts(context, stage, entries, episodes, cap)[0]


def score_with_verdicts(
    context: Context, stage: StageSpec, entries: Sequence[RewardEntry], episodes: Sequence[Episode], cap: int | None
) -> tuple[list[Episode], list[Row]]:
    """And what each one's row gains from the judges among them. One model is loaded at a time."""
    scored, state, log = list(episodes), _last_state(context), RewardLog()
    for entry in entries:
        with context.in_precision_of(entry.source):  # in which a reward stage was centred
            scored = _score_by(context, build_reward(context, stage, entry), scored, state, cap, log)
    return scored, verdicts_in(log, len(scored))


def _score_by(
    context: Context, reward: Reward, episodes: list[Episode], state: TrainerState, cap: int | None, log: RewardLog
) -> list[Episode]:
    def run_model(scores: Pass, model: Any, sequences: Sequences) -> list[float]:
        return measure_all(partial(scores, model), model, sequences, cap, f"Scoring by {reward.name}")

    rewards = Rewards([reward], context.tokenizer, run_model, trainer_state=state)
    if isinstance(reward, ModelReward):
        reward.model = to_device(reward.model, PartialState().device)
        return rewards.score(episodes)  # `measure_all` shares the passes out among the processes
    scored = across_processes(lambda share: rewards.score(episodes[share.start : share.stop]), len(episodes))
    if isinstance(reward, JudgeScorer):
        log.columns |= RewardLog.join(gather_object([rewards.log])).columns
    return scored


def _last_state(context: Context) -> TrainerState:
    """For a function that follows a schedule: where training left it."""
    files = (context.folder.path / name / STATE_FILE for name in reversed(context.models("policy")))
    return next((TrainerState.load_from_json(str(file)) for file in files if file.is_file()), None) or TrainerState()
