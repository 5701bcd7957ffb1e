"""Whole recipes against a real vLLM for the CPU, which has an environment of its own. See docs/architecture.md."""

import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import real_templates
import requests
import tiny
import torch
from transformers.utils import get_json_schema

from trl_tldr import Run
from trl_tldr.tools import calculator

PYTHON = os.environ.get("TRL_TLDR_VLLM_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON, reason="TRL_TLDR_VLLM_PYTHON does not name the Python of an environment with vLLM"),
]

PYTHIA, SMOLLM = "EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M-Instruct"
STAGES = ("first", "second")
ONLINE = {"kind": "ppo", "use_vllm": True, "max_steps": 2, "global_batch_size": 4, "num_generations": 2}
ONLINE |= {"num_ppo_epochs": 1, "response_length": 6, "temperature": 1.0, "learning_rate": 1e-4, "data_seed": 0}
ONLINE |= {"num_sample_generations": 0, "logging_steps": 1, "save_strategy": "no"}
STORIES = [f"Once upon a time, the {one}" for one in ("cat", "old dog", "red car", "sea", "sun", "very big tree")]
REWARD = "def letters(completions):\n    return [len(set(str(text))) / 10 for text in completions]\n"
SETTINGS = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "CUDA_VISIBLE_DEVICES": ""}
SETTINGS |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}


def environment():
    return tiny.child_environment(first_on_path=Path(__file__).parents[2]) | SETTINGS


def recipe(model, online=None, **keys):
    stage = ONLINE | (online or {})
    return {
        "model": str(model),
        "stages": ["original", *STAGES, "eval"],
        "rewards": ["reward.py:letters"],
        "data": {"prompts": "prompts"},
        "first": stage | {"start": "original"},
        "second": stage | {"start": "first"},
        "eval": {"pool_size": None, "response_length": 6},
    } | keys


def run(folder, processes, *recipes, prompts=STORIES):
    """One after another in the same processes. The last two prompts are for the evaluation."""
    Path(folder, "prompts").mkdir()
    for split, own in (("train", prompts[:-2]), ("validation", prompts[-2:])):
        Path(folder, f"prompts/{split}.jsonl").write_text("".join(json.dumps({"prompt": one}) + "\n" for one in own))
    Path(folder, "reward.py").write_text(REWARD)
    names = [f"run{number}" for number in range(len(recipes))]
    for name, keys in zip(names, recipes, strict=True):
        Path(folder, f"{name}.yaml").write_text(json.dumps(keys | {"output_dir": name}))
    launcher = tiny.TWO_PROCESSES if processes == 2 else ()
    command = [PYTHON, *launcher, tiny.SCRIPTS / "with_vllm.py", *(f"{name}.yaml" for name in names)]

    result = subprocess.run(command, cwd=folder, env=environment(), capture_output=True, text=True)

    assert result.returncode == 0, result.stderr[-6000:]
    return [Run.open(folder / name) for name in names]


def logged(one, stage, name):
    history = json.loads(Path(one.path, stage, "trainer_state.json").read_text())["log_history"]
    return [line[name] for line in history if name in line]


def sampled(one, key="completion", stages=STAGES, steps=(1, 2)):
    return [episode[key] for stage in stages for episode in one.episodes(stage) if episode["step"] in steps]


def first_rollout(one, key="completion"):
    return sampled(one, key, ["first"], [1])


def assert_vllm_has_followed_the_policy(one):
    for stage in STAGES:
        gaps = logged(one, stage, "sampling/logprob_gap")
        assert len(gaps) == 2 and max(gaps) < 1e-3
        assert abs(logged(one, stage, "objective/kl")[1]) > 0.05  # so stale weights would have shown
    assert set(one.summary["stages"]["eval"]["policies"]) == {"original", *STAGES}


@pytest.fixture(scope="module")
def pythia(tmp_path_factory):
    """vLLM runs it through transformers' class, which the critic and the reference have too."""
    return run(tmp_path_factory.mktemp("pythia"), 1, *(recipe(PYTHIA, seed=seed) for seed in (1, 2, 1)))


def test_pythia_on_one_process(pythia):
    assert_vllm_has_followed_the_policy(pythia[0])


def test_two_seeds_sample_differently_and_one_seed_repeats(pythia):
    one, other, again = pythia

    assert first_rollout(one, "prompt") == first_rollout(other, "prompt")
    assert len({*first_rollout(one), *first_rollout(other)}) == 8  # so within a group too
    assert sampled(one) == sampled(again)


