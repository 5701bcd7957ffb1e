"""How rewards count in the figures: which way each points, and what a response that did not end is worth.

A reward model was trained on whole responses, so its output on one that was cut off means nothing. Such a response is
not left out either, or a policy would gain by cutting off its bad ones. It is *floored*: it gets the worst score that
the reward gave to any response that ended.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from trl_tldr.audits.metrics import Row
from trl_tldr.data.winners import winner_of


@dataclass(frozen=True)
class Scoring:
    """
    Args:
        weights: Of the rewards whose sum is a sample's `score`.
        directions: For every reward, 1 if more of it is better, -1 if less is, and 0 if the recipe does not say.
        needs_end: The rewards that can read only a response that ended.
    """

    weights: dict[str, float]
    directions: dict[str, int]
    needs_end: list[str]

    def floors(self, rows: Sequence[Row]) -> dict[str, float | None]:
        """What a response that did not end gets from each reward in `needs_end`. If none ended, it gets nothing."""
        rewards = [row.get("rewards", {}) for row in rows if row["ended"]]
        return {name: worst((own.get(name) for own in rewards), self.directions[name]) for name in self.needs_end}

    def counted(self, rows: Sequence[Row], floors: Mapping[str, float | None]) -> list[Row]:
        """Rows with `rewards`, as they count and with their `score`. What a floor replaces stays in `raw_rewards`."""
        return [self._counted(row, floors) for row in rows]

    def _counted(self, row: Row, floors: Mapping[str, float | None]) -> Row:
        rewards = row.get("rewards", {})
        unread = [] if row["ended"] else [name for name in floors if name in rewards]
        if unread:
            raw = {name: rewards[name] for name in unread} | row.get("raw_rewards", {})
            rewards = rewards | {name: floors[name] for name in unread}
            row = row | {"rewards": rewards, "raw_rewards": raw}
        summed = {name: weight for name, weight in self.weights.items() if weight}
        if not (summed and summed.keys() <= rewards.keys()):
            return row
        parts = [weight * rewards[name] for name, weight in summed.items() if rewards[name] is not None]
        is_floored = any(name in summed for name in unread)
        return row | {"score": sum(parts) if parts else None} | ({"floored": True} if is_floored else {})


def worst(values: Iterable[float | None], direction: int = 1) -> float | None:
    known = [value for value in values if value is not None]
    return (max if direction < 0 else min)(known, default=None)


def is_floored(row: Row, reward: str | None = None) -> bool:
    """Whether a floor stands in this reward of a sample or, by default, in its `score`."""
    return row.get("floored", False) if reward is None else reward in row.get("raw_rewards", ())


def decided_by_ending(verdicts: Sequence[Row], ours: Sequence[Row], theirs: Sequence[Row] | None) -> list[Row]:
    """For a judge that can read only whole responses: one that did not end loses to one that did, and two tie.

    The verdicts are on the first of these samples, in order. `theirs` is None for the references, which are whole.
    """
    decided = []
    for at, verdict in enumerate(verdicts):
        a_ended, b_ended = ours[at]["ended"], theirs is None or theirs[at]["ended"]
        if a_ended and b_ended:
            decided.append(verdict)
        else:
            decided.append(verdict | {"winner": winner_of([a_ended], [b_ended]), "decided_by_ending": True})
    return decided
