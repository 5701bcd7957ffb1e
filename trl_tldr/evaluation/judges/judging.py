"""From pairs to verdicts: both orders, many calls at once, and none made twice."""

import hashlib
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from statistics import fmean
from typing import Any, Literal, TypeVar

from tqdm import tqdm

from trl_tldr.evaluation.judges.base import Judge, Verdict
from trl_tldr.evaluation.judges.prompts import escape_markers
from trl_tldr.llm.ledger import BATCH, CallFailedError, Deferred, Ledger

logger = logging.getLogger(__name__)

Row = dict[str, Any]
Item = TypeVar("Item")
Result = TypeVar("Result")
FAILURES_IN_A_ROW = 20  # after which the server is taken to be down
ADDED_KEYS = ("winner", "orders", "replies", "chances", "failed")

_worker = threading.local()  # has `stop`, the event that ends the job which this thread works for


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
        return judge.opinion(saved, row["prompt"], row[order[0]], row[order[1]], row.get("reference"))

    tasks = [(row, order) for row, its_orders in zip(rows, shown, strict=True) for order in its_orders]
    results = iter(call_all(ask, tasks, judge.workers, saved, title))
    return [_verdict(row, {order: next(results) for order in its}) for row, its in zip(rows, shown, strict=True)]


def _random_order(row: Row) -> str:
    """It depends on the pair alone, so a job that is run again asks the same."""
    return ("ab", "ba")[hashlib.sha256(ascii([row["prompt"], row["a"], row["b"]]).encode()).digest()[0] % 2]


def _verdict(row: Row, results: dict[str, Verdict | CallFailedError]) -> Row:
    opinions = {order: result if isinstance(result, Verdict) else Verdict(None) for order, result in results.items()}
    winners = {
        order: {"first": order[0], "second": order[1], "tie": "tie", None: None}[opinion.choice]
        for order, opinion in opinions.items()
    }
    seen = set(winners.values())
    verdict = {key: value for key, value in row.items() if key not in ADDED_KEYS}
    verdict |= {"winner": None if None in seen else seen.pop() if len(seen) == 1 else "tie", "orders": winners}
    if all(opinion.chances for opinion in opinions.values()):
        named = [dict(zip((*order, "tie"), opinion.chances or (), strict=True)) for order, opinion in opinions.items()]
        chances = {side: fmean(own[side] for own in named) for side in ("a", "b", "tie")}
        choice = Verdict.from_chances([*chances.values()]).choice
        verdict |= {"winner": {"first": "a", "second": "b"}.get(str(choice), "tie"), "chances": chances}
    verdict["replies"] = {order: opinion.reply for order, opinion in opinions.items()}
    failure = next((result for result in results.values() if isinstance(result, CallFailedError)), None)
    return verdict if failure is None else verdict | {"failed": str(failure)}


def pause(seconds: float) -> None:
    """Wait before a call is tried again. An interrupt need not wait for that."""
    if getattr(_worker, "stop", threading.Event()).wait(seconds):
        raise CallFailedError("not asked again, as the job has stopped")


def call_all(
    function: Callable[[Item], Result], items: Sequence[Item], workers: int, ledger: Ledger, title: str | None = None
) -> list[Result | CallFailedError]:
    """In order. Any other error, or an interrupt, lets the calls under way finish and be saved, and starts no more."""
    failures: list[CallFailedError] = []  # since the last answer
    stop = threading.Event()

    def attempt(item: Item) -> Result | CallFailedError:
        if stop.is_set() or len(failures) >= FAILURES_IN_A_ROW:
            return CallFailedError(f"not asked, after {FAILURES_IN_A_ROW} failed calls in a row")
        try:
            result = function(item)
        except CallFailedError as error:
            failures.append(error)
            return error
        except Deferred:
            raise
        except BaseException:
            stop.set()
            raise
        failures.clear()
        return result

    with ThreadPoolExecutor(workers, initializer=lambda: setattr(_worker, "stop", stop)) as pool:
        try:
            results = _in_batches(attempt, items, ledger) if workers == 1 else pool.map(attempt, items)
            return list(tqdm(results, desc=title, total=len(items), leave=False, disable=title is None))
        finally:
            stop.set()


def _in_batches(function: Callable[[Item], Result], items: Sequence[Item], ledger: Ledger) -> Iterator[Result]:
    """An item that needs several calls in turn is tried again after each, and finds the earlier ones in the ledger."""
    for start in range(0, len(items), BATCH):
        batch, results = items[start : start + BATCH], dict[int, Result]()
        while len(results) < len(batch):
            with ledger.gathering():
                for at in (at for at in range(len(batch)) if at not in results):
                    with suppress(Deferred):
                        results[at] = function(batch[at])
        yield from (results[at] for at in range(len(batch)))
