"""The path that a GPU takes, against the plain padded one. Without a GPU, stand-ins take FlashAttention's place."""

from itertools import product

import flash_stand_in
import pytest
import tiny
import torch

from trl_tldr.models.compute.flash import ARGUMENTS, by_flash
from trl_tldr.models.compute.routes import kernel_for

pytestmark = pytest.mark.skipif("window_size" not in ARGUMENTS, reason="This PyTorch has no varlen_attn.")

MODELS = {
    "gpt_neox": {},
    "llama": {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2},
    "mistral": {"sliding_window": 2, "num_key_value_heads": 1},  # shorter than every prompt
}
RESPONSES = [[4, 5, 6, 0], [7, 0], [9, 8, 7, 6, 5, 4], [3, 3, 0]] * 2
OUTPUTS = {"sft": "loss", "reward": "loss", "dpo": "logps/chosen", "ppo": "objective/entropy"}


def first_step(stage, architecture, lora=False, checkpointing=False):
    """The output and all gradients. It is fp16, whose three further bits let the comparison be tight."""

    def built(make, seed):
        model = make(architecture, seed, **MODELS[architecture], initializer_range=0.15)
        return tiny.adapted(model, lora_alpha=1) if lora and seed < 5 else model

    settings = {"max_steps": 1, "gradient_checkpointing": checkpointing, "max_grad_norm": 0.0}
    settings |= {"num_generations": 4, "num_ppo_epochs": 1, "stop_token": "eos"} if stage == "ppo" else {}
    others = {"dpo": {"ref_model": built(tiny.policy, 5)}, "ppo": {"reward_model": built(tiny.scorer, 1)}}.get(
        stage, {}
    )
    dataset = {"sft": tiny.pairs().rename_column("chosen", "completion").remove_columns("rejected")}.get(stage)
    model, recorder = built(tiny.scorer if stage == "reward" else tiny.policy, 0), tiny.Gradients()
    trainer = tiny.trainer(stage, model, dataset, settings=settings, callbacks=[recorder], **others)
    with torch.autocast(tiny.DEVICE.type, torch.float16, cache_enabled=False):
        trainer.train()
        kernel = kernel_for(model)
    return kernel, tiny.logged(trainer, OUTPUTS[stage])[0], recorder.steps[0]


def assert_near(ours, plain):
    (_, output, gradients), (kernel, plain_output, plain_gradients) = ours, plain
    largest = max(gradient.norm() for gradient in plain_gradients.values())
    assert (
        kernel is None
        and output == pytest.approx(plain_output, rel=3e-3)
        and gradients.keys() == plain_gradients.keys()
    )
    for name, expected in plain_gradients.items():
        assert (gradients[name] - expected).norm() <= 0.02 * expected.norm() + 2e-4 * largest, name


def every_combination():
    """In the twelve quick ones, every value of a setting meets every value of each other setting."""
    switches = list(product([False, True], repeat=2))
    for (row, stage), (column, architecture) in product(enumerate(OUTPUTS), enumerate(MODELS)):
        for number, (lora, checkpointing) in enumerate(switches):
            marks = () if number == (row + column) % len(switches) else pytest.mark.slow
            yield pytest.param(stage, architecture, lora, checkpointing, marks=marks)


@pytest.mark.parametrize(("stage", "architecture", "lora", "checkpointing"), list(every_combination()))
def test_outputs_and_gradients_are_the_plain_paths(stage, architecture, lora, checkpointing, answer_with, monkeypatch):
    answer_with(*RESPONSES)
    with flash_stand_in.registered() as stand_in:
        ours = first_step(stage, architecture, lora, checkpointing)
    monkeypatch.setenv("TRL_TLDR_PACK", "0")

    assert ours[0] is by_flash and (stand_in.calls["backward"] > 0) == tiny.ON_CPU
    assert_near(ours, first_step(stage, architecture, lora))


@pytest.mark.skipif(not tiny.ON_CPU, reason="The stand-ins are for a CPU.")
@pytest.mark.parametrize("fault", ["top left", "backward"])
@pytest.mark.parametrize(
    ("stage", "architecture"),
    [
        ("dpo", "gpt_neox"),
        ("ppo", "llama"),
        ("dpo", "mistral"),
        pytest.param("ppo", "gpt_neox", marks=pytest.mark.slow),
        pytest.param("dpo", "llama", marks=pytest.mark.slow),
        pytest.param("ppo", "mistral", marks=pytest.mark.slow),
    ],
)
def test_a_wrong_alignment_gets_one_warning_and_training_goes_on_right(
    stage, architecture, fault, answer_with, monkeypatch, caplog
):
    answer_with(*RESPONSES)
    with flash_stand_in.registered(fault):
        ours = first_step(stage, architecture)

    assert caplog.text.count("failed its check") == caplog.text.count("'flash attention' failed its check") == 1
    monkeypatch.setenv("TRL_TLDR_PACK", "0")
    assert ours[0].__name__ == "by_blocks"
    assert_near(ours, first_step(stage, architecture))
