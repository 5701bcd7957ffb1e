"""How fast a trainer goes, for its log."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trl_tldr.models.compute.costs import DONE, Work
from trl_tldr.models.devices import peak_bytes

PREFIXES = ("speed/", "time/", "memory/")


class Speedometer:
    """Measures one process between two log lines. A phase ends by reading a result, so it needs no wait of its own."""

    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self.started, self.work, self.seconds = time.perf_counter(), Work(), defaultdict[str, float](float)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        started, tokens, operations = time.perf_counter(), DONE.tokens, DONE.operations
        yield
        self.seconds[name] += time.perf_counter() - started
        self.work.tokens += DONE.tokens - tokens
        self.work.operations += DONE.operations - operations

    def read(self, device: torch.device) -> dict[str, float]:
        elapsed = time.perf_counter() - self.started
        shares = {name: seconds / elapsed for name, seconds in self.seconds.items()}
        metrics = {f"time/{name}": share for name, share in (shares | {"other": 1 - sum(shares.values())}).items()}
        if self.work.tokens:  # TRL's own pass is not counted
            metrics["speed/tokens_per_second"] = self.work.tokens / elapsed
            metrics["speed/tflops"] = self.work.operations / elapsed / 1e12
        self.restart()
        return metrics | {"memory/peak_gib": peak_bytes(device) / 2**30}
