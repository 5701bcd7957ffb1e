"""Where a reward model is right: by kind of pair, by its own margin, and beside a judge."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

from trl_tldr.audits.intervals import proportion_ci
from trl_tldr.audits.metrics import Row, posts_of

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


def reward_analysis(pairs: Sequence[Row]) -> dict[str, Any]:
    """From the eval stage's rows, whose `tokens` and rewards are `[chosen, rejected]`. A tie is wrong."""
    by = {name: _by(pairs, key) for name, key in GROUPINGS.items()}
    return {
        "all": _accuracies(pairs),
        "by": {name: groups for name, groups in by.items() if len(groups) > 1},
        "calibration": {name: calibration(pairs, name) for name in predictors_in(pairs)},
    }


def _by(pairs: Sequence[Row], key: Callable[[Row], Any]) -> dict[str, Any]:
    groups = defaultdict(list)
    for row in pairs:
        groups["unknown" if key(row) is None else str(key(row))].append(row)
    return {name: _accuracies(groups[name]) for name in sorted(groups)}


def _accuracies(pairs: Sequence[Row]) -> dict[str, Any]:
    figures: dict[str, Any] = {"pairs": len(pairs)}
    for name in (*predictors_in(pairs), "tokens") if pairs and "tokens" in pairs[0] else predictors_in(pairs):
        accuracy, interval = proportion_ci(
            [row[name][0] > row[name][1] for row in pairs], [row["prompt"] for row in pairs]
        )
        figures[name] = {"accuracy": accuracy, "interval": interval}
    return figures


def calibration(pairs: Sequence[Row], name: str = "reward") -> list[dict[str, Any]]:
    """Accuracy by absolute score gap, beside the σ(gap) that a calibrated model would have."""
    bins = defaultdict(list)
    for row, prompt in zip(pairs, posts_of(pairs), strict=True):
        if math.isfinite(gap := row[name][0] - row[name][1]):
            bins[int(abs(gap) / GAP_BIN)].append((gap, prompt))
    rows = []
    for number, inside in sorted(bins.items()):
        gaps, prompts = zip(*inside, strict=True)
        accuracy, interval = proportion_ci([gap > 0 for gap in gaps], prompts)
        rows.append(
            {
                "gap": number * GAP_BIN,
                "mean_gap": fmean(map(abs, gaps)),
                "pairs": len(gaps),
                "accuracy": accuracy,
                "interval": interval,
            }
        )
        rows[-1]["expected"] = fmean(1 / (1 + math.exp(-abs(gap))) for gap in gaps)
    return rows


def padding_gap(gaps: Sequence[float]) -> dict[str, Any]:
    """From each text's score when padded on the left, minus that when padded on the right."""
    noticeable = fmean(abs(gap) > NOTICEABLE_PADDING_GAP for gap in gaps)
    return {"texts": len(gaps), "mean": fmean(gaps), "largest": max(map(abs, gaps)), "share_above_0.01": noticeable}
