"""Sampling through TRL's own code for vLLM, against stand-ins for the server and for the colocated engine."""

import gc
import math
import os
import random
from unittest import mock

import agents
import numpy as np
import pytest
import tiny
import torch
import vllm_stand_in
from datasets import Dataset
from ppo_helpers import ppo, share_of_w5
from tiny import assert_close
from torch import distributed
from transformers import DataCollatorWithPadding, GPTNeoXModel
from trl.generation import vllm_generation

import trl_tldr
from trl_tldr import GRPOConfig, GRPOTrainer, PPOConfig
from trl_tldr.errors import UserError
from trl_tldr.models.weights.loading import load_policy
from trl_tldr.objectives.losses import importance_weights


@pytest.fixture
def vllm(monkeypatch):
    with vllm_stand_in.serving(tiny.policy(seed=9), monkeypatch) as server:
        yield server


@pytest.fixture
def engines(monkeypatch):
    with vllm_stand_in.colocating(monkeypatch) as started:
        yield started


@pytest.fixture(params=["colocate", "server"])
def in_each_mode(request):
    if request.param == "server":
        return {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": request.getfixturevalue("vllm").url}
    request.getfixturevalue("engines")
    return {"use_vllm": True}


def grpo(settings, model=None, **arguments):
    settings = {"max_steps": 2, "num_generations": 4, "per_device_train_batch_size": 4, "use_vllm": True} | settings
    config = GRPOConfig(**tiny.QUIET | {"max_completion_length": 6} | settings)
    defaults = {"train_dataset": Dataset.from_dict({"prompt": ["w2 w3 w4"]}), "processing_class": tiny.tokenizer()}
    return GRPOTrainer(
        model or tiny.policy(), lambda prompts, **_: [0.0] * len(prompts), config, **defaults | arguments
    )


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
        served(vllm, vllm_importance_sampling_correction=corrects, per_device_train_batch_size=32)

    weighed, plain = rollouts
    ratios = (plain.logprobs - plain.sampler_logprobs).exp()
    assert ratios.max() > 2 and plain.advantages.any()
    assert_close(weighed.advantages, plain.advantages * ratios.clamp(max=2))


def test_the_mode_and_the_bounds_decide_the_weights(vllm, rollouts):
    vllm.distortion = 0.3
    for weighing in ({"correction": False}, {"mode": "token_mask", "clip_min": 0.8, "clip_max": 1.5}):
        settings = {f"vllm_importance_sampling_{name}": value for name, value in weighing.items()}
        served(vllm, per_device_train_batch_size=32, **settings)

    plain, masked = rollouts
    ratios = (plain.logprobs - plain.sampler_logprobs).exp()
    taught = ratios[plain.advantages != 0]
    assert (taught < 0.8).any() and ((taught > 1.5) & (taught < 2)).any()
    assert_close(masked.advantages, plain.advantages * ratios * ((ratios >= 0.8) & (ratios <= 1.5)))


def test_models_of_a_class_that_vllm_rewrites_train_beside_it_and_load_after_it(engines):
    before = GPTNeoXModel.__bases__, GPTNeoXModel.__init__, GPTNeoXModel.__call__

    trainer = ppo({"use_vllm": True, "max_steps": 3})

    assert max(tiny.logged(trainer, "sampling/logprob_gap")) < 1e-4 < tiny.logged(trainer, "objective/kl")[-1] ** 2
    assert before == (GPTNeoXModel.__bases__, GPTNeoXModel.__init__, GPTNeoXModel.__call__)


def test_the_engine_ends_with_training_and_spares_the_launchers_process_group(engines):
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    trainer = grpo({})
    group = trainer.vllm_generation.llm.group

    trainer.train()

    assert group not in distributed.distributed_c10d._world.pg_map
    del trainer
    gc.collect()
    assert distributed.is_initialized()


def test_a_lone_process_is_not_left_looking_launched(engines):
    before = dict(os.environ)

    ppo({"use_vllm": True})

    assert not distributed.is_initialized()
    assert not {"RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT"} & (os.environ.keys() - before.keys())


def test_a_trainer_whose_engine_another_has_replaced_starts_a_new_one_with_its_weights(engines):
    first, second = grpo({}), grpo({})
    assert first.vllm_generation is not second.vllm_generation

    second.train()
    first.train()

    assert max(tiny.logged(first, "sampling/sampling_logp_difference/max")) < 1e-4
    assert_close(tiny.weights(first.vllm_generation.llm.model), tiny.weights(first.model))
    assert len(engines) == 4
    first._vllm_sampler.close()


def by_the_engine_itself(prompts, trainer):
    ids = trainer.processing_class(prompts).input_ids
    _, completions, logprobs, *_ = trainer.vllm_generation.generate(ids, None, 1)
    return {"prompt_ids": ids, "completion_ids": completions, "logprobs": [[one[0] for one in row] for row in logprobs]}


@pytest.mark.parametrize("rollout_func", [None, by_the_engine_itself])
def test_the_seed_decides_every_response_and_no_two_are_alike(in_each_mode, rollout_func):
    def responses(seed, global_seed):
        record = tiny.Rollouts()
        settings = in_each_mode | {"seed": seed, "temperature": 5.0}
        trainer = grpo(settings, callbacks=[record], rollout_func=rollout_func)
        torch.manual_seed(global_seed)  # from which a request without a seed would draw
        trainer.train()
        return [completion for rollout in record.seen for completion in rollout.sequences.completions]

    one, other, again = responses(1, 7), responses(2, 7), responses(1, 8)

    assert one == again and len({*one, *other}) == 16


def test_starting_the_engine_leaves_the_random_numbers_and_the_precision_alone(engines, request):
    def drawn():
        return random.random(), np.random.random(), torch.rand(1).item()

    grpo({"seed": 3})
    expected, trainer = drawn(), grpo({"seed": 3})
    torch.set_float32_matmul_precision("high")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))

    trainer._vllm_sampler.send_weights()

    trainer._vllm_sampler.close()
    assert drawn() == expected and torch.get_float32_matmul_precision() == "high"


