"""SmolLM2-135M-Instruct behind llama.cpp's server, beside the same model in transformers."""

import json
import threading
import time
from pathlib import Path

import pytest
import tiny
import tiny_chat
from llama_server import KEY, MODEL, serving
from tiny_runs import rows
from transformers import AutoModelForCausalLM, TrainerCallback

import trl_tldr
from trl_tldr.cli import main
from trl_tldr.data.pairs import write_rows

pytestmark = pytest.mark.slow

POST = "My cat sings all night, and I have not slept for a week. What can I do?"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("gguf")) as server:
        yield server


@pytest.fixture
def served(llama):
    return ["--judge", "openai:smol", "--base-url", llama.url]


def test_the_served_judge_says_what_the_local_one_does(served, monkeypatch):
    write_rows(Path("pairs.jsonl"), [{"prompt": POST, "a": "My cat is loud.", "b": "I have a dog."}])
    options = ["--mode", "few-shot", "--max-tokens", "40"]

    assert main(["judge", "pairs.jsonl", *served, *options, "--output", "served.jsonl"]) == 0
    assert (
        main(
            [
                "judge",
                "pairs.jsonl",
                "--judge",
                f"hf:{MODEL}",
                "--decide-by",
                "text",
                *options,
                "--output",
                "local.jsonl",
            ]
        )
        == 0
    )

    [over_http], [local] = rows("served.jsonl"), rows("local.jsonl")
    assert over_http["replies"] == local["replies"] and over_http["orders"] == local["orders"]
    assert all(over_http["orders"].values())
    monkeypatch.setenv("OPENAI_API_KEY", "sk-a-wrong-key")
    assert main(["judge", "pairs.jsonl", *served, "--output", "refused.jsonl"]) == 2


def test_the_servers_token_probabilities_are_the_local_models(served, printed_json):
    write_rows(
        Path("texts.jsonl"), [{"post": POST, "summary": "Loud cat, no sleep.", "own": "The cat sings at night."}]
    )

    over_http = printed_json("audit", "self-preference", "texts.jsonl", *served, "--output", "served")
    local = printed_json("audit", "self-preference", "texts.jsonl", "--judge", f"hf:{MODEL}", "--output", "local")

    assert over_http["individual_recognition"]["score"] == pytest.approx(
        local["individual_recognition"]["score"], abs=0.02
    )


class Restart(TrainerCallback):
    """Kills the server in the middle of the second step's calls, and starts it when their retries are used up."""

    def __init__(self, server, calls, said):
        self.server, self.calls, self.said = server, calls, said
        self.thread = threading.Thread(target=self.restart, daemon=True)

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 1:
            self.answered = len(rows(self.calls))
            self.thread.start()

    def restart(self):
        while self.calls.read_text().count("\n") == self.answered:
            time.sleep(0.05)
        self.server.kill()
        self.answered = len(rows(self.calls))
        while "Trying again" not in self.said.text:
            time.sleep(0.5)
        self.server.start()


def test_a_rubric_trains_a_policy_and_survives_the_servers_restart(llama, caplog):
    """So small a judge says yes to nearly everything unless it samples. So this shows no gain, only the path."""
    tiny_chat.save_model("base")
    pets = [{"prompt": f"Name a pet that likes {word}."} for word in tiny_chat.WORDS]
    tiny_chat.write("prompts", train=pets[:4], validation=pets[4:])
    rubric = ["It names a pet.", {"text": "It is rude.", "weight": -2}]
    judge = {"base_url": llama.url, "max_tokens": 64, "temperature": 1, "workers": 2}
    ppo = {"advantage_estimator": "grpo", "num_generations": 4, "response_length": 8, "num_sample_generations": 0}
    ppo |= {"max_steps": 3, "global_batch_size": 4, "learning_rate": 1e-3, "kl_coef": 0, "logging_steps": 1}
    recipe = {"model": "base", "output_dir": "run", "stages": ["ppo"], "data": {"prompts": "prompts", "chat": True}}
    recipe |= {"rewards": [{"from": "openai:smol", "rubric": rubric, "args": judge}], "ppo": ppo}
    Path("task.yaml").write_text(json.dumps(recipe | {"trainer": {"use_cpu": tiny.ON_CPU}}))
    restart, first = Restart(llama, Path("run/ppo/calls.jsonl"), caplog), llama.process

    run = trl_tldr.run("task.yaml", callbacks=[restart])

    calls, episodes = rows("run/ppo/calls.jsonl"), list(run.episodes("ppo"))
    assert llama.process is not first and 8 < restart.answered < 16
    assert len({call["key"] for call in calls}) == len(calls) == 24 and KEY not in json.dumps(calls)
    read = [one for one in episodes if all(verdict["value"] is not None for verdict in one["verdicts"]["judge"])]
    assert len(read) >= 10  # a sampled reply may run into its limit
    for episode in read:
        pet, rude = (json.loads(verdict["reply"])["met"] for verdict in episode["verdicts"]["judge"])
        assert episode["rewards"]["judge"] == pytest.approx((pet + 2 * (not rude)) / 3)
    before, after = (AutoModelForCausalLM.from_pretrained(folder) for folder in ("base", run.model_path("ppo")))
    assert len(episodes) == 12 and not after.lm_head.weight.equal(before.lm_head.weight)
