"""A decoding step as a CUDA graph: one launch in place of a thousand."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

from trl_tldr.errors import is_out_of_memory
from trl_tldr.models.compute.costs import DONE


class GraphCapture:
    """Takes a step, captures the next, and returns what replays it until `release` or the next capture."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.graph: torch.cuda.CUDAGraph | None = None
        self.pool: torch.cuda.MemPool | None = None

    def __call__(self, step: Callable[[], None]) -> Callable[[], None]:
        # Destroying a graph frees its stream's cuBLAS workspace, so it must not happen while a later graph uses that.
        self.release()
        main, side = torch.cuda.current_stream(self.device), _capture_stream(self.device)
        side.wait_stream(main)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(side):
                with refusing_to_wait():  # a capture that fails halfway leaves the device's random numbers unusable
                    step()
                try:
                    return self._capture(step)
                except RuntimeError as error:  # the allocator's, or the driver's as it builds the graph
                    if not is_out_of_memory(error):
                        raise
                # During a capture, the allocator cannot give back what it has cached. Doing so first in every rollout,
                # as `torch.cuda.graph` would, makes training allocate all its memory anew.
                self.release()
                torch.cuda.empty_cache()
                return self._capture(step)
        finally:
            main.wait_stream(side)

    def release(self) -> None:
        """Give the graph's memory back. Until then, it looks free to `free_bytes` and nothing else can use it."""
        if self.graph is not None:
            self.graph.reset()
        self.graph, self.pool = None, None

    def _capture(self, step: Callable[[], None]) -> Callable[[], None]:
        self.graph, self.pool = torch.cuda.CUDAGraph(), torch.cuda.MemPool()
        done = dict(vars(DONE))
        self.graph.capture_begin(pool=self.pool.id, capture_error_mode="thread_local")  # type: ignore[arg-type]
        try:
            step()
        finally:
            self.graph.capture_end()
            vars(DONE).update(done)
        return self.graph.replay


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, since the allocator and cuBLAS keep memory for each stream that they have seen."""
    return torch.cuda.Stream(device)


@contextmanager
def refusing_to_wait() -> Iterator[None]:
    """Raise if the host waits for a CUDA device."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
