"""What a run's recipe.yaml says of its rewards: who trains on which, which way each points, and which need an end.

It reads the saved form, so that it also serves for the folders of other runs and earlier releases. Loads no torch.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trl_tldr.kinds import DEFAULT_REWARD, RECIPE_FILE, RECORD_FILE, kinds_in
from trl_tldr.pipeline.recipe.rewards import RewardEntry
from trl_tldr.records import TEACHER_ALONE
from trl_tldr.rollouts.scoring import Scoring
from trl_tldr.runs.folder import RunFolder

Saved = Mapping[str, Any]  # a recipe, as in a run's recipe.yaml
SCORE_HEADS = ("reward", "trained")  # the kinds of judge that were trained on whole responses


def weighted_rewards(recipe: Saved, stage: str) -> list[tuple[RewardEntry, float]]:
    """Those that a stage trains on or chooses by."""
    keys, kind = recipe[stage], kinds_in(recipe)[stage]
    inherits = (kind.is_online or kind.makes == "samples") and not needs_no_reward(keys)
    if keys.get("from") or not (keys.get("rewards") or inherits):
        return []
    if keys.get("rewards"):
        return _weighted(keys["rewards"], keys.get("reward_weights"))
    listed = recipe.get("rewards") or [DEFAULT_REWARD]
    return _weighted(listed, keys.get("reward_weights") or recipe.get("reward_weights"))


def needs_no_reward(keys: Mapping[str, Any]) -> bool:
    """Whether an online stage with these keys learns from something else, and so takes none from the recipe."""
    return bool(keys.get("length_reward_target")) or keys.get("advantage_estimator") == TEACHER_ALONE


def _weighted(listed: Sequence[Any] | None, weights: Sequence[float] | None) -> list[tuple[RewardEntry, float]]:
    entries = [RewardEntry.read(given) for given in listed or ()]
    return list(zip(entries, weights or [1.0] * len(entries), strict=False))


def uses_of_rewards(recipe: Saved, models: Sequence[str]) -> list[tuple[RewardEntry, float]]:
    """The recipe's own, and those of these stages."""
    top = _weighted(recipe.get("rewards"), recipe.get("reward_weights"))
    return top + [use for stage in models for use in weighted_rewards(recipe, stage)]


def scoring_of(
    recipe: Saved, models: Sequence[str], entries: Sequence[RewardEntry], weights: dict[str, float]
) -> Scoring:
    """For an evaluation of these stages by these rewards, whose score has these weights."""
    uses, stages, directions = uses_of_rewards(recipe, models), kinds_in(recipe), {}
    for entry in entries:
        given = [weights.get(entry.name)]
        if not any(given):
            given = [weight for other, weight in uses if other.scores_like(entry)]
        signs = {1 if weight > 0 else -1 for weight in given if weight}
        if not signs and entry.source in stages:  # a reward stage learns to score the better response higher
            signs = {1}
        if entry.better:
            signs = {1 if entry.better == "higher" else -1}
        directions[entry.name] = signs.pop() if len(signs) == 1 else 0
    whole = [entry.name for entry in entries if entry.is_reward_model and needs_end(recipe, models, entry.source)]
    counted_if_ended = _counted_only_if_ended(recipe, models)
    by_task = [entry.name for entry in entries if any(map(entry.scores_like, counted_if_ended))]
    return Scoring(weights, directions, whole, by_task, measures=[entry.name for entry in entries if entry.better])


def is_less_better(recipe: Saved, models: Sequence[str], stage: str, entry: RewardEntry) -> bool:
    """Where this stage scores by that reward: by its own weight for it, or else by the other stages'."""
    own = sum(weight for other, weight in weighted_rewards(recipe, stage) if other.scores_like(entry))
    return scoring_of(recipe, models, [entry], {entry.name: own}).directions[entry.name] < 0


def _counted_only_if_ended(recipe: Saved, models: Sequence[str]) -> list[RewardEntry]:
    """The other rewards of the stages that set `missing_eos_score` without a reward model."""
    found = []
    for stage in models:
        entries = [entry for entry, weight in weighted_rewards(recipe, stage) if weight]
        if recipe[stage].get("missing_eos_score") is not None and not any(entry.is_reward_model for entry in entries):
            found += entries
    return found


def needs_end(recipe: Saved, models: Sequence[str], model: str) -> bool:
    """Whether this reward stage, folder or Hub id can read only a response that ended.

    One that a recipe trained can, unless its rows had no EOS. Of any other we know only what the task says: where no
    online stage penalises a missing end, the task needs none, as when a classifier scores a continuation.
    """
    kinds = kinds_in(recipe)
    if model in kinds and not recipe[model].get("from"):
        return _appends_eos(recipe)
    folder = Path(recipe[model]["from"] if model in kinds else model).expanduser().resolve()
    if (folder / RECORD_FILE).is_file():
        return _appends_eos(RunFolder(folder.parent).recipe() if (folder.parent / RECIPE_FILE).is_file() else {})
    online = [name for name, kind in kinds.items() if kind.is_online]
    sections = [recipe[name] for name in [name for name in online if name in models] or online]
    return any(keys.get("missing_eos_score") is not None or keys.get("missing_eos_penalty") for keys in sections)


def _appends_eos(recipe: Saved) -> bool:
    return recipe.get("data", {}).get("append_eos", True)


def judge_needs_end(recipe: Saved, models: Sequence[str], judges: Sequence[str]) -> bool:
    """The same for a judge or a panel. A language model reads any text."""
    parts = (name.partition(":") for name in judges)
    return any(kind in SCORE_HEADS and needs_end(recipe, models, source) for kind, _, source in parts)
