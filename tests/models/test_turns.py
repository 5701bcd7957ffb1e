"""Responses of several turns, against a loop without a cache."""

import random
from concurrent.futures import Future

import pytest
import tiny
import torch
from tiny import EOS, assert_close

from trl_tldr.models.compute import layout as layouts
from trl_tldr.models.compute.costs import DONE
from trl_tldr.models.generation import decoder, pausing
from trl_tldr.models.generation.filters import Filters
from trl_tldr.models.generation.native import NativeSampler
from trl_tldr.models.generation.sampler import Response, draw_noise
from trl_tldr.models.generation.turns import turn_by_turn

PROMPTS = [(7, 8, 9, *tiny.tokens(random.Random(seed), 1, 6)) for seed in (0, 0, 0, 1, 2, 2, 3, 3)]
LIMIT = 24


def reply_to(entry, response):
    """None after the third turn, and for a response without room."""
    reply = tuple(tiny.tokens(random.Random(repr((entry, response))), 1, 5))
    return reply if response[-1] == EOS and response.count(EOS) < 3 and len(response + reply) < LIMIT else None


class Replying:
    has_begun = False

    def __init__(self):
        self.asked, self.ended = {}, []

    def ask(self, entry, response):
        self.asked[entry] = reply_to(entry, response)
        if self.asked[entry] is None and entry % 2:  # the others find out only from the reply
            self.ended.append(entry)
            return None
        future = Future()
        future.set_result(None)
        return future

    def reply(self, entry):
        self.ended += [] if self.asked[entry] else [entry]
        return self.asked[entry] or ()


def noise_of(seed=0):
    noise = draw_noise(len(PROMPTS), LIMIT, [seed])
    return noise.masked_fill(draw_noise(len(PROMPTS), LIMIT, [seed, 1]) < 0.2, 0.0)  # which draws EOS


@torch.no_grad()
def alone(model, entry, noise, penalty=1.0):
    tokens, logprobs = (), []
    while len(tokens) < LIMIT:
        text = [*PROMPTS[entry], *tokens]
        logits = model(torch.tensor([text]), use_cache=False).logits[0, -1].cpu()
        lowered = logits.clone()
        lowered[text] = torch.where(logits[text] < 0, logits[text] * penalty, logits[text] / penalty)
        tokens += (int((lowered.softmax(0).cumsum(0) <= noise[entry, len(tokens)]).sum()),)
        logprobs.append(logits.log_softmax(0)[tokens[-1]].item())
        if tokens[-1] == EOS:
            if (reply := reply_to(entry, tokens)) is None:
                break
            tokens, logprobs = tokens + reply, logprobs + [0.0] * len(reply)
    return Response(tokens, tuple(logprobs))


def assert_as_alone(responses, model, noise, penalty=1.0):
    expected = [alone(model, entry, noise, penalty) for entry in range(len(PROMPTS))]
    assert [one.tokens for one in responses] == [one.tokens for one in expected]
    assert_close([one.logprobs for one in responses], [one.logprobs for one in expected], atol=1e-4, rtol=0)
    assert max(one.tokens.count(EOS) for one in responses) == 3


@pytest.mark.parametrize(("batch_size", "steps_per_look", "max_tokens"), [(8, 1, None), (3, 3, 8)])
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        *((name, {}) for name in (*tiny.ARCHITECTURES, "bloom")),
        ("mistral", {"sliding_window": 4, "num_key_value_heads": 1}),
        ("gemma2", {"sliding_window": 3, "head_dim": 8, "attn_logit_softcapping": 0.5, "attn_implementation": "eager"}),
    ],
)
def test_each_response_is_that_of_its_prompt_alone(
    architecture, settings, batch_size, steps_per_look, max_tokens, monkeypatch, caplog
):
    monkeypatch.setattr(decoder, "CPU_STEPS_PER_LOOK", steps_per_look)
    monkeypatch.setattr(layouts, "LEAST_OPENING", 2)
    model, noise = tiny.policy(architecture, **settings).eval(), noise_of(batch_size)

    with caplog.at_level("INFO", "trl_tldr"):
        responses = NativeSampler(model, batch_size, max_tokens).sample(PROMPTS, noise, 1.0, [EOS], None, Replying())

    assert_as_alone(responses, model, noise)
    assert ("reads the earlier ones again" in caplog.text) == (architecture == "bloom")


def test_a_repetition_penalty_counts_the_replies_too():
    model, noise = tiny.policy().eval(), noise_of()
    sampler = NativeSampler(model, 8, filters=Filters(repetition_penalty=3.0))

    assert_as_alone(sampler.sample(PROMPTS, noise, 1.0, [EOS], None, Replying()), model, noise, 3.0)


def test_a_later_turn_computes_nothing_again(monkeypatch):
    monkeypatch.setattr(layouts, "LEAST_OPENING", 99)
    sampler, noise = NativeSampler(tiny.policy().eval(), 1), noise_of()
    sampler.sample(PROMPTS[:1], noise[:1], 1.0, [EOS], None, Replying())  # which checks the fast paths
    before = DONE.tokens

    responses = sampler.sample(PROMPTS, noise, 1.0, [EOS], None, Replying())

    if tiny.ON_CPU:  # a GPU takes a few steps before it looks
        assert DONE.tokens - before == sum(map(len, set(PROMPTS))) + sum(len(one.tokens) - 1 for one in responses)
    assert sum(one.tokens.count(EOS) for one in responses) > len(PROMPTS)


def test_the_others_finish_while_one_waits(monkeypatch):
    monkeypatch.setattr(pausing, "PATIENCE_SECONDS", 0.0)
    model, noise, slow = tiny.policy().eval(), noise_of(), Future()
    noise[0, 0] = 0.0

    class OneIsSlow(Replying):
        def ask(self, entry, response):
            future = super().ask(entry, response)
            return slow if entry == 0 else future

    def progress(_):
        if len(replier.ended) == len(PROMPTS) - 1:
            slow.set_result(None)

    replier = OneIsSlow()
    responses = NativeSampler(model, 4).sample(PROMPTS, noise, 1.0, [EOS], progress, replier)

    assert replier.ended[-1] == 0
    assert_as_alone(responses, model, noise)


def test_turn_by_turn_stays_within_the_models_positions_and_keeps_processes_in_step():
    positions, noise, counts = max(map(len, PROMPTS)) + LIMIT, noise_of(), []
    model = tiny.policy("gpt2", n_positions=positions).eval()

    def sample(prompts, own_noise):
        counts.append(len(prompts))
        return NativeSampler(model, 8).sample(prompts, own_noise, 1.0, [EOS])

    def with_a_busier_process(own):
        return own if len(counts) > 12 else max(own, len(PROMPTS))

    responses = turn_by_turn(sample, PROMPTS, noise, [EOS], Replying(), positions, with_a_busier_process)

    assert_as_alone(responses, model, noise)
    assert counts[:13] == [len(PROMPTS)] * 13
