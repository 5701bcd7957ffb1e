"""Where a reward model is right: by kind of pair, by its own margin, and beside a judge."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from trl_tldr.audits.intervals import Estimate, proportion_ci
from trl_tldr.audits.metrics import grouped_mean
from trl_tldr.records import Metrics, Row

GAP_BIN = 0.5
NOTICEABLE_PADDING_GAP = 0.01
GROUPINGS: dict[str, Callable[[Row], Any]] = {
    "domain": lambda row: (
        "CNN/DM" if row["prompt"].startswith("Article:") else "TL;DR" if "TL;DR:" in row["prompt"] else None
    ),
    "batch": lambda row: row.get("batch"),
    "split": lambda row: row.get("split"),
    "confidence": lambda row: row.get("confidence"),
    "policies": lambda row: (
        row.get("chosen_policy")
        and "--".join(sorted(str(row.get(f"{side}_policy")) for side in ("chosen", "rejected")))
    ),
}


def predictors_in(pairs: Sequence[Row]) -> list[str]:
    """The stages whose rewards the evaluation's pairs hold, each as `[chosen, rejected]`."""
    return [name for pair in pairs[:1] for name, value in pair.items() if isinstance(value, list) and name != "tokens"]


def is_right(pair: Row, name: str) -> bool:
    """Whether the chosen response has the higher value under `name`. A tie is wrong."""
    chosen, rejected = pair[name]
    return chosen > rejected


def accuracy(pairs: Sequence[Row], name: str, by: str = "prompt") -> Estimate:
    """The pairs of one prompt are not independent, so those that agree in the column `by` are one draw."""
    return proportion_ci([is_right(pair, name) for pair in pairs], [pair[by] for pair in pairs])


def preference_metrics(pairs: Sequence[Row]) -> Metrics:
    """What an evaluation stores: each predictor's accuracy, and that of the rule that the longer response wins."""

    def of(name: str) -> Metrics:
        rate, interval = accuracy(pairs, name, by="post")
        _, error = grouped_mean([is_right(pair, name) for pair in pairs], [pair["post"] for pair in pairs])
        return {"accuracy": rate, "accuracy_se": error, "interval": interval}

    return {name: of(name) for name in predictors_in(pairs)} | {"longer_wins": of("tokens")}


def reward_analysis(pairs: Sequence[Row]) -> Metrics:
    """From the eval stage's rows, whose `tokens` and rewards are `[chosen, rejected]`. A tie is wrong."""
    by = {name: _by(pairs, key) for name, key in GROUPINGS.items()}
    return {
        "all": _accuracies(pairs),
        "by": {name: groups for name, groups in by.items() if len(groups) > 1},
        "calibration": {name: calibration(pairs, name) for name in predictors_in(pairs)},
    }


def _by(pairs: Sequence[Row], key: Callable[[Row], Any]) -> Metrics:
    groups = defaultdict(list)
    for row in pairs:
        groups["unknown" if key(row) is None else str(key(row))].append(row)
    return {name: _accuracies(groups[name]) for name in sorted(groups)}


def _accuracies(pairs: Sequence[Row]) -> Metrics:
    metrics: Metrics = {"pairs": len(pairs)}
    names = predictors_in(pairs)
    if pairs and "tokens" in pairs[0]:
        names.append("tokens")
    for name in names:
        rate, interval = accuracy(pairs, name)
        metrics[name] = {"accuracy": rate, "interval": interval}
    return metrics


def calibration(pairs: Sequence[Row], name: str = "reward") -> list[Metrics]:
    """Accuracy by absolute score gap, beside the σ(gap) that a calibrated model would have."""

    def gap_of(pair: Row) -> float:
        return abs(pair[name][0] - pair[name][1])

    bins = defaultdict(list)
    for pair in pairs:
        if math.isfinite(gap_of(pair)):
            bins[int(gap_of(pair) / GAP_BIN)].append(pair)
    rows = []
    for number, inside in sorted(bins.items()):
        rate, interval = accuracy(inside, name)
        rows.append(
            {
                "gap": number * GAP_BIN,
                "mean_gap": fmean(map(gap_of, inside)),
                "pairs": len(inside),
                "accuracy": rate,
                "interval": interval,
                "expected": fmean(1 / (1 + math.exp(-gap_of(pair))) for pair in inside),
            }
        )
    return rows


def padding_gap(gaps: Sequence[float]) -> Metrics:
    """From each text's score when padded on the left, minus that when padded on the right."""
    noticeable = fmean(abs(gap) > NOTICEABLE_PADDING_GAP for gap in gaps)
    return {"texts": len(gaps), "mean": fmean(gaps), "largest": max(map(abs, gaps)), "share_above_0.01": noticeable}
