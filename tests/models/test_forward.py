"""The shared-prompt pass against transformers' own forward on a plain padded batch."""

import random

import pytest
import tiny
import torch
from peft import LoraConfig, get_peft_model
from tiny import assert_close

from trl_tldr.models.compute import head
from trl_tldr.models.compute.blocks import by_blocks
from trl_tldr.models.compute.forward import scores, token_logprobs, token_stats, token_values
from trl_tldr.models.compute.layout import lay_out
from trl_tldr.models.compute.passes import both_sides, plan_passes
from trl_tldr.models.compute.routes import kernel_for, why_not_packed
from trl_tldr.models.inspection import disable_dropout
from trl_tldr.models.sequences import Sequences, pad_right, split_pairs


def groups(seed=0, sizes=(3, 1, 2)):
    generator = random.Random(seed)
    entries = [(prompt, tiny.tokens(generator, 1, 6)) for n in sizes for prompt in [tiny.tokens(generator, 3, 9)] * n]
    entries.append(entries[0])
    generator.shuffle(entries)
    return Sequences.of(*zip(*entries, strict=True))


def padded(sequences):
    rows = [prompt + completion for prompt, completion in zip(sequences.prompts, sequences.completions, strict=True)]
    ids, mask = pad_right(rows, fill=tiny.PAD), pad_right([[1] * len(row) for row in rows])
    return {"input_ids": ids.to(tiny.DEVICE), "attention_mask": mask.to(tiny.DEVICE)}


def plain_logits(model, sequences):
    logits = model(**padded(sequences), use_cache=False).logits
    spans = zip(logits, sequences.prompts, sequences.completions, strict=True)
    return torch.cat([row[len(prompt) - 1 :][: len(completion)] for row, prompt, completion in spans])


def plain_logprobs(model, sequences, temperature=1.0):
    targets = torch.tensor([token for completion in sequences.completions for token in completion])
    logits = plain_logits(model, sequences) / temperature
    return torch.distributions.Categorical(logits=logits).log_prob(targets.to(tiny.DEVICE))


