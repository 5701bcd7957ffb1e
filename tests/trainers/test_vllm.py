"""Sampling through TRL's own vLLM client, against a stand-in for the server."""

import math
import os
from unittest import mock

import pytest
import tiny
import torch
import vllm_stand_in
from ppo_helpers import ppo, share_of_w5
from tiny import assert_close
from trl.generation import vllm_generation

from trl_tldr import PPOConfig
from trl_tldr.errors import UserError
from trl_tldr.objectives.losses import importance_weights


@pytest.fixture
def vllm(monkeypatch):
    with vllm_stand_in.serving(tiny.policy(seed=9), monkeypatch) as server:
        yield server


def served(server, model=None, **settings):
    settings |= {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": server.url}
    settings |= {"advantage_estimator": "rloo", "num_generations": 4, "kl_coef": 0.0}
    return ppo(settings, model=model, reward_model=share_of_w5)


@pytest.mark.parametrize("wrap", [lambda model: model, tiny.adapted], ids=["whole", "lora"])
def test_the_server_samples_from_the_policy_as_it_is_at_each_step(vllm, wrap):
    trainer = served(vllm, wrap(tiny.policy()), max_steps=3)

    assert vllm.syncs == 3 and max(tiny.logged(trainer, "sampling/logprob_gap")) < 1e-4
    whole = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0, "stop_token_ids": [tiny.EOS]}
    assert whole.items() <= vllm.requests[0].items() and vllm.requests[0]["max_tokens"] == 6


def test_each_token_is_weighed_by_its_truncated_ratio(vllm, rollouts):
    vllm.distortion = 0.3
    for corrects in (True, False):
        vllm.generator.manual_seed(0)
        served(vllm, vllm_importance_sampling_correction=corrects, per_device_train_batch_size=32)

    weighed, plain = rollouts
    ratios = (plain.logprobs - plain.sampler_logprobs).exp()
    assert ratios.max() > 2 and plain.advantages.any()
    assert_close(weighed.advantages, plain.advantages * ratios.clamp(max=2))


def test_the_mode_and_the_bounds_decide_the_weights(vllm, rollouts):
    vllm.distortion = 0.3
    for weighing in ({"correction": False}, {"mode": "token_mask", "clip_min": 0.8, "clip_max": 1.5}):
        vllm.generator.manual_seed(0)
        settings = {f"vllm_importance_sampling_{name}": value for name, value in weighing.items()}
        served(vllm, per_device_train_batch_size=32, **settings)

    plain, masked = rollouts
    ratios = (plain.logprobs - plain.sampler_logprobs).exp()
    taught = ratios[plain.advantages != 0]
    assert (taught < 0.8).any() and ((taught > 1.5) & (taught < 2)).any()
    assert_close(masked.advantages, plain.advantages * ratios * ((ratios >= 0.8) & (ratios <= 1.5)))


class Reached(Exception):
    """Ends a run at the call that would start vLLM or connect to it."""


@pytest.mark.parametrize(
    ("callee", "options", "expected"),
    [
        (
            "VLLMClient",
            {"mode": "server", "server_host": "localhost", "server_port": 1, "server_timeout": 2, "group_port": 3},
            {"base_url": "http://localhost:1", "connection_timeout": 2, "group_port": 3},
        ),
        (
            "LLM",
            {"gpu_memory_utilization": 0.5, "max_model_length": 99, "enable_sleep_mode": True, "model_impl": "auto"},
            {"gpu_memory_utilization": 0.5, "max_model_len": 99, "enable_sleep_mode": True, "model_impl": "auto"},
        ),
    ],
)
def test_the_fields_of_each_mode_reach_vllm(vllm, monkeypatch, callee, options, expected):
    monkeypatch.setattr(vllm_generation, callee, start := mock.Mock(side_effect=Reached), raising=False)

    with mock.patch.dict(os.environ), pytest.raises(Reached):  # TRL sets the ranks there
        ppo({"use_vllm": True} | {f"vllm_{name}": value for name, value in options.items()})

    assert expected.items() <= start.call_args.kwargs.items()


def test_one_process_cannot_share_an_engine_among_two_gpus(vllm):
    with pytest.raises(ValueError, match=r"tensor_parallel_size \(2\) must divide"):
        ppo({"use_vllm": True, "vllm_tensor_parallel_size": 2})


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("token_truncate", [[2, 0.5], [0.25, 1]]),
        ("token_mask", [[0, 0.5], [0, 1]]),
        ("sequence_truncate", [[1.5, 1.5], [0.25, 0.25]]),
        ("sequence_mask", [[1.5, 1.5], [0, 0]]),
    ],
)
def test_importance_weights_by_hand(mode, expected):
    log_ratio = torch.tensor([[math.log(3), math.log(0.5)], [math.log(0.1), 0]])

    assert_close(importance_weights(log_ratio, mode, 0.25, 2), torch.tensor(expected))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"vllm_mode": "server"}, "no effect without `use_vllm`"),
        ({"use_vllm": True, "vllm_server_port": 1}, "does not read `vllm_server_port`"),
        ({"use_vllm": True, "temperature": 0}, "below 0.01"),
        ({"use_vllm": True, "vllm_importance_sampling_clip_min": 3}, "must be below"),
    ],
)
def test_fields_that_would_be_ignored_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        PPOConfig(**tiny.QUIET, **settings)


def test_without_vllm_the_error_names_the_extra(monkeypatch):
    monkeypatch.setattr("trl_tldr.models.generation.vllm.is_vllm_available", lambda: False)

    with pytest.raises(UserError, match=r"trl_tldr\[vllm\]"):
        ppo({"use_vllm": True})
