"""From pairs to verdicts: in both orders, and with no call made twice."""

import hashlib
import logging
from collections.abc import Sequence
from statistics import fmean
from typing import Literal

from trl_tldr.evaluation.judges.base import Choice, Judge, Verdict
from trl_tldr.llm.calls import call_all
from trl_tldr.llm.ledger import CallFailedError, Ledger
from trl_tldr.llm.templates import escape_markers
from trl_tldr.records import Row

logger = logging.getLogger(__name__)

ADDED_KEYS = ("winner", "orders", "replies", "chances", "failed")


def judge_pairs(
    judge: Judge,
    rows: Sequence[Row],
    ledger: Ledger | None = None,
    orders: Literal["both", "random", None] = None,
    title: str | None = None,
) -> list[Row]:
    """Rows of `prompt`, `a`, `b` and perhaps `reference`, each with its `winner`: "a", "b", "tie", or None if invalid.

    An answer wins only if it wins in every order shown, or, by a judge that gives probabilities, if it leads in their
    mean over the orders, which is `chances`. `orders` maps "ab" and "ba" to the winner in that order, and `replies` to
    what the judge said. `failed` is the reason, if a call got no answer.
    """
    saved, orders = ledger or Ledger(), orders or judge.orders
    shown = [("ab", "ba") if orders == "both" else (_random_order(row),) for row in rows]
    if marked := sum(any(escape_markers(row[key]) != row[key] for key in ("prompt", "a", "b")) for row in rows):
        logger.warning(
            "%d pairs hold a verdict marker or a delimiter. LLM judges see it with a backslash inside.", marked
        )

    def ask(task: tuple[Row, str]) -> Verdict:
        row, order = task
        return judge.verdict(saved, row["prompt"], row[order[0]], row[order[1]], row.get("reference"))

    tasks = [(row, order) for row, its_orders in zip(rows, shown, strict=True) for order in its_orders]
    results = iter(call_all(ask, tasks, judge.workers, saved, title))
    return [_judged_row(row, {order: next(results) for order in its}) for row, its in zip(rows, shown, strict=True)]


def _random_order(row: Row) -> str:
    """It depends on the pair alone, so a job that is run again asks the same."""
    return ("ab", "ba")[hashlib.sha256(ascii([row["prompt"], row["a"], row["b"]]).encode()).digest()[0] % 2]


def _judged_row(row: Row, results: dict[str, Verdict | CallFailedError]) -> Row:
    """`results` has one entry for each order in which the pair was shown."""
    verdicts = {order: result if isinstance(result, Verdict) else Verdict(None) for order, result in results.items()}
    winners = {order: _side(verdict.choice, order) for order, verdict in verdicts.items()}
    judged = {key: value for key, value in row.items() if key not in ADDED_KEYS}
    judged |= {"winner": _unanimous(set(winners.values())), "orders": winners}
    if all(verdict.probabilities for verdict in verdicts.values()):
        by_side = [dict(zip((*order, "tie"), one.probabilities or (), strict=True)) for order, one in verdicts.items()]
        means = {side: fmean(own[side] for own in by_side) for side in ("a", "b", "tie")}
        judged["winner"] = _side(Verdict.from_probabilities(list(means.values())).choice, "ab")
        judged["chances"] = means
    judged["replies"] = {order: verdict.reply for order, verdict in verdicts.items()}
    if failures := [result for result in results.values() if isinstance(result, CallFailedError)]:
        judged["failed"] = str(failures[0])
    return judged


def _side(choice: Choice | None, order: str) -> str | None:
    return {"first": order[0], "second": order[1], "tie": "tie", None: None}[choice]


def _unanimous(winners: set[str | None]) -> str | None:
    if None in winners:
        return None
    return winners.pop() if len(winners) == 1 else "tie"
