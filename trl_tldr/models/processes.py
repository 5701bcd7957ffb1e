"""Work that every process takes a share of, and work that one does for all."""

import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from accelerate import PartialState
from accelerate.utils import gather_object

from trl_tldr.errors import RunStopped, UserError

Result = TypeVar("Result")


def across_processes(function: Callable[[range], list[Result]], count: int) -> list[Result]:
    """Give each process a slice of `range(count)`, and all of them the joined results: none dropped, none twice."""
    state = PartialState()
    start, stop = (count * rank // state.num_processes for rank in (state.process_index, state.process_index + 1))
    return gather_object(function(range(start, stop)) if stop > start else [])


def on_main_process(function: Callable[[], Result]) -> Result:
    """All wait for its result, or fail with it. Machines that each looked at a folder could see different things."""
    with failing_together():
        own = [function()] if PartialState().is_main_process else []
    return gather_object(own)[0]


@contextmanager
def failing_together() -> Iterator[None]:
    """An error in one process stops all, which would otherwise wait for it. The block must exchange nothing."""
    try:
        yield
    except Exception as error:
        is_users = isinstance(error, UserError)
        cause = error if is_users else f"{type(error).__name__}: {error}"
        gather_object([(UserError if is_users else RunStopped)(f"In {process_name()}: {cause}")])
        raise
    if errors := gather_object([]):
        raise errors[0]


def process_name() -> str:
    return f"process {PartialState().process_index} on {socket.gethostname()}"
