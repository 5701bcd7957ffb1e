"""What a reward function is given, what it may return, and TRL's own rewards run for real."""

import json
from functools import partial
from pathlib import Path

import pytest
import tiny
import trl.rewards
from ppo_helpers import ppo, tokens_in

from trl_tldr.errors import RunStopped, UserError
from trl_tldr.models.sequences import Sequences
from trl_tldr.rewards import correct_number
from trl_tldr.rewards.scorers import FunctionReward
from trl_tldr.rewards.weighted import Rewards
from trl_tldr.rollouts.episode import episodes_from_data
from trl_tldr.trainers.ppo import watch


def scored(functions, texts, **columns):
    rewards = Rewards([FunctionReward(name, 1.0, own) for name, own in functions.items()], tiny.tokenizer(), None)
    rows = [{"prompt": "w2"} | {name: own[at] for name, own in columns.items()} for at in range(len(texts))]
    sequences = Sequences.of([[2]] * len(texts), [[5] * (at + 3) for at in range(len(texts))])
    episodes = rewards.score(episodes_from_data(rows, sequences, texts))
    return {name: [episode.rewards[name] for episode in episodes] for name in functions}, rewards.log


@pytest.mark.parametrize("result", [{0: 5.0, 1: 7.0}, {"1": 0, "2": 0}, {1.0, 2.0}, "12", [{"score": 1}] * 2, 3.0])
def test_a_result_that_is_no_list_of_numbers_is_refused(result):
    with pytest.raises(UserError, match="must return a list"):
        scored({"mine": lambda completions: result}, ["a", "b"])


def test_a_function_that_changes_its_arguments_changes_no_row_and_no_other_rewards_view():
    def greedy(prompts, completions, completion_ids, tests):
        for prompt, reply, ids, own in zip(prompts, completions, completion_ids, tests, strict=True):
            prompt.append(reply.pop()), ids.clear(), own["cases"].pop()
        return [0.0] * len(prompts)

    def counting(prompts, tests):
        return [len(prompt) + len(own["cases"]) for prompt, own in zip(prompts, tests, strict=True)]

    rows = [{"prompt": [{"role": "user", "content": "w4"}], "tests": {"cases": [1, 2]}}]
    before = json.dumps(rows)

    trainer = ppo({"max_steps": 2}, dataset=rows, reward_model=[greedy, counting])

    assert tiny.logged(trainer, "rewards/counting/mean") == [3, 3] and json.dumps(rows) == before


@pytest.mark.parametrize("split", ["dataset", "eval_dataset"])
def test_an_unclear_gold_answer_is_refused_before_training_with_its_row(split):
    good = [{"prompt": "w2", "answer": "4"}] * 20
    data = {"dataset": good, split: [*good, {"prompt": "w7 w8", "answer": "10,5"}]}

    with pytest.raises(UserError, match=r"'w7 w8'.*'10,5'"):
        ppo(reward_model=correct_number, **data)
    assert not Path("out/rollouts").exists()


@pytest.mark.parametrize(("others", "steps", "stops_at"), [([], 50, 8), ([tokens_in], 50, 12), ([tokens_in], 2, 8)])
def test_a_reward_that_scores_nothing_stops_the_run_with_an_example(monkeypatch, others, steps, stops_at):
    monkeypatch.setattr(watch, "PATIENCE", 8)
    monkeypatch.setattr(watch, "PATIENCE_AMONG_OTHERS", 12)

    def silent(completions, log_extra):
        log_extra("reply", ["I cannot say."] * len(completions))
        return [None] * len(completions)

    settings = {"max_steps": steps, "per_device_train_batch_size": 4}
    with pytest.raises(
        RunStopped, match=rf"`silent` has scored no response to {stops_at} prompts.*'w2 w3'.*cannot say"
    ):
        ppo(settings, dataset=[{"prompt": "w2 w3"}], reward_model=[*others, silent])


def test_a_reward_of_weight_zero_may_score_nothing():
    rewards = [tokens_in, lambda completions: [None] * len(completions)]

    assert ppo({"reward_weights": [1, 0]}, reward_model=rewards).state.global_step > 0


@pytest.mark.slow
def test_each_of_trls_rewards_scores_and_its_accuracy_rewards_take_numbers():
    pytest.importorskip("math_verify")
    made = {
        "get_cosine_scaled_reward": {"max_len": 1000},
        "get_repetition_penalty_reward": {"ngram_size": 1},
        "get_soft_overlong_punishment": {"max_completion_len": 5, "soft_punish_cache": 2},
    }
    names = [name for name in trl.rewards.__all__ if callable(getattr(trl.rewards, name))]
    functions = {name: getattr(trl.rewards, name) for name in names}
    functions |= {name: functions[name](**arguments) for name, arguments in made.items()}
    texts = [rf"<think>Hm.</think> $\boxed{{{number}}}$" for number in ("42", "0.00001", "41")]

    scores, log = scored(functions, texts, solution=[42, 1e-05, 42])

    assert scores == {
        "accuracy_reward": [1, 1, 0],
        "reasoning_accuracy_reward": [1, 1, 0],
        "get_cosine_scaled_reward": pytest.approx([1, 1, -1], abs=1e-3),
        "think_format_reward": [1, 1, 1],
        "get_repetition_penalty_reward": pytest.approx([-2 / 3, -3 / 4, -4 / 5]),
        "get_soft_overlong_punishment": [0, -0.5, -1],
    }
    assert [len(column) for column in log.columns.values()] == [3] * 6


def test_two_rewards_that_log_the_same_column_each_get_their_own():
    def noting(completions, log_extra):
        log_extra("note", completions)
        return [0.0] * len(completions)

    trainer = ppo(eval_dataset=[{"prompt": "w2"}], reward_model=[noting, noting])
    trainer.generate_completions()

    [row] = map(json.loads, Path(f"out/samples/step-{trainer.state.global_step}.jsonl").read_text().splitlines())
    assert row["note"] == row["noting_2/note"]


def test_a_bound_argument_wins_over_a_column_and_a_misspelt_one_is_refused():
    def limited(completions, limit=0):
        return [limit] * len(completions)

    assert scored({"limited": partial(limited, limit=50)}, ["a"], limit=[3])[0] == {"limited": [50]}
    with pytest.raises(UserError, match="no argument `limti`"):
        FunctionReward("limited", 1.0, limited, {"limti": "limit"}).names_taken(["completions", "limti"])


def test_reasoning_that_the_template_opened_is_no_answer_until_it_is_closed():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<think>"])
    prompts = [[2, len(tokenizer) - 1]] * 2 + [[2]]
    texts = ["Perhaps 18", "Hm.</think>18", "Perhaps 18"]
    episodes = episodes_from_data([{"answer": 18}] * 3, Sequences.of(prompts, [[5]] * 3), texts)

    episodes = Rewards([FunctionReward("right", 1.0, correct_number)], tokenizer, None).score(episodes)

    assert [episode.rewards["right"] for episode in episodes] == [0, 1, 1]
