"""Passes fit themselves to the memory, and none of that changes a result."""

import dataclasses
from types import SimpleNamespace

import pytest
import tiny
import torch
from tiny import assert_close

from trl_tldr import SFTConfig
from trl_tldr.models.compute import budget
from trl_tldr.models.compute.costs import AT_MOST, activation_bytes
from trl_tldr.models.compute.forward import in_passes, scores
from trl_tldr.models.compute.shapes import BackboneShape
from trl_tldr.models.generation import native
from trl_tldr.models.generation.sampler import draw_noise
from trl_tldr.models.inspection import backbone_of
from trl_tldr.models.sequences import Sequences

every_stage = pytest.mark.parametrize("stage", ["sft", "reward", "dpo", "ppo"])


def made(stage, **settings):
    return (tiny.scorer if stage == "reward" else tiny.policy)(num_hidden_layers=4, **settings)


def run(stage, model, **settings):
    recorder = tiny.Gradients()
    settings = {"max_steps": 2, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2} | settings
    trainer = tiny.trained(
        stage, model, settings=settings | ({"num_ppo_epochs": 2} if stage == "ppo" else {}), callbacks=[recorder]
    )
    logs = [tiny.untimed(line) for line in trainer.state.log_history[:-1]]
    return recorder.steps, logs


def assert_same(ours, expected):
    assert_close(ours[0], expected[0], atol=2e-5, rtol=1e-3)
    assert ours[1] == [pytest.approx(line, abs=1e-4, rel=1e-3) for line in expected[1]]


