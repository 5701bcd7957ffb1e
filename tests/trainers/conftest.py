import pytest

from trl_tldr import PPOTrainer
from trl_tldr.models.generation.native import NativeSampler
from trl_tldr.models.generation.sampler import Response


@pytest.fixture
def rollouts(monkeypatch):
    """Every rollout of the test, with its advantages and returns."""
    seen, advantages = [], PPOTrainer._advantages
    monkeypatch.setattr(
        PPOTrainer,
        "_advantages",
        lambda self, rollout: seen.append((rollout, *advantages(self, rollout))) or seen[-1][1:],
    )
    return seen


@pytest.fixture
def answer_with(monkeypatch):
    return lambda *rows: monkeypatch.setattr(
        NativeSampler, "sample", lambda *_: [Response(tuple(row), ()) for row in rows]
    )
