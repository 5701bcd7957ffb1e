"""The life of a CUDA graph: its order of events against a stand-in, and its memory on a real GPU."""

import weakref
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import tiny
import torch

from trl_tldr.models.generation import graphs, native
from trl_tldr.models.generation.native import DecodeBackend, NativeSampler
from trl_tldr.models.generation.sampler import draw_noise

PROMPTS = [(2, 3, 4), (2, 3, 4), (5, 6)]


@pytest.fixture
def events(monkeypatch):
    """What is asked of CUDA, in order. A captured step runs, and a replay does nothing."""
    seen, stream = [], SimpleNamespace(wait_stream=lambda _: None)

    def new_graph():
        return SimpleNamespace(
            capture_begin=lambda **_: seen.append("begin"),
            capture_end=lambda: seen.append("end"),
            reset=lambda: seen.append("destroy"),
            replay=lambda: None,
        )

    stand_ins = {
        "CUDAGraph": new_graph,
        "MemPool": lambda: SimpleNamespace(id=None),
        "current_stream": lambda _: stream,
        "device": lambda _: nullcontext(),
        "stream": lambda _: nullcontext(),
        "empty_cache": lambda: seen.append("empty the cache"),
    }
    monkeypatch.setattr(graphs, "_capture_stream", lambda _: stream)
    monkeypatch.setattr(graphs, "refusing_to_wait", nullcontext)
    cuda = SimpleNamespace(**stand_ins)
    monkeypatch.setattr(graphs, "torch", SimpleNamespace(cuda=cuda))
    return seen


def test_the_old_graph_is_destroyed_before_the_next_step_runs(events):
    capture = graphs.GraphCapture(tiny.DEVICE)

    for _ in range(2):
        capture(lambda: events.append("step"))

    assert events == ["step", "begin", "step", "end", "destroy", "step", "begin", "step", "end"]


def test_a_capture_that_runs_out_of_memory_is_tried_again_with_an_empty_cache(events):
    def step():
        if events == ["begin"]:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    graphs.GraphCapture(tiny.DEVICE)(step)

    assert events == ["begin", "end", "destroy", "empty the cache", "begin", "end"]


def graphing_sampler():
    sampler = NativeSampler(tiny.policy(), 3)
    sampler.backend = lambda: DecodeBackend(slots=True, graph=True)
    return sampler


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("CUDA error: out of memory")], ids=repr
)
def test_a_capture_that_fits_once_the_cache_is_empty_costs_the_kv_cache_nothing(events, error, monkeypatch):
    sampler, sizes, new_cache = graphing_sampler(), [], native.new_cache

    def run_out(*_):
        if events[-1:] == ["begin"] and "empty the cache" not in events:
            raise error

    monkeypatch.setattr(
        native, "new_cache", lambda specs, shape, *rest: sizes.append(shape.slots) or new_cache(specs, shape, *rest)
    )
    sampler.model.get_input_embeddings().register_forward_hook(run_out)

    for _ in range(2):
        sampler.sample(PROMPTS, draw_noise(3, 3, [0]), 1.0, [])

    assert sizes == [3, 3] and events.count("empty the cache") == 1


def test_no_graph_or_pool_outlives_its_rollout(events):
    class Pool:
        id = None

        def __init__(self):
            weakref.finalize(self, events.append, "free the pool")

    graphs.torch.cuda.MemPool = Pool

    graphing_sampler().sample(PROMPTS, draw_noise(3, 3, [0]), 1.0, [])

    assert events == ["begin", "end", "destroy", "free the pool"]


def test_the_self_check_captures_after_a_graph_was_destroyed(events, monkeypatch):
    monkeypatch.setattr("trl_tldr.models.generation.native.require_same", lambda *_: events.append("compare"))

    with torch.no_grad():
        NativeSampler(tiny.policy(), 3)._check(DecodeBackend(slots=True, graph=True))

    assert events == ["begin", "end", "destroy", "compare"] * 2


@pytest.mark.skipif(tiny.ON_CPU, reason="It needs a GPU.")
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_on_a_gpu_rollouts_repeat_the_eager_tokens_and_leave_no_memory_behind(architecture):
    sampler, noise = NativeSampler(tiny.policy(architecture), 3), draw_noise(3, 12, [0])
    eager = NativeSampler(sampler.model, 3)
    eager.backend = lambda: DecodeBackend(slots=True)
    expected, reserved = [response.tokens for response in eager.sample(PROMPTS, noise, 1.0, [])], []

    for _ in range(6):
        assert [response.tokens for response in sampler.sample(PROMPTS, noise, 1.0, [])] == expected
        reserved.append(torch.cuda.memory_reserved())

    assert sampler.backend().graph and max(reserved[2:]) <= reserved[1]