def run_out(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


def count_recomputed(model):
    """A list that grows whenever the first layer runs inside a backward pass."""
    calls = []
    first = backbone_of(model).layers[0].mlp
    first.register_forward_pre_hook(lambda *_: calls.extend([1] if torch._C._current_graph_task_id() >= 0 else []))
    return calls


@pytest.mark.long
@every_stage
def test_running_out_halfway_through_a_backward_pass_halves_the_passes_and_changes_nothing(stage, caplog):
    model = made(stage)

    def watch(_, inputs, output):
        if output.requires_grad and output.shape[1] > 35:  # by then the later layers have their gradients
            output.register_hook(run_out)

    backbone_of(model).layers[1].mlp.register_forward_hook(watch)

    assert_same(run(stage, model), run(stage, made(stage)))
    assert "a training pass now holds at most" in caplog.text and "now checkpointed" not in caplog.text


@pytest.mark.long
@every_stage
def test_when_no_pass_fits_activations_are_checkpointed_unless_that_is_off(stage, caplog):
    def failing_unless_recomputed():
        model = made(stage)
        recomputed, layer = count_recomputed(model), backbone_of(model).layers[0]

        def watch(_, __, output):
            if output.requires_grad and tiny.real_pass(output):
                before = len(recomputed)
                output.register_hook(lambda _: None if len(recomputed) > before else run_out())

        layer.mlp.dense_h_to_4h.register_forward_hook(
            lambda *args: watch(*args) if torch._C._current_graph_task_id() < 0 else None
        )
        return model

    assert_same(run(stage, failing_unless_recomputed()), run(stage, made(stage)))
    assert "now checkpointed" in caplog.text
    with pytest.raises(torch.OutOfMemoryError):
        run(stage, failing_unless_recomputed(), gradient_checkpointing=False)


@every_stage
@pytest.mark.parametrize(
    ("asked", "is_tight", "expected"),
    [(None, False, False), (None, True, True), (True, False, True), (False, True, False)],
)
def test_activations_are_checkpointed_only_if_asked_or_if_they_would_not_fit(
    stage, asked, is_tight, expected, monkeypatch
):
    model = made(stage)
    recomputed, sizes = count_recomputed(model), tiny.count_embedded_tokens(model)
    if is_tight:
        per_token = activation_bytes(BackboneShape.of(backbone_of(model)), 4, AT_MOST, checkpointing=True).total
        room = 30 * (per_token + 16 * tiny.VOCABULARY)
        monkeypatch.setattr(budget, "usable_bytes", lambda *_: room)

    run(stage, model, gradient_checkpointing=asked)

    assert bool(recomputed) == expected and (max(sizes) <= 35) == is_tight


@pytest.mark.parametrize("stage", ["sft", "reward", "dpo"])
def test_a_steps_micro_batches_share_a_pass(stage):
    model = made(stage)
    sizes = tiny.count_embedded_tokens(model)

    run(stage, model, per_device_train_batch_size=1, gradient_accumulation_steps=8)

    assert len(sizes) == 2


@pytest.mark.parametrize(("architecture", "experts"), [("llama", {}), ("mixtral", {"num_experts_per_tok": 4})])
def test_the_estimate_of_activations_is_a_little_above_what_a_pass_keeps(architecture, experts):
    model, kept = (
        tiny.scorer(architecture, hidden_size=64, intermediate_size=176, num_hidden_layers=8, **experts).train(),
        {},
    )
    sequences, weights = Sequences.of([[2] * 99], [[3]]), {weight.data_ptr() for weight in model.parameters()}
    scores(model, sequences)

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        scores(model, sequences)

    measured = sum(size for place, size in kept.items() if place not in weights) / 100
    assert 1 < activation_bytes(BackboneShape.of(model.model), 4, AT_MOST, checkpointing=False).total / measured < 2


def test_the_budget_counts_whole_logits_and_the_casts_of_frozen_weights(monkeypatch):
    monkeypatch.setattr(budget, "free_bytes", lambda _: 20 * 2**30)
    plain, scaled = (tiny.policy("granite", vocab_size=50_000, logits_scaling=scale) for scale in (1.0, 3.0))

    assert 16 * 50_000 * budget.tokens_that_fit([scaled]) < 20 * 2**30 < 16 * 50_000 * budget.tokens_that_fit([plain])
    with torch.autocast(tiny.DEVICE.type, torch.bfloat16):
        checkpointed, kept = (
            budget.usable_bytes([plain.requires_grad_(False)], True, keeps) for keeps in (False, True)
        )
    assert checkpointed - kept == 2 * plain.num_parameters()


def test_checkpointing_if_needed_survives_a_copy_and_yields_to_a_choice():
    args = SFTConfig(**tiny.QUIET)
    assert dataclasses.replace(args, seed=1).checkpoints_only_if_needed
    assert dataclasses.replace(args, gradient_checkpointing=False).gradient_checkpointing is False

    args.gradient_checkpointing = True

    assert not args.checkpoints_only_if_needed


@pytest.mark.parametrize("stage", ["dpo", "ppo"])
@pytest.mark.skipif(not tiny.ON_CPU, reason="A GPU does turn autocast on.")
def test_fp16_gives_the_gradient_of_fp32_where_it_turns_no_autocast_on(stage):
    def first_gradient(fp16):
        recorder = tiny.Gradients()
        tiny.trained(stage, settings={"fp16": fp16, "max_steps": 1}, callbacks=[recorder])
        return recorder.steps[0]

    expected = first_gradient(fp16=False)

    assert any(gradient.any() for gradient in expected.values())
    assert_close(first_gradient(fp16=True), expected)


def test_a_reward_model_without_a_config_is_held_in_bf16_too():
    class Body(torch.nn.Sequential):
        def forward(self, input_ids, **_):
            return SimpleNamespace(last_hidden_state=super().forward(input_ids))

    scorer = torch.nn.ModuleDict(
        {"body": Body(torch.nn.Embedding(24, 4), torch.nn.Linear(4, 4)), "score": torch.nn.Linear(4, 1)}
    )
    scorer.base_model_prefix = "body"

    trainer = tiny.trained(
        "ppo", settings={"bf16": True, "max_steps": 1}, reward_model=scorer, value_model=tiny.scorer()
    )

    assert trainer.reward_model.body[1].weight.dtype == torch.bfloat16


def test_a_model_that_has_trained_in_bf16_still_samples_in_slots(caplog):
    tiny.sample(
        tiny.trained("sft", settings={"bf16": True, "max_steps": 1}).model, [(2, 3)], draw_noise(1, 3, [0]), 1.0, [], 1
    )

    assert "failed its check" not in caplog.text


def test_scoring_goes_on_where_it_ran_out():
    model, seen = tiny.scorer().eval(), []
    sequences = Sequences.of([[token] * 9 for token in range(2, 14)], [[3]] * 12)

    def failing(part):
        if len(seen) == 1 and len(part) > 2:
            run_out()
        seen.append(len(part))
        return scores(model, part)

    assert_close(
        in_passes(failing, model, sequences, 40), in_passes(lambda part: scores(model, part), model, sequences)
    )
    assert seen == [4, 2, 2, 2, 2]


def test_a_cache_that_does_not_fit_is_halved_for_good(monkeypatch, caplog):
    model, prompts, noise, make = (
        tiny.policy(),
        [(token,) * 6 for token in range(2, 10)],
        draw_noise(8, 4, [0]),
        native.new_cache,
    )
    expected, tried = tiny.sample(model, prompts, noise, 1.0, [], 8), []

    def limited(calls, extent, *rest):
        tried.append(extent.tokens)
        return run_out() if extent.tokens > 25 else make(calls, extent, *rest)

    monkeypatch.setattr(native, "new_cache", limited)

    assert [tiny.sample(model, prompts, noise, 1.0, [], 8) for _ in range(2)] == [expected] * 2
    assert tried == [80, 40, 20, 20] and "the KV cache now holds at most 20 tokens" in caplog.text


@pytest.mark.parametrize("stage", ["dpo", "ppo"])
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_frozen_models_are_held_as_they_compute_and_the_callers_stay_as_they_were(stage, architecture):
    given = {"ref_model": tiny.policy(architecture)} | (
        {"reward_model": tiny.scorer(architecture)} if stage == "ppo" else {}
    )

    trainer = tiny.trained(stage, tiny.policy(architecture), settings={"bf16": True, "max_steps": 1}, **given)

    for name, model in given.items():
        matrices = [
            weight
            for key, weight in getattr(trainer, name).named_parameters()
            if weight.dim() == 2 and (".layers." in key or ".h." in key)
        ]
        assert {weight.dtype for weight in matrices} == {torch.bfloat16}
        assert {weight.dtype for weight in model.parameters()} == {torch.float32}
        assert getattr(trainer, name)(torch.tensor([[2, 3]], device=tiny.DEVICE)).logits.isfinite().all()
    assert tiny.logged(trainer, "objective/kl" if stage == "ppo" else "rewards/margins") == [0]


@every_stage
def test_the_log_has_speed_phases_and_memory(stage):
    line = tiny.trained(stage, settings={"max_steps": 2}).state.log_history[1]

    shares = {name.removeprefix("time/"): share for name, share in line.items() if name.startswith("time/")}
    assert shares.keys() == {"update", "other", *(("sample", "score") if stage == "ppo" else ())}
    assert min(shares.values()) > 0 and sum(shares.values()) == pytest.approx(1)
    assert line["speed/tokens_per_second"] > 0 and line["speed/tflops"] > 0 and line["memory/peak_gib"] > 0