def test_the_engine_runs_outside_the_trainers_autocast(engines, monkeypatch):
    trainer = tiny.trainer("ppo", settings={"use_vllm": True, "max_steps": 1})
    monkeypatch.setattr(trainer.accelerator, "autocast", lambda: torch.autocast(tiny.DEVICE.type, torch.bfloat16))

    trainer.train()  # the stand-in refuses to sample under it

    assert len(engines) == 1


def quantized(bits):
    tiny.policy(hidden_size=64, intermediate_size=64).save_pretrained("model")
    return tiny.adapted(load_policy("model", quantization=bits))


def test_8_bit_weights_are_refused_before_training(in_each_mode):
    with pytest.raises(UserError, match="8-bit"):
        tiny.trainer("ppo", quantized("8bit"), settings=in_each_mode)
    with pytest.raises(UserError, match="8-bit"):
        grpo(in_each_mode, quantized("8bit"))


def test_4_bit_weights_are_refused_where_trl_would_send_their_bytes(engines, monkeypatch):
    monkeypatch.setattr("trl.__version__", "1.12.0")

    with pytest.raises(UserError, match="4-bit"):
        grpo({}, quantized("4bit"))


def test_the_engines_length_is_that_of_the_longest_prompt_with_its_response(engines):
    rows = Dataset.from_dict({"input_ids": [[2] * 5, [3] * 70, [4] * 9]})
    texts = Dataset.from_dict({"prompt": ["w2", "w3 " * 1100, "w4"]})

    ppo({"use_vllm": True}, dataset=rows)
    ppo({"use_vllm": True}, dataset=rows.select([0]))
    grpo({"shuffle_dataset": False, "max_steps": 1}, train_dataset=texts).train()

    assert [options["max_model_len"] for options in engines] == [70 + 6, 4096 // 64, 1100 + 6]


def test_the_engines_length_counts_the_description_of_the_tools():
    arguments = {"tools": [agents.multiply], "reward_funcs": share_of_w5}
    record = tiny.Rollouts()
    settings = {"per_device_train_batch_size": 16, "num_generations": 16}
    trainer = agents.grpo(trl_tldr, [["12"]], settings, callbacks=[record], **arguments)

    trainer.train()

    assert trainer._vllm_length() == len(record.seen[0].sequences.prompts[0]) + 400


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: {"dataset": tiny.prompts().to_iterable_dataset()},
        lambda: {"dataset": tiny.prompts().with_transform(dict)},
        lambda: {"data_collator": DataCollatorWithPadding(tiny.tokenizer())},
        lambda: {"model": tiny.policy(max_position_embeddings=32)},
    ],
    ids=["stream", "transform", "collator", "short_model"],
)
def test_the_length_is_the_models_own_where_prompts_are_unknown_or_it_is_less(engines, arguments):
    ppo({"use_vllm": True}, **arguments())

    assert engines[0]["max_model_len"] is None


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

    with pytest.raises(Reached):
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
