"""Work that every process takes a share of."""

from collections.abc import Callable
from typing import TypeVar

from accelerate import PartialState
from accelerate.utils import gather_object

Result = TypeVar("Result")


def across_processes(function: Callable[[range], list[Result]], count: int) -> list[Result]:
    """Give each process a slice of `range(count)`, and all of them the joined results: none dropped, none twice."""
    state = PartialState()
    start, stop = (count * rank // state.num_processes for rank in (state.process_index, state.process_index + 1))
    return gather_object(function(range(start, stop)) if stop > start else [])
