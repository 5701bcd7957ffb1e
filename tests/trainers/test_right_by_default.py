"""What a user gets who changes no setting."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from ppo_helpers import ppo, same_weights
from tiny import assert_close
from transformers import AutoModelForSequenceClassification

from trl_tldr import Backbone, DPOConfig, load_policy, load_reward_model
from trl_tldr.cli import main
from trl_tldr.errors import UserError
from trl_tldr.models.compute.forward import scores
from trl_tldr.models.sequences import Sequences
from trl_tldr.rewards.reading import Reader
from trl_tldr.rewards.scorers import ModelReward, is_centred
from trl_tldr.rollouts.scoring import Scoring
from trl_tldr.trainers.ppo.watch import flat_rewards_in, follow_flat_rewards

TWO = {"per_device_train_batch_size": 2}
HALVES = [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("stage", ["sft", "reward", "dpo", "ppo"])
def test_a_model_in_half_precision_learns_as_in_fp32_and_its_reference_stays_narrow(stage, dtype):
    def train(loaded):
        model = (tiny.scorer if stage == "reward" else tiny.policy)().to(dtype).to(loaded)
        frozen = {"ref_model": tiny.policy().to(dtype).to(loaded)} if stage == "dpo" else {}
        return tiny.trained(
            stage, model, settings={"max_steps": 3, "learning_rate": 5e-5, "adam_epsilon": 1e-4}, **frozen
        )

    narrow, wide = train(dtype), train(torch.float32)

    assert_close(tiny.weights(narrow.model), tiny.weights(wide.model), atol=2e-6, rtol=0)
    if stage in ("dpo", "ppo"):
        assert {weight.dtype for weight in narrow.ref_model.parameters()} == {dtype}


@pytest.mark.parametrize("stage", ["sft", "reward", "ppo"])
@pytest.mark.parametrize("checkpointing", [False, True])
def test_of_a_partly_frozen_model_only_what_trains_is_widened(stage, checkpointing):
    model = (tiny.scorer if stage == "reward" else tiny.policy)("llama").bfloat16()
    for part in (model.model.embed_tokens, model.model.layers[0]):
        part.requires_grad_(False)
    before = tiny.weights(model)

    tiny.trained(
        stage, model, settings={"max_steps": 2, "learning_rate": 1e-5, "gradient_checkpointing": checkpointing}
    )

    assert all(w.dtype == (torch.float32 if w.requires_grad else torch.bfloat16) for w in model.parameters())
    name = "model.layers.1.mlp.up_proj.weight"
    assert (tiny.weights(model)[name] != before[name]).float().mean() > 0.9


@pytest.mark.parametrize("given", ["folder", "object"])
@pytest.mark.parametrize("recorded", [{}, {"score_skips_token_id": None}], ids=["from-elsewhere", "trained-at-eos"])
def test_a_reward_model_that_pads_with_eos_gives_transformers_score(given, recorded, answer_with, rollouts):
    tiny.scorer(pad_token_id=tiny.EOS, **recorded).save_pretrained("reward")
    tiny.tokenizer().save_pretrained("reward")
    plain = AutoModelForSequenceClassification.from_pretrained("reward", pad_token_id=None if recorded else tiny.EOS)
    answer_with([7, 0], [7, 0])

    ppo(TWO, dataset=[[4, 5]], reward_model="reward" if given == "folder" else load_reward_model("reward"))

    assert rollouts[0].scores[0].item() == pytest.approx(plain(torch.tensor([[4, 5, 7, 0]])).logits.item(), abs=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("stage", ["sft", "ppo"])
def test_a_resume_goes_on_with_the_latest_run_and_the_earlier_ones_checkpoints_are_kept(stage):
    saving = {"save_strategy": "steps", "save_steps": 1, "lr_scheduler_type": "constant", "learning_rate": 1e-2}
    tiny.trained(stage, tiny.policy(seed=7), settings=saving | {"max_steps": 6})
    earlier = Path("out/checkpoint-2/model.safetensors").read_bytes()
    tiny.trained(stage, settings=saving | {"max_steps": 2, "save_total_limit": 1})

    resumed = tiny.trainer(stage, settings=saving | {"max_steps": 3})
    resumed.train(resume_from_checkpoint=True)

    assert same_weights(resumed, tiny.trained(stage, settings=saving | {"max_steps": 3, "output_dir": "unbroken"}))
    assert len(list(Path("out/earlier-run-1").glob("checkpoint-*"))) == 6
    assert Path("out/earlier-run-1/checkpoint-2/model.safetensors").read_bytes() == earlier


def test_label_smoothing_is_refused_where_the_loss_does_not_read_it():
    with pytest.raises(UserError, match="does not read `label_smoothing`"):
        DPOConfig(**tiny.QUIET, label_smoothing=0.1)
    assert DPOConfig(**tiny.QUIET, label_smoothing=0.1, loss_type=["robust"]).label_smoothing == 0.1


@pytest.mark.parametrize(
    ("ended", "is_centred", "expected"),
    [
        ([True, True, False], False, [-5, 2, -6]),
        ([False, True, False], False, [-1, 2, -1]),
        ([False, False, False], False, [-6, -6, -6]),
        ([True, True, False], True, [-5, 2, -1]),  # the paper's
    ],
)
def test_not_ending_is_never_the_better_answer(ended, is_centred, expected):
    scoring = Scoring({"r": 1}, needs_end=["r"], missing_eos_score=-1.0, is_centred=is_centred)

    treated = scoring.for_training([{"r": r} for r in (-5, 2, 9)], np.array(ended))

    assert treated.tolist() == expected


def test_not_ending_does_not_pay_under_a_centred_reward_that_is_mostly_below_its_score():
    scoring = Scoring({"r": 1}, needs_end=["r"], missing_eos_score=-1.0, is_centred=True)

    treated = scoring.for_training([{"r": r} for r in (-5, -3, 2, 9)], np.array([True, True, True, False]))

    assert treated.tolist() == [-5, -3, 2, -6]


@pytest.mark.parametrize("estimator", ["gae", "rloo", "grpo"])
def test_a_response_without_a_score_teaches_nothing_and_is_counted(estimator, answer_with):
    def train(unscored):
        answer_with([7, 0], [8, 0], unscored)
        settings = {"advantage_estimator": estimator, "num_generations": 3, "per_device_train_batch_size": 3}
        return ppo(settings | {"adam_epsilon": 1e-3}, reward_model=lambda completions: [-2, -3, None])

    one, other = train([9, 0]), train([5, 6, 0])

    assert_close(tiny.weights(one.model), tiny.weights(other.model))
    assert tiny.logged(one, "objective/scores") == [-2.5]
    assert tiny.logged(one, "rewards/unscored_rate") == [pytest.approx(1 / 3)]


@pytest.mark.parametrize("quantization", ["8bit", "4bit"])
@pytest.mark.parametrize(("stage", "architecture"), [("sft", "llama"), ("sft", "gpt2"), ("reward", "gpt_neox")])
def test_an_adapter_exported_or_loaded_gives_what_it_gave_over_quantised_weights(stage, architecture, quantization):
    pytest.importorskip("bitsandbytes")
    tiny.policy(architecture).save_pretrained("base")
    backbone = Backbone("base", quantization=quantization)
    model = backbone.policy() if stage == "sft" else backbone.reward_model()
    tiny.trained(stage, model, settings={"max_steps": 2, "learning_rate": 1e-2}).save_model()

    assert main(["export", "out", "plain"]) == 0

    def outputs(one):
        if stage == "reward":
            return scores(one.eval(), Sequences.of([[4, 5]], [[6, 0]]))
        return one.eval()(torch.tensor([[4, 5, 6]], device=one.device)).logits

    for folder in ("plain", "out"):
        loaded = (load_policy if stage == "sft" else load_reward_model)(folder)
        assert_close(outputs(loaded), outputs(model), atol=1e-4, rtol=0)
    assert "quantization_config" not in json.loads(Path("plain/config.json").read_text())


@pytest.mark.parametrize(("weight", "on_chats", "expected"), [(1, False, True), (5, False, False), (1, True, False)])
def test_only_a_reward_like_the_papers_keeps_a_fixed_score_for_not_ending(weight, on_chats, expected):
    model = tiny.scorer(score_offset=0.5, trained_on_chats=on_chats)

    assert is_centred([ModelReward("r", weight, model, Reader(model, tiny.tokenizer()), True)]) == expected


@pytest.mark.parametrize(
    ("first", "later", "group", "is_flat"),
    [
        ([0, 1, 0, 0], [0, 0, 0, 0], 1, True),  # one lucky answer
        ([0, 1, 0, 0], [1, 1, 1, 1], 1, False),  # solved
        ([0, 0, 1, 1], [0, 0, 1, 1], 2, True),  # it tells prompts apart, but no responses
        ([0, 0, 1, 1], [0, 1, 1, 1], 2, False),
    ],
)
def test_a_reward_that_stops_teaching_is_reported(first, later, group, is_flat, caplog):
    memory = {}
    for rollout in [first, *[later] * 6]:
        follow_flat_rewards({"r": rollout}, group, memory, False)

    assert bool(flat_rewards_in(memory)) == ("taught nothing" in caplog.text) == is_flat


def test_a_whole_model_saved_over_an_adapter_is_the_one_that_loads():
    tiny.policy().save_pretrained("base")
    Backbone("base").policy().save_pretrained("out")

    trainer = tiny.trained("sft", settings={"learning_rate": 1e-2})
    trainer.save_model("out")

    assert_close(tiny.weights(load_policy("out")), tiny.weights(trainer.model))
    assert list(Path("out").glob("earlier-adapter-*/adapter_config.json"))


def test_an_engine_that_does_not_start_is_refused(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv("FSDP_VERSION", "2")

    with pytest.raises(UserError, match="accelerate does not start it"):
        tiny.trainer("sft", settings={"use_cpu": True})
