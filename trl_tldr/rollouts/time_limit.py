"""Running users' code beside the sampler, and giving up on it after a time."""

import asyncio
import ctypes
import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from typing import Any

from trl_tldr.waiting import event_loop


class TimeLimitError(BaseException):
    """It passes through a function's own `except Exception`."""


def in_thread(work: Callable[[], Any]) -> tuple[threading.Thread, Future[Any]]:
    """A pool's threads would keep the program from ending while one of them hangs."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            if not future.done():
                future.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    return thread, future


def call_within(seconds: float | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The result of a plain or an async function."""
    awaited: list[Future[Any]] = []

    def work() -> Any:
        return resolved(function(*args, **kwargs), awaited.append)

    thread, future = in_thread(work)
    if wait([future], seconds).done:
        return future.result()
    if awaited:
        awaited[0].cancel()
    else:  # a loop that never ended would keep taking the interpreter from training
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(TimeLimitError))
    raise TimeLimitError


def resolved(result: Any, on_start: Callable[[Future[Any]], object] = bool) -> Any:
    """What a function has returned or, if it is async, will return."""
    if not inspect.isawaitable(result):
        return result
    future = asyncio.run_coroutine_threadsafe(_guarded(result), event_loop())
    on_start(future)
    return future.result()


async def _guarded(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except SystemExit as error:  # which would stop the event loop for good
        raise RuntimeError(f"It tried to exit with {error.code!r}.") from None
