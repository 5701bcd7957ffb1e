"""Each causal architecture gives the plain model's results, or is refused by name."""

import pytest
import torch
from architectures import NAMES, plain_logits, tiny_model

from trl_tldr import load_policy, load_reward_model
from trl_tldr.errors import UserError
from trl_tldr.models.compute.forward import scores, token_logprobs
from trl_tldr.models.compute.support import require_supported
from trl_tldr.models.generation.native import NativeSampler
from trl_tldr.models.generation.sampler import draw_noise
from trl_tldr.models.sequences import Sequences

LONG = [11, 5, 23, 8, 42, 17, 9, 30, 6]
ROWS = Sequences.of([LONG, LONG, [7], [12, 40, 3]], [[4, 19, 25, 7, 13], [33, 2], [21, 14, 8], [5, 6, 28, 31, 9, 10]])
STEPS = 6
FAMILIES = (
    "llama llama4_text qwen2 qwen3 qwen2_moe qwen3_moe gemma2 gemma3_text gemma3 mistral mixtral phi3 olmo olmo2 "
)
FAMILIES = (FAMILIES + "olmo3 granite smollm3 lfm2 gpt2 gpt_neox gpt_oss deepseek_v3 mamba falcon cohere2").split()

ROPE = {"rope_theta": 100.0, "factor": 4.0}
SHORT = {"original_max_position_embeddings": 8}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
OPTIONS = {
    "llama3-rope": ("llama", {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | ROPE | SHORT),
    "linear-rope": ("llama", {"rope_type": "linear"} | ROPE),
    "yarn": ("qwen2", {"rope_type": "yarn"} | ROPE | SHORT),
    "dynamic-rope": ("llama", {"rope_type": "dynamic"} | ROPE),
    "longrope": ("phi3", LONGROPE),
}
OPTIONS = {label: (name, {"rope_parameters": rope}) for label, (name, rope) in OPTIONS.items()} | {
    "tied": ("llama", {"tie_word_embeddings": True, "attention_bias": True}),
    "one-key-head": ("llama", {"num_attention_heads": 2, "num_key_value_heads": 1}),
    "qwen-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 4, "layer_types": None, "max_window_layers": 2},
    ),
    "router-logits": ("mixtral", {"output_router_logits": True}),
    "soft-caps": ("gemma2", {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 2.0}),
    "multipliers": ("granite", {"logits_scaling": 4.0, "attention_multiplier": 0.1, "embedding_multiplier": 3.0}),
    "llama4-temperature": ("llama4_text", {"floor_scale": 4, "attn_scale": 1.0}),
    "nested-window": ("gemma3", {"text_config": {"final_logit_softcapping": 3.0}}),
    "alibi": ("falcon", {"alibi": True}),
    "no-cache": ("llama", {"use_cache": False}),
    "bert-as-decoder": ("bert", {"is_decoder": True}),
    "roberta-as-decoder": ("roberta", {"is_decoder": True}),
}


def built(name, **options):
    try:
        model = tiny_model(name, **options)
        plain_logits(model, LONG).sum().backward()
        model.zero_grad()
    except Exception as error:
        assert name not in FAMILIES and not options, error
        pytest.skip(f"transformers does not run {name} at a tiny size: {error!r:.100}")
    return model


def assert_near(ours, expected, what):
    assert (ours - expected).norm() <= 2e-3 * expected.norm(), f"{what} differ"


def gradient(model, loss):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, weights, materialize_grads=True)])


def check_logprobs(model):
    ours = token_logprobs(model, ROWS, ROWS.mask())[ROWS.mask()]
    rows = zip(ROWS.prompts, ROWS.completions, strict=True)
    plain = torch.cat([plain_logits(model, p + c).log_softmax(1)[len(p) - 1 : -1][range(len(c)), c] for p, c in rows])
    assert_near(ours - plain.mean(), plain - plain.mean(), "log-probabilities")
    assert_near(gradient(model, ours.sum()), gradient(model, plain.sum()), "gradients")


@torch.no_grad()
def check_samples(model):
    model.generation_config.update(repetition_penalty=3.0, suppress_tokens=[*range(2, 50)], min_new_tokens=3)
    greedy, drawn = (
        NativeSampler(model, 3).sample(ROWS.prompts, draw_noise(len(ROWS), STEPS, [0]), heat, ()) for heat in (0, 1)
    )
    for prompt, best, response in zip(ROWS.prompts, greedy, drawn, strict=True):
        logits = plain_logits(model, prompt + best.tokens)[len(prompt) - 1 : -1]
        assert (logits.amax(1) - logits[range(STEPS), best.tokens]).max() < 1e-4, "greedy samples differ"
        plain = plain_logits(model, prompt + response.tokens)[len(prompt) - 1 : -1].log_softmax(1)
        assert_near(torch.tensor(response.logprobs), plain[range(STEPS), response.tokens], "sampled log-probabilities")


@torch.no_grad()
def check_scores(model):
    """Through files, as a run makes a reward model of its SFT model and reads it back."""
    model.save_pretrained("policy")
    scorer = load_reward_model("policy", new_head=True)
    require_supported(scorer)
    scorer.save_pretrained("scorer")
    states = []
    with model.base_model.register_forward_hook(lambda *call: states.append(call[-1][0][0, -1])):  # noqa: SIM117
        with model.get_output_embeddings().register_forward_pre_hook(lambda _, given: states.append(given[0][0, -1])):
            rows = zip(ROWS.prompts, ROWS.completions, strict=True)
            last = [(states.clear(), plain_logits(model, p + c), states[0])[-1] for p, c in rows]
    assert_near(scores(load_reward_model("scorer"), ROWS), torch.stack(last) @ scorer.score.weight[0], "scores")
    assert_near(plain_logits(load_policy("policy"), LONG), plain_logits(model, LONG), "reloaded logits")


def check(name, **options):
    model = built(name, **options)
    try:
        require_supported(model)
        check_logprobs(model)
        check_scores(model)
    except UserError as refusal:
        assert name not in FAMILIES and not options and f"({model.config.model_type}) is not supported" in str(refusal)
        pytest.xfail(str(refusal))
    check_samples(model)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_architecture_is_right_or_refused_by_name(name):
    check(name)


@pytest.mark.parametrize("label", OPTIONS)
def test_the_options_of_real_checkpoints_are_followed(label):
    check(OPTIONS[label][0], **OPTIONS[label][1])


@pytest.mark.parametrize(
    ("label", "limit"), [("dynamic-rope", {"max_position_embeddings": 8}), ("longrope", SHORT)], ids=["dynamic", "long"]
)
def test_a_length_at_which_rope_depends_on_the_batch_is_refused(label, limit):
    model = tiny_model(OPTIONS[label][0], **OPTIONS[label][1] | limit)

    with pytest.raises(UserError, match="RoPE"):
        token_logprobs(model, ROWS, ROWS.mask())


def test_a_model_that_sees_later_tokens_is_refused_by_name():
    with pytest.raises(UserError, match=r"\(bert\) is not supported: a token's output depends on later tokens"):
        require_supported(tiny_model("bert"))
