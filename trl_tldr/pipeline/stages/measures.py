"""The rewards that an evaluation measures its samples by, and how its judges stand to them."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from datasets import Dataset

from trl_tldr.audits.measures import measure_agreement
from trl_tldr.errors import UserError
from trl_tldr.pipeline.context.circularity import why_circular, why_gold_is_circular
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.context.rewarding import check_reward, function_behind, score, score_with_verdicts
from trl_tldr.pipeline.context.saved_rewards import Saved, judge_needs_end, scoring_of
from trl_tldr.pipeline.recipe.rewards import RewardEntry
from trl_tldr.pipeline.recipe.stage import lineage, resolved_recipe
from trl_tldr.pipeline.stages.best_of_n import BestOfNStage
from trl_tldr.pipeline.stages.scored import JudgeUse, ScoredStage, named_apart
from trl_tldr.records import Metrics, Row
from trl_tldr.rollouts.episode import Episode
from trl_tldr.rollouts.scoring import Scoring

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Measures:
    """Every reward that the run knows, and then its `measures`. A sample's `score` is the sum of those in `weights`."""

    context: Context
    stage: ScoredStage
    entries: list[RewardEntry]
    weights: dict[str, float]

    @classmethod
    def of(cls, context: Context, stage: ScoredStage) -> "Measures":
        """The score is by the recipe's `rewards`, or else the first reward model, or else the first stage's rewards."""
        models = [RewardEntry(name, name) for name in context.models("reward model")]
        others = [context.stages[name] for name in context.models()]
        scored = [one for one in (stage, *others) if isinstance(one, ScoredStage) and one.rewards and not one.source]
        lead = stage if stage.rewards else None if models else next(iter(scored), None)
        entries = [*(lead.rewards if lead else ())]
        for entry in (*models, *(entry for one in scored for entry in one.rewards)):
            if not any(map(entry.scores_like, entries)):
                entries.append(entry)
        weights = [*lead.weight_of.values()] if lead else [1.0] * len(entries[:1])
        for measure in stage.measures:  # one may be here already, as a further reward stage is
            known = [at for at, entry in enumerate(entries) if not entry.better and measure.scores_like(entry)]
            if known:
                entries[known[0]] = replace(entries[known[0]], better=measure.better)
            else:
                entries.append(measure)
        entries = named_apart(entries)
        return cls(context, stage, entries, {entry.name: own for entry, own in zip(entries, weights, strict=False)})

    def require_independent(self) -> None:
        """Refuse a measure that some stage trains on or chooses by."""
        context = self.context
        for measure in self.stage.measures:
            if measure.source in context.stages and measure.source not in context.models("reward model"):
                raise UserError(
                    f"`measures` names {measure.source}, which is no reward stage that the run has or runs."
                )
            if reason := self._why_circular(measure):
                raise UserError(f"The measure `{measure.name}` would be circular: {reason}. Name another.")

    def _why_circular(self, measure: RewardEntry) -> str | None:
        context, recipe = self.context, self.context.recipe
        policies = context.models("policy", "samples")
        stages = (context.stages[name] for name in lineage(context.stages, policies))  # label stages too
        for one in (one for one in stages if isinstance(one, ScoredStage)):
            chosen_by = one.values.get("load_best_model_at_end") and one.values.get("metric_for_best_model")
            for entry in one.rewards:
                if function_behind(entry, recipe) != function_behind(measure, recipe):
                    continue
                if one.weight_of.get(entry.name) and measure.model is None:
                    return f"`{one.name}` is rewarded by the same function, as `{entry.name}`"
                if str(chosen_by).endswith(f"rewards/{entry.name}/mean"):
                    return f"`{one.name}` chooses its checkpoint by it, as `{entry.name}`"
        if measure.model is None:
            return None
        return why_circular([measure.model], context.folder.path, self.saved_recipe, policies)

    @cached_property
    def saved_recipe(self) -> Saved:
        return resolved_recipe(self.context.recipe, self.context.stages)

    @cached_property
    def scoring(self) -> Scoring:
        return scoring_of(self.saved_recipe, self.context.models(), self.entries, self.weights)

    @property
    def why_judge_is_circular(self) -> str | None:
        policies = self.context.models("policy", "samples")
        return why_circular(self.stage.config.judges, self.context.folder.path, self.saved_recipe, policies)

    @property
    def why_gold_is_circular(self) -> str | None:
        gold, policies = self.stage.config.gold, self.context.models("policy", "samples")
        summed = [entry for entry in self.entries if self.weights.get(entry.name)]
        return gold and why_gold_is_circular(gold, summed, self.context.folder.path, self.saved_recipe, policies)

    def judge_needs_end(self, judges: Sequence[str]) -> bool:
        return judge_needs_end(self.saved_recipe, self.context.models(), judges)

    def judge_uses(self, prompts: Dataset, pairs: int) -> list[JudgeUse]:
        """Each scores every policy's samples and the references. Best-of-n has its candidates scored here too."""
        config, uses = self.stage.config, []
        policies = [self.context.stages[name] for name in self.context.models("policy", "samples")]
        choosers = [policy for policy in policies if isinstance(policy, BestOfNStage)]
        for entry in (entry for entry in self.entries if entry.is_judge):
            candidates = sum(one.config.n for one in choosers if any(map(entry.scores_like, one.rewards)))
            responses = len(prompts) * (len(policies) + ("completion" in prompts.column_names) + candidates)
            if entry.name in self.weights and config.pool_size:  # from the start, and one from each trained policy
                responses += min(len(prompts), config.pool_prompts) * (
                    config.pool_size + len(policies) - len(choosers) - 1
                )
            uses.append(JudgeUse(entry, prompts, responses + (2 * pairs if entry.better else 0)))
        return uses

    def add_to(self, rows: Sequence[Row], episodes: Sequence[Episode], only: Collection[str] | None = None) -> None:
        """Give each episode's row its `rewards`, all or `only` these. `scoring` then says how they count."""
        entries = [entry for entry in self.entries if only is None or entry.name in only]
        cap = self.stage.config.max_tokens_per_pass
        scored, verdicts = score_with_verdicts(self.context, self.stage, entries, episodes, cap)
        for row, episode, own in zip(rows, scored, verdicts, strict=True):
            if episode.rewards:
                row |= {"rewards": episode.rewards} | own

    def add_to_pairs(self, rows: Sequence[Row], examples: Sequence[Row], episodes: Sequence[Episode]) -> None:
        """Give each comparison's row its `measures`. The episodes are all the chosen responses, then the rejected."""
        for entry in (entry for entry in self.entries if entry.name in self.scoring.measures):
            if entry.source in self.context.stages:  # which has read them already
                scores = [row[entry.source] for row in rows]
            elif values := self._on_comparisons(entry, examples, episodes):
                scores = [values[at :: len(rows)] for at in range(len(rows))]
            else:
                scores = [[None, None] for _ in rows]
            for row, own in zip(rows, scores, strict=True):
                row.setdefault("measures", {})[entry.name] = own

    def _on_comparisons(
        self, entry: RewardEntry, examples: Sequence[Row], episodes: Sequence[Episode]
    ) -> list[float | None]:
        """Empty if it is a function that needs a column, such as an answer, that only the prompts have."""
        try:
            check_reward(self.context, self.stage, entry, examples)
        except UserError as error:
            logger.info("`%s` is not checked against the comparisons. %s", entry.name, error)
            return []
        try:
            scored = score(self.context, self.stage, [entry], episodes, self.stage.config.max_tokens_per_pass)
        except KeyError as error:  # one that takes `**kwargs` shows only now what it needs
            logger.warning("`%s` is not checked against the comparisons, which lack %s.", entry.name, error)
            return []
        return [one.rewards[entry.name] for one in scored]

    def agreements(self, pairs: Sequence[Row]) -> Metrics:
        """From the rows of `add_to_pairs`."""
        found = {name: measure_agreement(pairs, name, self.scoring.directions[name]) for name in self.scoring.measures}
        return {"measure_agreement": found} if found else {}
