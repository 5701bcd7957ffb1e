"""What a report shows of one run."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import Any

from trl_tldr.data.templates import PAPER_TEMPLATES, field_of_prompt
from trl_tldr.kinds import (
    DEFAULT_EVALUATION,
    DEFAULT_START,
    KINDS,
    ORIGINAL,
    REFERENCES,
    STANDARD_STAGES,
    Kind,
    baseline_title,
    kinds_in,
    method_of,
    title_of,
)
from trl_tldr.records import Metrics, Row

STAGE = object()  # in a path, the name of the stage that the figure is about

# name: its column, its format, and its path among the evaluation's metrics
HEADLINES: dict[str, tuple[str, str, tuple[Any, ...]]] = {
    "accuracy": ("accuracy", ".3f", ("preferences", STAGE, "accuracy")),
    "score_gain": ("gain", ".2f", ("policies", STAGE, "score_gain")),
    "collapsed": ("collapsed", ".0%", ("policies", STAGE, "collapse", "collapsed")),
    "beats_start": ("beats its start", ".3f", ("policies", STAGE, "beats_start", "rate")),
    "non_length_gain": ("gain at equal length", ".2f", ("length", "policies", STAGE, "non_length_gain")),
    "gold_gain": ("gain by gold", ".2f", ("by_gold", STAGE, "gain")),
    "gold_beats_start": ("beats its start by gold", ".3f", ("by_gold", STAGE, "beats_start", "rate")),
    "kl": ("KL", ".1f", ("policies", STAGE, "kl")),
    "rougeL": ("ROUGE-L", ".3f", ("policies", STAGE, "rougeL")),
    "tokens": ("tokens", ".1f", ("policies", STAGE, "tokens")),
    "eos_rate": ("EOS", ".2f", ("policies", STAGE, "eos_rate")),
    "win_rate": ("win rate", ".3f", ("judge", "policies", STAGE, "win_rate")),
    "lc_win_rate": ("win rate at equal length", ".3f", ("judge", "policies", STAGE, "lc_win_rate")),
    "agreement": ("agrees with the reward model", ".3f", ("agreements", STAGE)),
    "minutes": ("minutes", ".1f", ("minutes", STAGE)),
}
MEASURE = "_measure_"  # in the name of a further headline, between a stage and one of the `measures`
JUDGE = "judge"  # among the stages of a table

# Huang et al. 2024, at 1B, 2.8B and 6.9B: means of four seeds, the win rates and ROUGE as read off their plots.
PAPER_SIZES = (1.0e9, 2.8e9, 6.9e9)
PAPER = {
    "sft_win_rate": (0.33, 0.41, 0.43),
    "ppo_win_rate": (0.395, 0.7225, 0.77),
    "reward_accuracy": (0.628, 0.669, 0.689),
    "dpo_accuracy": (0.621, 0.663, 0.674),
    "sft_rougeL": (0.247, 0.258, 0.263),
}


@dataclass(frozen=True)
class Results:
    name: str
    recipe: dict[str, Any]
    stages: dict[str, Metrics]  # the metrics of those that have finished
    logs: dict[str, list[Row]]  # by stage
    rows: dict[str, list[Row]]  # the evaluation's files and the first reward model's `margins`, by name
    evaluated_in: str = DEFAULT_EVALUATION
    further: Sequence["Results"] = ()  # the same run, by its other evaluations
    variant: str | None = None  # what a sweep calls it
    unfinished: Sequence[str] = ()  # the stages that have started, and no more

    @cached_property
    def kinds(self) -> dict[str, Kind]:
        return {name: KINDS[name] for name in STANDARD_STAGES} | kinds_in(self.recipe)

    def title(self, stage: str) -> str:
        """One that is named after its kind goes by its algorithm, so that a `ppo` stage can be GRPO."""
        if stage not in KINDS or stage not in self.kinds:
            return title_of(stage)
        method = method_of(self.kinds[stage], self.recipe.get(stage, {}))
        return method[0].upper() + method[1:]

    @property
    def evaluation(self) -> Metrics:
        return self.stages.get(self.evaluated_in, {})

    @property
    def policies(self) -> dict[str, Metrics]:
        return self.evaluation.get("policies", {})

    @property
    def baseline(self) -> str | None:
        """The policy that gains are over."""
        return self.evaluation.get("baseline")

    def is_rival(self, policy: str) -> bool:
        """Whether it was trained beside the baseline, and not from it: as a second SFT is, and all that it starts."""
        for _ in self.recipe:  # no chain of starts is longer
            if policy != self.baseline:
                policy = self.recipe.get(policy, {}).get("start") or policy
        if self.baseline in (policy, ORIGINAL):
            return False
        is_new_sft = self.kinds.get(policy) is KINDS[DEFAULT_START] and not self.recipe.get(policy, {}).get("labels")
        return policy == ORIGINAL or is_new_sft

    def own_start(self, policy: str) -> str | None:
        """The evaluated policy that it started from, where that is not the one that its gains are over."""
        start = self.recipe.get(policy, {}).get("start") or (ORIGINAL if self.is_rival(policy) else None)
        return start if start in self.policies and self.baseline not in (policy, start) and start != policy else None

    def has_other_tools(self, policy: str, other: str) -> bool:
        tools = self.evaluation.get("tools", {})
        return {*tools.get(policy, ())} != {*tools.get(other, ())}

    @property
    def contrasts(self) -> list[tuple[str, str]]:
        """Each policy that is compared with another, after that other. The baseline's is the original model."""
        if self.baseline is None or self.baseline not in self.policies:
            return []
        names = sorted(self.policies, key=self.is_rival)
        pairs = [(ORIGINAL if name == self.baseline else self.baseline, name) for name in names]
        return [(start, name) for start, name in pairs if start in self.policies and name not in (REFERENCES, ORIGINAL)]

    @property
    def collapsed(self) -> list[str]:
        """The policies whose gain is not real."""
        return self.evaluation.get("collapsed", [])

    @property
    def reward_models(self) -> list[str]:
        return [name for name in self.evaluation.get("models", ()) if self.kinds[name].makes == "reward model"]

    @property
    def origin(self) -> str:
        return baseline_title(self.baseline)

    @property
    def weights(self) -> dict[str, float]:
        """Of the rewards whose sum is a sample's `score`."""
        return {name: weight for name, weight in self.evaluation.get("scored_by", {}).items() if weight}

    @property
    def scored_by(self) -> list[str]:
        return list(self.weights)

    @property
    def scorer(self) -> str | None:
        """The reward stage whose score alone is a sample's `score`, if there is one."""
        return next((name for name in self.reward_models if self.weights == {name: 1}), None)

    @property
    def is_scored_by_one_function(self) -> bool:
        """Or by one classifier or judge: by anything but a sum, or a reward stage."""
        return len(self.scored_by) == 1 and self.scored_by[0] not in self.reward_models

    @property
    def score_title(self) -> str:
        """Such as `correct − 0.5 × toxic`."""
        if self.scorer:
            return "the reward model's score"
        terms = (
            f"{'+' if weight > 0 else '−'} {'' if abs(weight) == 1 else f'{abs(weight):g} × '}{name}"
            for name, weight in self.weights.items()
        )
        return " ".join(terms).removeprefix("+ ")

    @property
    def rewards(self) -> list[str]:
        """All that the evaluation measured."""
        return list(next(iter(self.policies.values()), {}).get("rewards", ()))

    @property
    def measures(self) -> list[str]:
        """Those of them that nothing trained on or chose by."""
        return self.evaluation.get("measures", [])

    @property
    def needs_end(self) -> bool:
        """False if the task has rewards, and neither they nor its training hold a missing end against a response."""
        sections = [self.recipe.get(name, {}) for name in self.policies]
        asked = any(keys.get("missing_eos_score") is not None or keys.get("missing_eos_penalty") for keys in sections)
        return asked or not self.weights or bool(self.evaluation.get("floors") or self.reward_models)

    @cached_property
    def is_papers_task(self) -> bool:
        fields = [stage.get("prompt_field") for stage in self.stages.values() if not stage.get("is_chat")]
        fields += [field_of_prompt(row["prompt"]) for row in self.samples(REFERENCES)[:1] if type(row["prompt"]) is str]
        return not PAPER_TEMPLATES.keys().isdisjoint(fields)

    def samples(self, policy: str | None) -> list[Row]:
        return self.rows.get(f"samples-{policy}", [])

    @property
    def length(self) -> Metrics:
        return self.evaluation.get("length", {})


