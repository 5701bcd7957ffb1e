"""Training, the evaluation and the recipe's checks agree on what a reward is and what it reads."""

import json
from pathlib import Path

import pytest
import tiny
from tiny_runs import rows

import trl_tldr
from trl_tldr.cli import main
from trl_tldr.evaluation.config import SamplingConfig
from trl_tldr.evaluation.generation import sample_episodes
from trl_tldr.rollouts.task import Task, stop_tokens

LENGTH = "def length(completions):\n    return [len(text) for text in completions]\n"


def log_of(stage):
    return json.loads(Path("run", stage, "trainer_state.json").read_text())["log_history"]


@pytest.mark.long
@pytest.mark.parametrize("watched", ["reward", "mine.py:length", "run/reward"])
def test_the_guards_reward_is_whatever_a_recipes_reward_can_be(finished, watched):
    Path("mine.py").write_text(LENGTH)
    section = {"kind": "ppo", "rewards": ["reward", "mine.py:length"], "guard_reward_model": watched, "max_steps": 1}

    trl_tldr.run({"extends": "tiny.yaml", "stages": ["rl"], "rl": section})

    line, same = log_of("rl")[0], "length" if "length" in watched else "reward"
    assert line["rewards/guard/mean"] == pytest.approx(line[f"rewards/{same}/mean"], abs=1e-5)


def test_a_guards_reward_stage_must_have_run(recipe, capsys):
    Path("mine.py").write_text(LENGTH)

    assert (
        main(["run", "tiny.yaml", "--stages=ppo", "--rewards=mine.py:length", "--ppo.guard_reward_model=reward"]) == 2
    )

    assert "ppo needs the result of reward" in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.parametrize(
    ("rewards", "weights", "name", "best"),
    [(["reward"], None, "reward", max), (["reward", "mine.py:length"], [1, -0.1], "length", min)],
)
def test_any_reward_can_choose_the_best_checkpoint(finished, rewards, weights, name, best):
    Path("mine.py").write_text(LENGTH)
    section = {"kind": "ppo", "rewards": rewards, "reward_weights": weights, "max_steps": 3, "learning_rate": 0.05}
    section |= {"eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
    section["metric_for_best_model"] = f"rewards/{name}/mean"

    run = trl_tldr.run({"extends": "tiny.yaml", "stages": ["rl"], "rl": section})

    means = {line["step"]: line[key] for line in log_of("rl") if (key := f"eval_rewards/{name}/mean") in line}
    assert len(set(means.values())) > 1 and run.summary["stages"]["rl"]["kept_step"] == best(means, key=means.get)


@pytest.mark.slow
def test_on_two_processes_a_function_scores_each_response_once(finished):
    Path("mine.py").write_text(
        "def length(completions):\n    open('calls', 'a').write('x' * len(completions))\n"
        "    return [len(text) for text in completions]\n"
    )

    words = ["--stages=eval", "--sft.from=run/sft", "--output_dir=two", "--rewards=mine.py:length"]

    tiny.launch("ddp", "-m", "trl_tldr", "run", "tiny.yaml", *words, "--eval.pool_size=null")

    samples = [row for file in Path("two/eval").glob("samples-*.jsonl") for row in rows(file)]
    assert len(Path("calls").read_text()) == len(samples) == 2 * 6
    assert all(row["rewards"]["length"] == len(row["summary"]) for row in rows("two/eval/samples-sft.jsonl"))


def test_a_stop_token_is_left_out_of_the_text_unless_it_is_text():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<|end|>"])
    marker = len(tokenizer) - 1
    task = Task(tokenizer, tuple, stop_tokens(tokenizer, None, [marker, 7]), 4)

    episodes = [task.episode({}, (2,), (5, last)) for last in (marker, tiny.EOS, 7, 8)]

    assert [(one.completion, one.ended) for one in episodes] == [
        *[("w5", True)] * 2,
        ("w5 w7", True),
        ("w5 w8", False),
    ]


@pytest.mark.long
@pytest.mark.parametrize("stated", [{}, {"missing_eos_score": -1}])
def test_a_function_teaches_where_no_response_ends(recipe, stated):
    Path("mine.py").write_text(LENGTH)
    section = {"advantage_estimator": "grpo", "max_steps": 6, "learning_rate": 0.02, "kl_coef": 0} | stated

    run = trl_tldr.run("tiny.yaml", {"stages": ["ppo", "eval"], "rewards": ["mine.py:length"], "ppo": section})

    episodes = run.episodes("ppo")
    assert not any(episode["ended"] for episode in episodes)
    assert all(episode["score"] == episode["rewards"]["length"] for episode in episodes) == (not stated)
    lengths = [episode["rewards"]["length"] for episode in episodes]
    assert sum(lengths[-8:]) > sum(lengths[:8])
    assert (run.summary["stages"]["eval"]["policies"]["ppo"]["score_gain"] > 0) == (not stated)


def test_a_score_for_not_ending_that_was_stated_and_is_dropped_is_a_change(recipe, capsys):
    Path("mine.py").write_text(LENGTH)
    command = ["run", "tiny.yaml", "--stages=ppo", "--rewards=mine.py:length", "--ppo.max_steps=1"]

    assert [main([*command, "--ppo.missing_eos_score=-1"]), main(command)] == [0, 2]
    assert "`ppo.missing_eos_score` was -1" in capsys.readouterr().err


def test_the_evaluation_samples_no_id_that_is_no_token():
    tokenizer, config = tiny.tokenizer(), SamplingConfig(temperature=3.0, response_length=20)
    task, policy = Task(tokenizer, tuple, frozenset(), 20), tiny.policy(vocab_size=len(tokenizer) + 40)

    episodes = sample_episodes(task, policy.to(tiny.DEVICE), [(2, 3)] * 20, config, 0, None)

    assert max(token for episode in episodes for token in episode.completion_ids) == len(tokenizer) - 1
