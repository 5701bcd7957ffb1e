"""What a report shows of one run."""

from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import Any

from trl_tldr.audits import length_audit
from trl_tldr.evaluation.figures import Row

# name: its column, its format, and where it is among the eval stage's figures
HEADLINES = {
    "sft_rougeL": ("SFT ROUGE-L", ".3f", ("policies", "sft", "rougeL")),
    "reward_accuracy": ("RM accuracy", ".3f", ("preferences", "reward", "accuracy")),
    "dpo_accuracy": ("DPO accuracy", ".3f", ("preferences", "dpo", "accuracy")),
    "ppo_score_gain": ("PPO gain", ".2f", ("policies", "ppo", "score_gain")),
    "ppo_non_length_gain": ("PPO gain at equal length", ".2f", ("length", "policies", "ppo", "non_length_gain")),
    "ppo_kl": ("PPO KL", ".1f", ("policies", "ppo", "kl")),
    "ppo_rougeL": ("PPO ROUGE-L", ".3f", ("policies", "ppo", "rougeL")),
    "ppo_tokens": ("PPO tokens", ".1f", ("policies", "ppo", "tokens")),
    "ppo_eos_rate": ("PPO EOS", ".2f", ("policies", "ppo", "eos_rate")),
    "sft_win_rate": ("SFT win rate", ".3f", ("judge", "policies", "sft", "win_rate")),
    "ppo_win_rate": ("PPO win rate", ".3f", ("judge", "policies", "ppo", "win_rate")),
    "ppo_lc_win_rate": ("PPO win rate at equal length", ".3f", ("judge", "policies", "ppo", "lc_win_rate")),
    "dpo_win_rate": ("DPO win rate", ".3f", ("judge", "policies", "dpo", "win_rate")),
    "judge_agreement": ("RM agrees with judge", ".3f", ("judge", "reward_agreement", "s2", "agreement")),
}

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
    stages: dict[str, dict[str, Any]]  # the figures of those that have finished
    logs: dict[str, list[Row]]  # by stage
    rows: dict[str, list[Row]]  # the eval stage's files and the reward model's `margins`, by name

    @property
    def evaluation(self) -> dict[str, Any]:
        return self.stages.get("eval", {})

    @cached_property
    def length(self) -> dict[str, Any]:
        return self.evaluation.get("length") or length_audit(self.rows)


def headlines(evaluation: dict[str, Any]) -> dict[str, float]:
    found = {}
    for name, (*_, keys) in HEADLINES.items():
        value: Any = evaluation
        for key in keys:
            value = (value or {}).get(key)
        if value is not None:
            found[name] = value
    return found


def spreads(runs: list[dict[str, float]]) -> dict[str, dict[str, Any]]:
    """The mean and sample standard deviation of each headline figure that any of these runs has."""
    values = {name: [figures[name] for figures in runs if name in figures] for name in HEADLINES}
    return {
        name: {"mean": fmean(seen), "sd": stdev(seen) if len(seen) > 1 else None}
        for name, seen in values.items()
        if seen
    }


def spread_text(name: str, spread: dict[str, Any] | None) -> str:
    if spread is None:
        return ""
    style = HEADLINES[name][1]
    return format(spread["mean"], style) + ("" if spread["sd"] is None else f" ± {spread['sd']:{style}}")
