"""Running users' code beside the sampler, and giving up on it after a time."""

import asyncio
import ctypes
import inspect
import threading
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from trl_tldr.waiting import event_loop

Job = tuple[Callable[[], Any], Future[Any]]


class TimeLimitError(BaseException):
    """It passes through a function's own `except Exception`."""


class Worker:
    """One thread for all of its jobs, since a database's connection or a browser belongs to the thread that opened it.

    The standard library's pools would keep the program from ending while a job hangs.
    """

    def __init__(self) -> None:
        self._start()

    def submit(self, work: Callable[[], Any]) -> Future[Any]:
        """`work` may be async, or return something to await."""
        future: Future[Any] = Future()
        awaited: list[Future[Any]] = []
        self._awaited = awaited  # by the latest job
        self._jobs.put((lambda: resolved(work(), awaited.append), future))
        return future

    def call(self, work: Callable[[], Any], seconds: float | None = None) -> Any:
        if wait([future := self.submit(work)], seconds).done:
            return future.result()
        if self._awaited:
            self._awaited[0].cancel()
        else:  # a loop that never ended would keep taking the interpreter from training
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(TimeLimitError))
        self._stop()
        self._start()
        raise TimeLimitError

    def _start(self) -> None:
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._thread = threading.Thread(target=_serve, args=[self._jobs], daemon=True)
        self._thread.start()
        self._stop = weakref.finalize(self, self._jobs.put, None)


def _serve(jobs: SimpleQueue[Job | None]) -> None:
    with suppress(TimeLimitError):  # which can arrive just after a job has ended
        while _do(jobs.get()):
            pass


def _do(job: Job | None) -> bool:
    """Returns whether there was one. A finished job is let go of, since it may be all that holds its worker."""
    if job is None:
        return False
    work, future = job
    try:
        result = work()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(result)
    return True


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
