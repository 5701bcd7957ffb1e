"""A decoding step as a CUDA graph: one launch in place of a thousand."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from trl_tldr.models.compute.costs import DONE


class GraphCapture:
    """Takes a step, captures the next, and returns what replays it. Each graph reuses the memory of the one before."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, step: Callable[[], None]) -> Callable[[], None]:
        graph, main = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        self.stream.wait_stream(main)
        # `torch.cuda.graph` would also collect garbage and empty the allocator's cache, once in every rollout.
        with torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            with refusing_to_wait():  # a capture that fails halfway leaves the device's random numbers unusable
                step()
            done = dict(vars(DONE))
            graph.capture_begin(pool=self.graph.pool() if self.graph else None, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
                vars(DONE).update(done)
        main.wait_stream(self.stream)
        self.graph = graph
        return graph.replay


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
