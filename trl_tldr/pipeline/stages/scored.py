"""What the kinds with a `rewards` key share."""

from collections.abc import Sequence
from dataclasses import replace
from os.path import expanduser
from pathlib import Path
from typing import Any, NamedTuple

from trl_tldr.errors import UserError
from trl_tldr.evaluation.config import JudgingConfig
from trl_tldr.fingerprints import Fingerprint
from trl_tldr.kinds import DEFAULT_REWARD
from trl_tldr.llm.templates import read_template
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.context.inputs import judge_fingerprint
from trl_tldr.pipeline.context.rewarding import check_reward, fingerprints_of, identity_of, score
from trl_tldr.pipeline.context.saved_rewards import scoring_of
from trl_tldr.pipeline.recipe.loading import Recipe
from trl_tldr.pipeline.recipe.rewards import RewardEntry
from trl_tldr.pipeline.recipe.stage import resolved_recipe
from trl_tldr.pipeline.sizing.memory import Hardware
from trl_tldr.pipeline.sizing.shapes import parameters_of
from trl_tldr.pipeline.stages.base import Need, Stage
from trl_tldr.rewards.sources import distinct
from trl_tldr.rollouts.episode import Episode


class JudgeUse(NamedTuple):
    """A judge that is a reward, and how many responses to these rows it will score."""

    entry: RewardEntry
    rows: Any
    responses: float


def named_apart(entries: Sequence[RewardEntry]) -> list[RewardEntry]:
    names = distinct([entry.name for entry in entries])
    return [replace(entry, name=name) for entry, name in zip(entries, names, strict=True)]


def excess_of(recipe: Recipe, name: str) -> int:
    """By how many parameters a stage's `from` is larger than the recipe's `model`."""
    keys = recipe.sections[name]
    if not (keys.get("from") and recipe.model):
        return 0
    return max(
        parameters_of(expanduser(keys["from"]), keys.get("revision")) - parameters_of(recipe.model, recipe.revision), 0
    )


def judge_identities(stage: Stage) -> dict[str, Any]:
    template = read_template(stage.config.judge_settings.template)
    return {} if template is None else {f"{stage.name}.judge_template": template}


class ScoredStage(Stage):
    """One that names no `rewards` has the recipe's, or else the reward stage."""

    @property
    def listed_rewards(self) -> list[Any]:
        return self.values.get("rewards") or self.recipe.rewards or [DEFAULT_REWARD]

    @property
    def rewards(self) -> list[RewardEntry]:
        return named_apart([*map(RewardEntry.read, self.listed_rewards)])

    @property
    def measures(self) -> list[RewardEntry]:
        """Only an evaluation reads them."""
        listed = self.recipe.measures if self.evaluates else None
        return named_apart([RewardEntry.read(given, "measures") for given in listed or ()])

    @property
    def reward_weights(self) -> list[float] | None:
        is_recipes = not self.values.get("rewards") and self.listed_rewards
        return self.values.get("reward_weights") or (self.recipe.reward_weights if is_recipes else None)

    @property
    def weight_of(self) -> dict[str, float]:
        names = [entry.name for entry in self.rewards]
        return dict(zip(names, self.reward_weights or [1.0] * len(names), strict=False))

    def reward_needs(self) -> list[Need]:
        sources = (entry.source for entry in self.rewards if not entry.is_judge)
        return [Need("rewards", source, ("reward model",)) for source in sources if source in self.recipe.sections]

    def reward_sizes(self, *further: str | None) -> list[int]:
        """For each reward, the parameters that a model of the run's own shape does not stand for."""
        entries, sizes = [*self.rewards, *self.measures, *map(RewardEntry.read, filter(None, further))], []
        for entry in entries:
            if entry.source in self.recipe.sections:
                sizes.append(0 if self.recipe.lora else excess_of(self.recipe, entry.source))
            elif entry.source.startswith("hf:") or ":" not in entry.source or Path(entry.source).exists():
                sizes.append(parameters_of(expanduser(entry.source.removeprefix("hf:"))))
        return sizes

    def identities(self) -> dict[str, Any]:
        is_named = self.rewards and (self.values.get("rewards") or self.recipe.rewards)
        own: dict[str, Any] = {"rewards": is_named and [identity_of(entry, self.recipe) for entry in self.rewards]}
        own["reward_weights"] = self.reward_weights
        own["measures"] = [[entry.name, entry.better, identity_of(entry, self.recipe)] for entry in self.measures]
        return super().identities() | {f"{self.name}.{key}": value for key, value in own.items() if value}

    def inputs(self) -> dict[str, Fingerprint]:
        found = super().inputs()
        for section, entries in (("rewards", self.rewards), ("measures", self.measures)):
            for entry in entries:
                prints = fingerprints_of(entry, self.recipe)
                found |= {f"{self.name}.{section}.{key}": own for key, own in prints.items()}
        if isinstance(self.config, JudgingConfig):
            for judge in (*self.config.all_judges(), *filter(None, [self.config.judge_settings.obfuscate_with])):
                found[f"{self.name}: {judge}"] = judge_fingerprint(judge, self.config.judge_settings.base_url)
        return found

    def check_rewards(self, context: Context, rows: Any, further: Sequence[RewardEntry] = ()) -> None:
        """`rows` are those that they will score."""
        weights, names = self.reward_weights, ", ".join(entry.name for entry in self.rewards)
        if weights and len(weights) != max(len(self.rewards), 1):
            raise UserError(f"`{self.name}.reward_weights` needs one entry for each of `{self.name}.rewards`: {names}.")
        if weights and not any(weights):
            raise UserError(f"All of `{self.name}.reward_weights` are 0, so nothing would be scored.")
        for entry in (*self.rewards, *further):
            check_reward(context, self, entry, rows)

    def judge_uses(self, context: Context, hardware: Hardware) -> list[JudgeUse]:
        """While this stage runs. Without a judge, it reads no data."""
        return []

    def ranks(self, context: Context, episodes: Sequence[Episode], cap: int | None) -> list[tuple[bool, float, bool]]:
        """What sorts episodes from worst to best, by the stage's rewards."""
        scored = score(context, self, self.rewards, episodes, cap)
        scoring = scoring_of(
            resolved_recipe(self.recipe, context.stages), context.models(), self.rewards, self.weight_of
        )
        return scoring.ranks([one.rewards for one in scored], [one.ended for one in scored])
