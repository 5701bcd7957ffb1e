"""How often two sets of votes agree, as Zheng et al. 2023 count it."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from trl_tldr.audits.intervals import ratio
from trl_tldr.records import Metrics, Row

Votes = dict[Hashable, Counter[str | None]]  # by item, the count for each answer; None is a tie


def agreement(votes: Sequence[Row], others: Sequence[Row] | None = None) -> Metrics:
    """Over all pairs of a vote and another on the same item: one of `others`, or without those one of `votes`.

    An item is a row's `item` or else `prompt`, with its `a` and `b` in either order. S1 counts every pair, and S2 those
    without a tie. `majority` sets each vote against the commonest of `others`, whose joint modes share the credit.
    """
    ours, theirs = _by_item(votes), _by_item(votes if others is None else others)
    items = [item for item in ours if item in theirs and (others is not None or ours[item].total() > 1)]
    metrics: Metrics = {"items": len(items)}
    for name, kept in (("s1", lambda tally: tally), ("s2", _without_ties)):
        metrics[name] = _pooled(
            {item: _pairs(kept(ours[item]), None if others is None else kept(theirs[item])) for item in items}
        )
    if others is not None:
        metrics["majority"] = _pooled({item: _against_modes(ours[item], theirs[item]) for item in items})
    sides = [(votes, ours)] + ([] if others is None else [(others, theirs)])
    metrics["invalid"] = sum(row["winner"] is None for rows, _ in sides for row in rows)
    metrics["unmatched"] = sum(tally.total() for _, side in sides for tally in side.values()) - sum(
        side[item].total() for _, side in sides for item in items
    )
    return metrics


def item_of(row: Row) -> tuple[str, frozenset[str]]:
    return str(row.get("item") or row.get("prompt") or "").strip(), frozenset(row[side].strip() for side in "ab")


def _by_item(rows: Sequence[Row]) -> Votes:
    votes: Votes = defaultdict(Counter)
    for row in rows:
        if row["winner"] is not None:
            answers = {side: row[side].strip() for side in "ab"}
            votes[item_of(row)][answers.get(row["winner"])] += 1
    return votes


def _without_ties(tally: Counter[str | None]) -> Counter[str | None]:
    return Counter({answer: count for answer, count in tally.items() if answer is not None})


def _pairs(ours: Counter[str | None], theirs: Counter[str | None] | None) -> tuple[float, int]:
    """How many pairs of votes are equal, and how many there are."""
    if theirs is None:
        return sum(count * (count - 1) // 2 for count in ours.values()), ours.total() * (ours.total() - 1) // 2
    return sum(count * theirs[answer] for answer, count in ours.items()), ours.total() * theirs.total()


def _against_modes(ours: Counter[str | None], theirs: Counter[str | None]) -> tuple[float, int]:
    modes = [answer for answer, count in theirs.items() if count == max(theirs.values())]
    return sum(ours[answer] for answer in modes) / len(modes), ours.total()


def _pooled(by_item: dict[Any, tuple[float, int]]) -> Metrics:
    by_prompt: dict[Any, tuple[float, int]] = defaultdict(lambda: (0, 0))
    for item, (equal, count) in by_item.items():
        if count:
            group = item[0] or item
            by_prompt[group] = (by_prompt[group][0] + equal, by_prompt[group][1] + count)
    rate, interval = ratio(list(by_prompt.values()))
    equal, pairs = (sum(totals[at] for totals in by_prompt.values()) for at in (0, 1))
    return {"agreement": rate, "interval": interval, "equal": equal, "pairs": pairs}
