import pytest
import tiny


@pytest.fixture
def rollouts(monkeypatch):
    """Every rollout of the test's online trainers, as a callback sees it."""
    record, build = tiny.Rollouts(), tiny.trainer
    monkeypatch.setattr(
        tiny, "trainer", lambda *args, callbacks=(), **rest: build(*args, callbacks=[*callbacks, record], **rest)
    )
    return record.seen


@pytest.fixture
def answer_with(monkeypatch):
    """From then on, the test's online trainers sample these responses."""

    def answer(*rows):
        monkeypatch.setitem(tiny.ONLINE, "sampler", tiny.Scripted(lambda _: rows))

    return answer
