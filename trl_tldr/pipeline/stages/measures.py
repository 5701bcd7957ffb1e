"""The rewards that an evaluation measures its samples by."""

from collections.abc import Sequence
from dataclasses import dataclass

from trl_tldr.evaluation.figures import Row
from trl_tldr.pipeline.recipe.rewards import RewardEntry
from trl_tldr.pipeline.runs.context import Context
from trl_tldr.pipeline.runs.rewarding import score, totals
from trl_tldr.pipeline.stages.scored import ScoredStage, named_apart
from trl_tldr.rewards.episodes import Episodes


@dataclass(frozen=True)
class Measures:
    """Every reward that the run knows. A sample's `score` is the sum of those in `weights`."""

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
            if all((entry.source, entry.args, entry.columns) != (e.source, e.args, e.columns) for e in entries):
                entries.append(entry)
        entries = named_apart(entries)
        weights = lead.weight_of.values() if lead else [1.0]
        return cls(context, stage, entries, {entry.name: own for entry, own in zip(entries, weights, strict=False)})

    def only(self, names: Sequence[str]) -> "Measures":
        entries = [entry for entry in self.entries if entry.name in names]
        return Measures(self.context, self.stage, entries, self.weights if {*self.weights} <= {*names} else {})

    def add_to(self, rows: Sequence[Row], parts: Sequence[Episodes]) -> None:
        """Give each row its `rewards` and its `score`, which is None where no reward applies."""
        scores = score(self.context, self.stage, self.entries, parts, self.stage.config.max_tokens_per_pass)
        for name, values in scores.items():
            for row, value in zip(rows, values, strict=True):
                row.setdefault("rewards", {})[name] = value
        for row, total in zip(rows, totals(scores, self.weights), strict=False):
            row["score"] = total
