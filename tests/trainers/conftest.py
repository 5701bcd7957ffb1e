import pytest

from trl_tldr import PPOTrainer
from trl_tldr.trainers.ppo import trainer as loop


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
    return lambda *responses: monkeypatch.setattr(loop, "sample", lambda *_: [tuple(row) for row in responses])