def test_pythia_on_two_processes_samples_as_on_one(pythia, tmp_path):
    [two] = run(tmp_path, 2, recipe(PYTHIA, seed=1))

    assert_vllm_has_followed_the_policy(two)
    assert first_rollout(two) == first_rollout(pythia[0])


@pytest.mark.parametrize(("processes", "lora"), [(1, None), (2, {"r": 4})], ids=["one", "two_with_lora"])
def test_smollm(tmp_path, processes, lora):
    online = {"advantage_estimator": "grpo", "learning_rate": 3e-3 if lora else 1e-4}

    [one] = run(tmp_path, processes, recipe(SMOLLM, online, lora=lora))

    assert_vllm_has_followed_the_policy(one)


@pytest.fixture
def server_url(tmp_path):
    """Of a server that gets its weights through a file, because its own way needs NCCL."""
    port, log = tiny.free_port(), tmp_path / "server.log"
    module = "vllm.entrypoints.openai.api_server"  # `vllm serve` fails in a build that has another package name
    command = [PYTHON, "-m", module, f"--model={PYTHIA}", "--host=127.0.0.1", f"--port={port}"]
    command += ["--dtype=float32", "--enforce-eager", "--logprobs-mode=processed_logprobs"]
    command += ["--worker-extension-cls=vllm_on_cpu.WeightsFromFile"]
    variables = environment() | {"VLLM_SERVER_DEV_MODE": "1"}
    with (
        log.open("w") as output,
        subprocess.Popen(command, env=variables, stdout=output, stderr=output, start_new_session=True) as server,
    ):
        try:
            deadline = time.monotonic() + 900
            while not answers(url := f"http://127.0.0.1:{port}"):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
                time.sleep(1)
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGTERM)


def answers(url):
    with suppress(requests.ConnectionError):
        return requests.get(f"{url}/health").ok
    return False


def test_a_server_samples_as_a_colocated_engine_does(pythia, server_url, tmp_path):
    [served] = run(tmp_path, 2, recipe(PYTHIA, {"vllm_mode": "server", "vllm_server_base_url": server_url}, seed=1))

    assert_vllm_has_followed_the_policy(served)
    assert first_rollout(served) == first_rollout(pythia[0])


def save_caller(folder, question):
    """A tiny model that has learnt to answer after no call, after one or after two."""
    tokenizer = real_templates.tokenizer("qwen2_5")
    tokenizer.eos_token, tokenizer.pad_token = "<|im_end|>", "<eos>"
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": "3*4"}}}
    called = [real_templates.assistant("", tool_calls=[call]), {"role": "tool", "content": "12"}]
    chats = [[*question, *called * calls, real_templates.assistant("12")] for calls in range(3)]
    as_ids = partial(tokenizer.apply_chat_template, tools=[get_json_schema(calculator)], return_tensors="pt")
    rows = [as_ids(chat).input_ids for chat in chats]
    prompt_length = as_ids(question, add_generation_prompt=True).input_ids.shape[1]
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.02}
    model = tiny.policy("llama", **sizes, eos_token_id=tokenizer.eos_token_id, pad_token_id=0).cpu()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(200):
        for ids in rows:
            logits = model(ids).logits[0, prompt_length - 1 : -1]
            torch.nn.functional.cross_entropy(logits, ids[0, prompt_length:], reduction="sum").backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def test_tools_on_two_processes_whose_episodes_have_unequal_turns(tmp_path):
    save_caller(tmp_path / "caller", question := [real_templates.user("What is 3 times 4?")])
    online = {"advantage_estimator": "grpo", "response_length": 250, "temperature": 0.7, "global_batch_size": 8}
    keys = {"tools": ["trl_tldr.tools:calculator"], "max_turns": 3, "stages": ["original", "first"]}
    prompts = [question, *([real_templates.user(f"What is 3 times {other}?")] for other in (5, 6, 7))]

    [one] = run(tmp_path, 2, recipe(tmp_path / "caller", online, **keys), prompts=prompts)

    assert min(logged(one, "first", "tools/call_frequency")) > 0 and len(set(first_rollout(one, "tokens"))) > 1
    assert min(logged(one, "first", "tools/failure_frequency")) < 1
    assert max(logged(one, "first", "sampling/logprob_gap")) < 1e-3