def outputs_and_gradients(model, outputs):
    model.zero_grad()
    (outputs.cpu() * torch.linspace(-1, 2, len(outputs))).sum().backward()
    return outputs.detach(), {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def assert_same(model, ours, plain):
    assert_close(outputs_and_gradients(model, ours), outputs_and_gradients(model, plain), atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("checkpointing", [None, "non-reentrant", "reentrant"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_outputs_and_gradients_equal_the_padded_pass(architecture, attention, checkpointing, layout):
    policy, scorer, sequences = tiny.policy(architecture), tiny.scorer(architecture), groups()
    for model in (policy, scorer):
        model.set_attn_implementation(attention)
        assert (kernel_for(model.train()) is by_blocks) == (layout == "packed")
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    mask = sequences.mask()

    assert_same(policy, token_logprobs(policy, sequences, mask, 0.7)[mask], plain_logprobs(policy, sequences, 0.7))
    assert_same(scorer, scores(scorer, sequences), scorer(**padded(sequences)).logits[:, 0])


@pytest.mark.parametrize("seed", range(10))
def test_values_are_those_of_each_prefix_run_alone(seed, layout):
    scorer, sequences = tiny.scorer("gpt2").eval(), groups(seed, sizes=(2, 1))

    values = token_values(scorer, sequences, multiple_of=8)

    for row, prompt, completion in zip(values, sequences.prompts, sequences.completions, strict=True):
        alone = [scorer(torch.tensor([prompt + completion[:t]])).logits[0, 0] for t in range(len(row))]
        assert_close(row, torch.stack(alone), atol=1e-5, rtol=1e-4)


def test_logged_figures_equal_the_padded_pass():
    model, sequences = tiny.policy(), groups()
    mask, logits = sequences.mask(), plain_logits(model, sequences)

    stats = token_stats(model, sequences, mask)

    assert_close(stats.entropy[mask], torch.distributions.Categorical(logits=logits).entropy())
    assert_close(stats.mean_logit[mask], logits.mean(1))
    assert_close(stats.is_top1[mask].bool(), logits.argmax(1).cpu() == pad_right(sequences.completions)[mask])
    assert all((figure[~mask] == 0).all() for figure in stats)


def test_prompt_and_repeated_completion_are_computed_once_and_only_where_they_are_read(monkeypatch):
    model, sequences = tiny.policy(), Sequences.of([range(2, 22)] * 3, [[5, 6], [7, 8, 9], [5, 6]])
    token_logprobs(model, sequences, sequences.mask())
    embedded, last_mlp, in_head, block = tiny.count_embedded_tokens(model), [], [], head._block
    model.gpt_neox.layers[-1].mlp.act.register_forward_hook(lambda _, __, out: last_mlp.append(out.shape[1]))
    monkeypatch.setattr(head, "_block", lambda states, *rest: in_head.append(len(states)) or block(states, *rest))

    token_logprobs(model, sequences, sequences.mask())

    assert (embedded, last_mlp, in_head) == ([20 + 2 + 3], [1 + 1 + 2], [2 + 3])


@pytest.mark.parametrize("kept_blocks", [0, 2, 99])
@pytest.mark.parametrize("architecture", ["gpt2", "phi"])  # a tied head, and one with a bias
def test_head_in_blocks_is_exact_and_keeps_a_bounded_share_of_the_logits(architecture, kept_blocks, monkeypatch):
    monkeypatch.setattr(head, "BLOCK_ELEMENTS" if tiny.ON_CPU else "GPU_BLOCK_ELEMENTS", 3 * 50)
    monkeypatch.setattr(head, "KEPT_ELEMENTS", kept_blocks * 3 * 50)
    for name, size in {"FEW_TOKENS": 2, "WEIGHT_SLICE_ELEMENTS": 7 * 16, "LOGIT_SLICE_ELEMENTS": 2 * 50}.items():
        monkeypatch.setattr(head, name, size)
    model, sequences, saved = tiny.policy(architecture, vocab_size=50), groups(sizes=(3, 4, 2)), []
    mask = sequences.mask()
    token_logprobs(model, sequences, mask)  # the first pass checks the head

    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        ours = token_logprobs(model, sequences, mask, 0.7)[mask]

    assert_same(model, ours, plain_logprobs(model, sequences, 0.7))
    kept = [shape[0] for shape in saved if shape[1:] == (50,) and shape != (16, 50)]  # not the weight
    assert kept == [3] * kept_blocks if kept_blocks < 99 else len(kept) > 5


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_gradients_accumulate_as_in_the_padded_pass_and_stay_dense(architecture):
    passes = [groups(0), groups(1), Sequences.of([[2, tiny.PAD]], [[3]])]  # Llama does not train its pad's row

    def accumulated(logprobs):
        model = tiny.policy(architecture)
        for sequences in passes:
            logprobs(model, sequences).sum().backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    ours = accumulated(lambda model, sequences: token_logprobs(model, sequences, sequences.mask()))

    assert_close(ours, accumulated(plain_logprobs), atol=1e-4, rtol=1e-4)


def test_the_head_adds_to_an_existing_gradient_only_where_autograd_would():
    model, sequences, seen = tiny.policy(), groups(), []
    weight = model.get_output_embeddings().weight

    def loss():
        return token_logprobs(model, sequences, sequences.mask()).sum()

    (expected,) = torch.autograd.grad(plain_logprobs(model, sequences).sum(), weight)
    weight.grad = torch.zeros_like(weight)

    assert_close(torch.autograd.grad(loss(), weight)[0], expected)
    loss().backward(inputs=[model.gpt_neox.final_layer_norm.weight])
    assert not weight.grad.any()
    with weight.register_hook(seen.append):
        loss().backward()
    with weight.register_post_accumulate_grad_hook(lambda _: seen.append(weight.grad / 2)):
        loss().backward()
    assert_close(seen, [expected, expected])


@pytest.mark.parametrize("few_tokens", [2, 99])
def test_under_autocast_gradients_are_near_those_of_the_padded_pass(few_tokens, layout, monkeypatch):
    monkeypatch.setattr(head, "FEW_TOKENS", few_tokens)
    model, sequences = tiny.policy("llama"), groups()
    mask = sequences.mask()

    with torch.autocast(tiny.DEVICE.type, torch.bfloat16):
        ours = token_logprobs(model, sequences, mask)[mask]

    _, gradients = outputs_and_gradients(model, ours)
    _, expected = outputs_and_gradients(model, plain_logprobs(model, sequences))
    assert all((gradients[name] - plain).norm() < 0.15 * plain.norm() for name, plain in expected.items())


OTHER_ARCHITECTURES = [
    ("qwen2", {}, None),
    ("phi", {}, None),
    ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 16}, None),
    ("granite", {"logits_scaling": 3.0}, None),
    ("cohere", {"logit_scale": 0.5}, None),
    ("mixtral", {"num_local_experts": 3}, None),
    ("mistral", {"sliding_window": 3}, None),
    ("qwen3", {"head_dim": 8, "num_key_value_heads": 1}, None),
    ("qwen2", {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1}, None),
    ("gemma3_text", {"sliding_window": 3, "head_dim": 8, "layer_types": ["sliding_attention", "full_attention"]}, None),
    (
        "gemma2",
        {"sliding_window": 3, "head_dim": 8, "attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
        None,
    ),
    ("llama", {"sliding_window": 300}, "sliding window"),  # a setting that Llama's attention is never told of
    ("gpt_oss", {"num_local_experts": 4, "head_dim": 8}, "sinks"),
    ("gemma2", {"sliding_window": 3, "head_dim": 8, "final_logit_softcapping": 1.0}, None),
    ("roberta", {"is_decoder": True}, "positions"),
    ("bloom", {}, "ALiBi"),
    ("mamba", {"state_size": 4}, "recurrent"),
]


@pytest.mark.parametrize(("architecture", "settings", "reason"), OTHER_ARCHITECTURES)
def test_other_architectures_are_exact_and_one_line_says_why_any_cannot_share(architecture, settings, reason, caplog):
    model, sequences = tiny.policy(architecture, **settings).eval(), groups()
    mask = sequences.mask()

    for _ in range(2):
        assert_same(model, token_logprobs(model, sequences, mask)[mask], plain_logprobs(model, sequences))

    lines = [record.message for record in caplog.records if record.name.startswith("trl_tldr")]
    assert [reason in line for line in lines] == ([] if reason is None else [True])


def test_adapters_get_the_gradients_of_the_padded_pass():
    lora = LoraConfig(r=2, init_lora_weights=False, target_modules="all-linear", modules_to_save=["lm_head"])
    model, sequences = get_peft_model(tiny.policy("llama"), lora), groups()
    mask = sequences.mask()

    assert_same(model, token_logprobs(model, sequences, mask)[mask], plain_logprobs(model, sequences))


def test_dropout_prevents_sharing_until_it_is_disabled_even_where_its_rate_is_a_plain_number():
    model, ids = tiny.policy("llama", attention_dropout=0.5).train(), torch.tensor([[2, 3, 4, 5]])
    assert "dropout" in why_not_packed(model)
    assert not torch.equal(model(ids).logits, model(ids).logits)

    disable_dropout(model)

    assert why_not_packed(model) is None
    assert torch.equal(model(ids).logits, model(ids).logits)


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_passes_hold_every_entry_once_and_keep_to_the_caps(seed, pack, paired):
    generator = random.Random(seed)
    sequences, cap = groups(seed, [generator.randint(1, 12) for _ in range(6)]), generator.randint(10, 120)
    count, most = len(sequences), generator.choice([1, 3, 8, 99])
    if paired:
        sequences += Sequences.of(sequences.prompts, [tiny.tokens(generator, 1, 6) for _ in range(count)])

    passes = plan_passes(sequences, cap, paired, pack_to=999 if pack else None, max_entries=most)

    assert sorted(entry for entries in passes for entry in entries) == list(range(count))
    for entries in passes:
        part = sequences.select(both_sides(entries, count) if paired else entries)
        size = lay_out(part, by_blocks if pack else None, torch.device("cpu")).inputs["input_ids"].numel()
        assert (size <= cap or len(entries) == 1) and len(entries) <= most


def test_packed_passes_are_filled_up_and_a_large_group_stays_whole():
    sequences = Sequences.of([[2] * 69, [3] * 59, [4] * 39, [5] * 29, [6] * 150, [6] * 150], [[7]] * 5 + [[8]])

    assert plan_passes(sequences, 200, pack_to=100) == [[4, 5], [0, 3], [1, 2]]


def test_a_prompt_that_would_need_much_padding_opens_a_new_pass():
    sequences = Sequences.of([[2] * 10, [3] * 50, [4] * 48], [[5]] * 3)

    assert plan_passes(sequences, 999, max_padding=5) == [[1, 2], [0]]


def test_pairs_of_one_post_get_one_prompt_though_their_summaries_open_alike():
    post, other = tuple(range(100, 130)), (100, 101, *range(200, 228))
    chosen = [(*post, 1, 2, 0), (*post, 3, 0), (*other, 1, 0)]
    rejected = [(*post, 1, 4, 0), (*post, 5, 0), (*other, 1, 0)]

    sequences = split_pairs(chosen, rejected)

    assert sequences.prompts == [post, post, (*other, 1)] * 2
    assert [p + c for p, c in zip(sequences.prompts, sequences.completions, strict=True)] == chosen + rejected


def test_an_empty_prompt_is_refused():
    with pytest.raises(ValueError, match="prompt has no tokens"):
        Sequences.of([[]], [[3]])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("architecture", "settings"), [("gpt2", {}), ("mistral", {"sliding_window": 70, "num_key_value_heads": 1})]
)
def test_a_long_opening_that_all_prompts_share_is_computed_once(architecture, settings, seed):
    model, own = tiny.policy(architecture, **settings), groups(seed, sizes=(1, 3, 1, 1, 2))
    opening = tuple(tiny.tokens(random.Random(seed), 66, 66))
    sequences = Sequences([opening + prompt for prompt in own.prompts], own.completions)

    ours = token_logprobs(model, sequences, sequences.mask())[sequences.mask()]

    assert_same(model, ours, plain_logprobs(model, sequences))
    distinct = {*own.prompts}, {*zip(own.prompts, own.completions, strict=True)}
    tokens = len(opening) + sum(map(len, distinct[0])) + sum(len(completion) for _, completion in distinct[1])
    assert lay_out(sequences, by_blocks, tiny.DEVICE).inputs["input_ids"].shape[1] == tokens
    assert (
        len(plan_passes(sequences, tokens, pack_to=tokens)) == 1 < len(plan_passes(sequences, tokens - 1, pack_to=999))
    )
