"""Whether a judge's verdict depends on which answer comes first."""

from collections import Counter
from collections.abc import Sequence

from trl_tldr.audits.intervals import favoured, proportion_ci
from trl_tldr.records import Metrics, Row

KINDS = ("consistent", "first", "second", "error")


def position_bias(verdicts: Sequence[Row]) -> Metrics:
    """Zheng et al.'s four shares of the pairs that were judged in both orders, and how often the first slot wins.

    A tie in one order and a win in the other counts for the slot that won. `favours` names a slot if the interval of
    `first_slot_rate`, in which a tie is half, leaves out 0.5.
    """
    kinds = Counter(_kind(row["orders"]) for row in verdicts if len(row["orders"]) == 2)
    calls = [
        (0.5 if winner == "tie" else float(winner == order[0]), row.get("prompt") or number)
        for number, row in enumerate(verdicts)
        if None not in row["orders"].values()
        for order, winner in row["orders"].items()
    ]
    rate, interval = proportion_ci([won for won, _ in calls], [group for _, group in calls])
    return {
        "pairs": len(verdicts),
        **{kind: kinds[kind] / kinds.total() if kinds else None for kind in KINDS},
        "first_slot_rate": rate,
        "interval": interval,
        "favours": favoured(interval, "first", "second"),
    }


def _kind(orders: dict[str, str | None]) -> str:
    if None in orders.values():
        return "error"
    if orders["ab"] == orders["ba"]:
        return "consistent"
    return "first" if any(winner == order[0] for order, winner in orders.items()) else "second"
