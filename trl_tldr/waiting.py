"""Waiting for users' code and for servers, and saying what a long silence is for."""

import asyncio
import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 30.0  # before the first word. Each later one comes after twice as long

_awaited: list[str] = []
_last_said: dict[str, float] = {}


@cache
def event_loop() -> asyncio.AbstractEventLoop:
    """One for all of users' async code, so that it can keep a client open, and apart from a notebook's own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def awaited_text() -> str:
    """A sentence on what this process is waiting for, or nothing."""
    names = list(dict.fromkeys(_awaited))
    return f"Waiting for {' and '.join(names)}. " if names else ""


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """Nothing is cut off, because a slow answer may still be a right one."""
    done = threading.Event()
    threading.Thread(target=_watch, args=(what, threading.get_ident(), done), daemon=True).start()
    _awaited.append(what)
    try:
        yield
    finally:
        _awaited.remove(what)
        done.set()


def _watch(what: str, thread: int, done: threading.Event) -> None:
    started, pause = time.monotonic(), PATIENCE_SECONDS
    while not done.wait(pause) and (frame := sys._current_frames().get(thread)) is not None:
        now = time.monotonic()
        pause = now - started
        if now - _last_said.get(what, started - pause) >= pause / 2:  # several threads may wait for one server
            _last_said[what] = now
            place = f"{frame.f_code.co_filename}, line {frame.f_lineno}"
            logger.warning("Still waiting for %s after %.0f seconds, in %s.", what, now - started, place)
