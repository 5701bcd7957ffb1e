"""A seed for each of vLLM's requests. TRL can give only one to a whole batch, under which a group samples alike."""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from typing import Any

import numpy as np

REQUESTS_AT_ONCE = 256  # to a server. Each takes a thread and a socket


class RequestSeeds:
    def __init__(self, seeds: Sequence[int]) -> None:
        self.begin_with(seeds)

    def begin_with(self, seeds: Sequence[int]) -> None:
        """The next requests take these, and any further ones take numbers that are drawn from them."""
        self._given, self._further = deque(seeds), np.random.default_rng(seeds)

    def take(self) -> int:
        return self._given.popleft() if self._given else int(self._further.integers(2**32))


def seed_engine(llm_engine: Any, seeds: RequestSeeds) -> None:
    """Every way of asking a colocated vLLM ends in its `add_request`."""
    add_request = llm_engine.add_request

    def add_seeded(request_id: str, prompt: Any, params: Any, *further: Any, **options: Any) -> Any:
        if params.seed is None:
            params = params.clone()
            params.seed = seeds.take()
        return add_request(request_id, prompt, params, *further, **options)

    llm_engine.add_request = add_seeded


def seed_client(client: Any, seeds: RequestSeeds) -> None:
    """A request to a server has one seed for all its prompts, so TRL's client must send each by itself."""
    generate = client.generate
    for adapter in client.session.adapters.values():
        adapter.init_poolmanager(1, REQUESTS_AT_ONCE)

    def generate_seeded(prompts: list[Any], *further: Any, **options: Any) -> dict[str, Any]:
        sampling = options.pop("generation_kwargs", None) or {}

        def ask(prompt: Any, seed: int) -> dict[str, Any]:
            return generate([prompt], *further, generation_kwargs={"seed": seed} | sampling, **options)

        with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            answers = list(pool.map(ask, prompts, [seeds.take() for _ in prompts]))
        return {
            name: None if first is None else list(chain.from_iterable(answer[name] for answer in answers))
            for name, first in answers[0].items()
        }

    client.generate = generate_seeded
