"""Which of two responses wins: the one rule for judges, labels and audits."""

from collections.abc import Sequence
from typing import Literal

Winner = Literal["a", "b", "tie"]
WINS = {"a": 1.0, "tie": 0.5, "b": 0.0}  # what each is worth to `a`


def winner_of(a: Sequence[float], b: Sequence[float], margin: float = 0.0) -> Winner:
    """Each side has one or more scores, the weightiest first. The first that differ by more than `margin` decide."""
    for ours, theirs in zip(a, b, strict=True):
        if ours != theirs and abs(ours - theirs) > margin:
            return "a" if ours > theirs else "b"
    return "tie"