def subjects_of(evaluation: Metrics) -> list[str]:
    """What an evaluation has metrics on."""
    return [*evaluation.get("models", ()), *([JUDGE] if "reward_agreement" in evaluation.get("judge", {}) else [])]


def headlines(stages: dict[str, Metrics], evaluated_in: str) -> dict[str, float]:
    """Each as STAGE_FIGURE, such as `ppo_score_gain`, or `ppo_measure_relevance` for a measure's mean."""
    evaluation = stages.get(evaluated_in, {})
    curves = evaluation.get("overoptimization", {})
    gold = None if curves.get("circular") else curves.get("gold")
    tree = evaluation | {
        "by_gold": {name: own.get("by_reward", {}).get(gold) for name, own in evaluation.get("policies", {}).items()},
        "agreements": {JUDGE: _at(evaluation, ("judge", "reward_agreement", "s2", "agreement"))},
        "minutes": {name: metrics["seconds"] / 60 for name, metrics in stages.items() if "steps" in metrics},
    }
    found = {
        f"{subject}_{name}": _at(tree, [subject if key is STAGE else key for key in path])
        for subject in subjects_of(evaluation)
        for name, (*_, path) in HEADLINES.items()
    }
    for subject, policy in evaluation.get("policies", {}).items():
        for name in evaluation.get("measures", ()) if subject != REFERENCES else ():
            found[f"{subject}{MEASURE}{name}"] = policy["by_reward"][name]["mean"]
    return {name: value for name, value in found.items() if value is not None}


def _at(tree: Any, path: Sequence[str]) -> Any:
    for key in path:
        tree = (tree or {}).get(key)
    return tree


def spreads(runs: list[dict[str, float]]) -> dict[str, Metrics]:
    """The mean and sample standard deviation of each headline figure that any of these runs has."""
    names = dict.fromkeys(name for metrics in runs for name in metrics)
    values = {name: [metrics[name] for metrics in runs if name in metrics] for name in names}
    return {name: {"mean": fmean(seen), "sd": stdev(seen) if len(seen) > 1 else None} for name, seen in values.items()}
