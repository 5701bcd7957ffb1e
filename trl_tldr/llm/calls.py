"""Many calls to a language model at once: in threads for a server, and in batches for a local model."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from tqdm import tqdm

from trl_tldr.llm.ledger import BATCH, CallFailedError, Deferred, Ledger

Item = TypeVar("Item")
Result = TypeVar("Result")
FAILURES_IN_A_ROW = 20  # after which the server is taken to be down

_worker = threading.local()  # has `stop`, the event that ends the job which this thread works for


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
                for at, item in enumerate(batch):
                    if at not in results:
                        with suppress(Deferred):
                            results[at] = function(item)
        yield from (results[at] for at in range(len(batch)))
