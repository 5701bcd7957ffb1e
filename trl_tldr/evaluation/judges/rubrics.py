"""Pairs of answers, decided by their scores under a rubric."""

from collections.abc import Sequence

from trl_tldr.data.winners import winner_of
from trl_tldr.llm.ledger import Ledger
from trl_tldr.records import Row
from trl_tldr.rewards.grader import Assessment, Case, Grader

TIED_SCORES = 0.01  # a local judge's are probabilities, which are never quite equal


def judge_by_rubric(grader: Grader, rows: Sequence[Row], ledger: Ledger, title: str | None = None) -> list[Row]:
    """As `judge_pairs`, for rows that may have `columns`. Each gains the `scores` and `verdicts` of both sides.

    A pair is invalid if it has no criteria, or a verdict that cannot be read.
    """
    cases = [Case(row["prompt"], row[side], row.get("columns", {})) for row in rows for side in "ab"]
    assessed = grader.assess(ledger, cases, title)
    return [row | _decided(a, b) for row, a, b in zip(rows, assessed[::2], assessed[1::2], strict=True)]


def _decided(a: Assessment, b: Assessment) -> Row:
    first, second = a.score(), b.score()
    winner = None
    if first is not None and second is not None and all(mark.value is not None for mark in (*a.marks, *b.marks)):
        winner = winner_of([first], [second], TIED_SCORES)
    decided = {
        "winner": winner,
        "scores": {"a": first, "b": second},
        "verdicts": {"a": a.verdicts(), "b": b.verdicts()},
    }
    return decided | ({"failed": failure} if (failure := a.failure or b.failure) else {})
