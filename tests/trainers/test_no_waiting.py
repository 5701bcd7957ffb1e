"""The host does not wait for the device inside a loop. The meta device holds no values, so reading one fails."""

import pytest
import tiny
import torch

from trl_tldr.models.compute.forward import scores, token_logprobs
from trl_tldr.models.generation import sampling
from trl_tldr.models.sequences import Sequences
from trl_tldr.trainers.ppo.reporting import UpdateMetrics
from trl_tldr.trainers.ppo.rollout import Pass

SEQUENCES = Sequences.of([[2, 3, 4], [2, 3, 4], [5, 6]], [[7], [8, 9], [7, 7, 7]])


@pytest.fixture(autouse=True)
def no_autocast(monkeypatch):
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda *_: False)  # it does not know the meta device


def on_meta(policy, critic):
    """A model's one-off probe does read values."""
    token_logprobs(policy, SEQUENCES, SEQUENCES.mask())
    scores(critic, SEQUENCES)
    return policy.to("meta"), critic.to("meta")


def test_ppo_trains_a_pass_without_reading_from_the_device(layout):
    trainer = tiny.trainer("ppo", settings={"gradient_checkpointing": False})
    rollout, metrics, weights = (
        trainer._score(trainer.policy_model, SEQUENCES),
        UpdateMetrics(),
        torch.ones(3, 6, device="meta"),
    )
    on_meta(trainer.policy_model, trainer.value_model)
    passes = [Pass(torch.arange(3), SEQUENCES, weights, weights)]

    trainer._train_critic(trainer.model, passes, rollout, None, metrics)
    trainer._train_policy(trainer.model, passes, rollout.logprobs, torch.ones(3, 6), metrics)

    assert all(parameter.grad.is_meta for parameter in trainer.model.parameters())


def test_sampling_reads_from_a_gpu_once_in_several_steps(layout):
    policy, _ = on_meta(tiny.policy(), tiny.scorer())
    passes = tiny.count_embedded_tokens(policy)

    with pytest.raises((NotImplementedError, RuntimeError), match="meta"):
        sampling.sample(policy, SEQUENCES.prompts, torch.rand(3, 20), 1.0, [tiny.EOS], 3)

    assert len(passes) == sampling.GPU_STEPS_PER_LOOK


@pytest.mark.parametrize("stage", ["sft", "reward", "dpo", "ppo"])
def test_the_optimizer_is_fused(stage):
    assert tiny.trainer(stage).create_optimizer().defaults["fused"]
