import random

import pytest
import tiny
import torch

from trl_tldr.models.generation import sampling
from trl_tldr.models.generation.sampling import draw_noise, pick_tokens, sample

PROMPTS = [tuple(tiny.tokens(random.Random(seed), 1, 9)) for seed in (0, 0, 0, 1, 2, 2, 3, 3, 3, 3)]


def sample_alone(model, prompt, noise, temperature):
    """Without a cache, a batch or padding."""
    response = []
    for number in noise:
        logits = model(torch.tensor([[*prompt, *response]]), use_cache=False).logits[0, -1]
        response.append(int(((logits / temperature).softmax(0).cumsum(0) <= number).sum()))
        if response[-1] == tiny.EOS:
            break
    return tuple(response)


@pytest.mark.parametrize("batch_size", [1, 3, 10])
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [*((name, {}) for name in tiny.ARCHITECTURES), ("mistral", {"sliding_window": 4}), ("bloom", {}), ("mamba", {})],
)
def test_responses_are_those_of_each_prompt_run_alone(architecture, settings, batch_size):
    model, noise = tiny.policy(architecture, **settings).eval(), draw_noise(len(PROMPTS), 8, [3])
    noise[0, 0] = noise[5, 3] = 0.0  # EOS is the first token, so these rows end early

    responses = sample(model, PROMPTS, noise, 1.3, [tiny.EOS], batch_size)

    assert responses == [sample_alone(model, *row, 1.3) for row in zip(PROMPTS, noise, strict=True)]
    assert len(responses[0]) == 1 and max(map(len, responses)) == 8


@pytest.mark.parametrize("steps_per_look", [1, 3])
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("llama", {"num_key_value_heads": 1}), ("granite", {"logits_scaling": 3.0}), ("roberta", {"is_decoder": True})],
)
@pytest.mark.parametrize("seed", range(3))
def test_responses_do_not_depend_on_passes_or_on_when_rows_leave(
    seed, architecture, settings, steps_per_look, layout, monkeypatch
):
    monkeypatch.setattr(sampling, "CPU_STEPS_PER_LOOK", steps_per_look)
    model, noise = tiny.policy(architecture, **settings).eval(), draw_noise(len(PROMPTS), 8, [seed])
    if architecture == "roberta":  # left to itself, it gives a sampled pad token no position
        model.get_output_embeddings().bias.data[tiny.PAD] = -99
    noise[draw_noise(len(PROMPTS), 8, [seed, 1]) < 0.25] = 0.0

    responses = sample(model, PROMPTS, noise, 1.3, [tiny.EOS], 10, max_tokens=16)

    assert responses == [sample_alone(model, *row, 1.3) for row in zip(PROMPTS, noise, strict=True)]


def test_prompts_are_read_without_padding_in_passes_under_the_cap():
    model, prompts = tiny.policy(), [(2,) * 9, (3,) * 7, (4,) * 3, (5,)]
    embedded = tiny.count_embedded_tokens(model)

    sample(model, prompts, torch.rand(4, 1), 1.0, [], 4, max_tokens=10)

    assert embedded == [9 + 1, 7 + 3]


def test_a_cpu_grows_only_as_many_responses_as_fit_its_cache(monkeypatch):
    monkeypatch.setattr(sampling, "CPU_CACHE_TOKENS", 27)
    model, prompts = tiny.policy(), [(2,) * 5, (3,) * 6, (3,) * 6, (4,) * 7, (5,) * 30]
    embedded = tiny.count_embedded_tokens(model)

    sample(model, prompts, torch.rand(5, 1), 1.0, [], 64)

    assert embedded == [5 + 6 + 7, 30]  # 3 rows, each with room for 7 tokens and 2 responses


def test_tokens_follow_the_tempered_distribution_whatever_the_checkpoint_says():
    model, prompt = tiny.policy(), (4, 5, 4)
    model.generation_config.update(do_sample=True, top_k=1, repetition_penalty=5.0)
    evenly_spaced = (torch.arange(2000)[:, None] + 0.5) / 2000

    responses = sample(model, [prompt] * 2000, evenly_spaced, 0.7, [], 2000)

    shares = torch.tensor(responses)[:, 0].bincount(minlength=tiny.VOCABULARY) / 2000
    expected = (model(torch.tensor([prompt])).logits[0, -1] / 0.7).softmax(0)
    torch.testing.assert_close(shares, expected, atol=1e-3, rtol=0)


def test_temperature_zero_is_greedy_at_both_ends_of_the_noise():
    logits = torch.tensor([[1.0, 3.0, 2.0]] * 2)

    assert pick_tokens(logits, torch.tensor([0.0, 1 - 2**-24]), 0.0).tolist() == [1, 1]


def test_a_prompt_is_prefilled_once_and_finished_rows_leave_the_batch():
    model, noise = tiny.policy().train(), torch.full((4, 3), 0.9)
    model.gradient_checkpointing_enable()
    noise[0, 0] = noise[1, 1] = 0.0
    embedded = tiny.count_embedded_tokens(model)

    sample(model, [tuple(range(2, 12))] * 4, noise, 1.0, [tiny.EOS], 4)

    assert embedded == [10, 3, 2]
    assert model.training
