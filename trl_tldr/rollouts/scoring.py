"""From a response's rewards to its score, and what a response that did not end is worth. Loads no torch.

A reward model was trained on whole responses, so its output on one that was cut off means nothing. Such a response is
not left out either, or a policy would gain by cutting off its bad ones. It must not come out above those that ended:

- Training replaces or lowers its score, as `missing_eos_score` and `missing_eos_penalty` say.
- A choice among responses ranks it last.
- An evaluation *floors* it: it gets the worst score that the reward gave to any response that ended.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from trl_tldr.data.winners import winner_of
from trl_tldr.records import Row

ByName = Mapping[str, float | None]  # one response's rewards. None where one does not apply


@dataclass(frozen=True)
class Scoring:
    """
    Args:
        weights: Of the rewards whose sum is a response's score.
        directions: For every reward, 1 if more of it is better, -1 if less is, and 0 if the recipe does not say.
        needs_end: The rewards that can read only a response that ended.
        is_centred: The score is one reward model's, by which the references average 0.
    """

    weights: dict[str, float]
    directions: dict[str, int] = field(default_factory=dict)
    needs_end: list[str] = field(default_factory=list)
    missing_eos_penalty: float | None = None
    missing_eos_score: float | None = None
    is_centred: bool = False

    def totals(self, responses: Sequence[ByName], dtype: type = np.float64) -> np.ndarray:
        """The weighted sums. A reward that does not apply adds nothing; if none does, the sum is NaN."""
        parts = []
        for name, weight in self.weights.items():
            if weight:
                parts.append(weight * np.array([rewards[name] for rewards in responses], dtype=dtype))
        return np.where(np.isnan(parts).all(0), np.nan, np.nansum(parts, 0)).astype(dtype)

    def for_training(self, totals: np.ndarray, ended: np.ndarray) -> np.ndarray:
        """A whole rollout's totals, with those of the responses that did not end replaced or lowered.

        A replacement means something only beside centred scores, and only while most that end do better. Otherwise it
        stays below every response that ends.
        """
        replacement = self.missing_eos_score
        if replacement is None:
            return np.where(ended, totals, totals - (self.missing_eos_penalty or 0.0))
        others = np.nan_to_num(totals[ended] if ended.any() else totals, nan=np.inf)
        lowest, is_low = float(others.min()), 2 * int((others < replacement).sum()) <= len(others)
        if not (self.is_centred and is_low) and replacement >= lowest:
            replacement = lowest - 1
        return np.where(ended, totals, replacement).astype(totals.dtype)

    def ranks(self, responses: Sequence[ByName], ended: Sequence[bool]) -> list[tuple[bool, float]]:
        """What sorts responses from worst to best. Those that do not end, or have no score, are the worst."""
        totals = [-math.inf if math.isnan(total) else total for total in self.totals(responses).tolist()]
        return list(zip(ended, totals, strict=True))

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
        summed = [name for name, weight in self.weights.items() if weight]
        if not summed or any(name not in rewards for name in summed):
            return row
        [total] = self.totals([rewards]).tolist()
        is_floored = any(name in summed for name in unread)
        return row | {"score": None if math.isnan(total) else total} | ({"floored": True} if is_floored else {})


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
