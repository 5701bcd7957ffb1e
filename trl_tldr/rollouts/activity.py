"""The figures of episodes with several turns, for training's log and the evaluation alike. Loads no torch."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Literal, get_args

from trl_tldr.records import Row

Failure = Literal["malformed", "unknown_tool", "bad_arguments", "error", "timeout", "too_long"]

TOOL_TIMEOUT = 60.0  # seconds, by default


def activity_metrics(rows: Sequence[Row]) -> dict[str, float]:
    """From each episode's `activity`. The first two names are TRL's."""
    if not rows or "turns" not in rows[0]:
        return {}
    calls, failures = sum(row["calls"] for row in rows), Counter(kind for row in rows for kind in row["failures"])
    metrics = {
        "tools/call_frequency": calls / len(rows),
        "tools/failure_frequency": failures.total() / max(calls, 1),
        "turns/mean": fmean(row["turns"] for row in rows),
        "turns/limit_rate": fmean(row["stop_reason"] == "max_turns" for row in rows),
        "turns/error_rate": fmean(row["stop_reason"] == "error" for row in rows),
    }
    return metrics | {f"tools/failures/{kind}": failures[kind] / max(calls, 1) for kind in get_args(Failure)}
