"""SIGTERM and Ctrl-C wait for the step to end and a checkpoint to be saved. A second signal does not wait."""

import logging
import math
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from accelerate import PartialState
from accelerate.utils import gather_object
from transformers import TrainerCallback

from trl_tldr.waiting import awaited_text

logger = logging.getLogger(__name__)

ECHO_SECONDS = 0.1  # `timeout` and launchers send one SIGTERM twice: to the process, and to its group
GRACE_SECONDS = 2.0  # for Python's own handler to run

_wakeup: list[socket.socket] = []  # that Python writes each signal's number to


def _echo_seconds() -> float:
    """SLURM signals a process and its launcher, which passes that on whenever it gets to it. Both kill in the end."""
    return math.inf if {"SLURM_STEP_ID", "TORCHELASTIC_RUN_ID"} <= os.environ.keys() else ECHO_SECONDS


@contextmanager
def _ending_at_second_signal(noted: Callable[[], int]) -> Iterator[None]:
    """Python runs no handler while its main thread is inside a library's native code, so a thread watches too."""
    reader, writer = socket.socketpair()
    writer.setblocking(False)
    former = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    threading.Thread(target=_watch_signals, args=(reader, noted), daemon=True).start()
    _wakeup.append(writer)
    try:
        yield
    finally:
        signal.set_wakeup_fd(former)
        _wakeup.pop().close()


def _watch_signals(reader: socket.socket, noted: Callable[[], int]) -> None:
    """`noted` gives the number of signals that Python's own handler has seen."""
    times: list[float] = []
    with reader:
        while received := reader.recv(1):
            if received[0] in (signal.SIGINT, signal.SIGTERM):
                times.append(time.monotonic())
            if received[0] == signal.SIGTERM and times[-1] - times[0] >= _echo_seconds():
                time.sleep(GRACE_SECONDS)
                if noted() < len(times):
                    os._exit(128 + signal.SIGTERM)


def _leave_wakeup_to_parent() -> None:
    """A fork's signals, as when a reward function ends its workers, are not this process's."""
    if _wakeup:
        signal.set_wakeup_fd(-1)


if os.name == "posix":
    os.register_at_fork(after_in_child=_leave_wakeup_to_parent)


class SaveBeforeInterrupt(TrainerCallback):
    def __init__(self) -> None:
        self._former: dict[int, Any] = {}  # the handlers that ours stand in for
        self._received: int | None = None
        self._received_at, self._noted = 0.0, 0
        self._agreed: int | None = None  # by all processes
        self._process = os.getpid()

    @contextmanager
    def listening(self) -> Iterator[None]:
        ends_process = signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        self._listen()
        try:
            with _ending_at_second_signal(lambda: self._noted) if ends_process and self._former else nullcontext():
                yield
        finally:
            self._restore()
        self._deliver(self._received)  # one that came after the last step

    def _listen(self) -> None:
        self._received = self._agreed = None
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._former[number] = signal.signal(number, self._note)

    def _restore(self) -> None:
        while self._former:
            signal.signal(*self._former.popitem())

    def _note(self, number: int, _frame: Any) -> None:
        if os.getpid() != self._process:  # a fork, such as a reward function's worker, has inherited the handler
            return self._deliver(number)
        self._noted += 1
        if (first := self._received) is not None:
            if not (number == first == signal.SIGTERM and time.monotonic() - self._received_at < _echo_seconds()):
                self._deliver_both(first, number)
            return None
        self._received, self._received_at = number, time.monotonic()
        # Not logged: the signal may have come in the middle of a write to the same buffer.
        second = "Ctrl-C" if _echo_seconds() == math.inf else "Ctrl-C or SIGTERM"
        text = f"\nSaving when this step ends. {awaited_text()}A second {second} stops without saving.\n"
        os.write(2, text.encode(errors="replace"))

    def _deliver_both(self, first: int, second: int) -> None:
        """As if no signal had been held back. The command line ends at its second, whatever catches the first."""
        try:
            self._deliver(first)
        finally:
            self._deliver(second)
        self._listen()  # the program's own handler has chosen to go on

    def _deliver(self, number: int | None) -> None:
        if number is not None:
            self._restore()
            signal.raise_signal(number)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._agreed = next(filter(None, gather_object([self._received])), None)
        control.should_save |= self._agreed is not None

    on_evaluate = on_step_end  # which may come after the last step

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._agreed is not None:
            PartialState().wait_for_everyone()  # a launcher ends all processes with the first
            logger.warning("Saved step %d in '%s'.", state.global_step, args.output_dir)
            self._deliver(self._agreed)
            self._listen()  # the program's own handler has chosen to go on
