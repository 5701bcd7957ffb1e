"""A rubric as the reward of a run, and of a trainer."""

import json
import re
from pathlib import Path
from statistics import fmean

import datasets
import pytest
import tiny
import tiny_chat
from chat_server import KEY, answers_in, checks_last_word
from tiny_runs import rows, stages

import trl_tldr
from trl_tldr.cli import main
from trl_tldr.rewards import JudgeReward

RUBRIC = [{"text": "It has {letter}", "weight": 3, "name": "own"}, {"text": "It has e", "weight": -1}]
ROWS = [{"question": f"What is {number}?", "letter": "aot"[number % 3]} for number in range(8)]
RECIPE = {
    "model": "base",
    "output_dir": "run",
    "stages": ["ppo", "eval"],
    "data": {"prompts": "questions", "chat": True},
    "rewards": [{"from": "openai:m", "rubric": RUBRIC}],
    "trainer": {"max_steps": 2, "global_batch_size": 4, "use_cpu": tiny.ON_CPU, "logging_steps": 1},
    "ppo": {"num_generations": 2, "response_length": 7, "num_sample_generations": 0, "advantage_estimator": "grpo"},
    "eval": {"pool_size": 2, "temperature": 1},
}


@pytest.fixture(autouse=True)
def task(server):
    server.respond = checks_last_word
    tiny_chat.save_model("base")
    tiny_chat.write("questions", train=ROWS[:6], validation=ROWS[6:])


def command(verb="run", **changes):
    Path("task.yaml").write_text(json.dumps(RECIPE | changes))
    return [verb, "task.yaml"]


def by_hand(prompt, response):
    letter = "aot"[int(re.search(r"\d", str(prompt))[0]) % 3]
    return (3 * (letter in response) + ("e" not in response)) / 4


@pytest.mark.long
def test_a_rubric_trains_chooses_labels_and_evaluates_at_the_cost_that_was_shown(server, printed_json, capsys):
    more = {"best": {"kind": "best_of_n", "n": 3}, "stages": ["ppo", "best", "labels", "eval"]}
    more["labels"] = {"kind": "label", "pairs": 5, "samples": 3, "rewards": RECIPE["rewards"]}
    planned = {cost["stage"]: cost for cost in printed_json(*command("plan", **more))["judge_costs"]}
    assert not server.requests and not server.probes and not Path("run").exists()

    assert main(command(**more)) == 0

    # The evaluation has two prompts, and for each: three samples, three candidates, a pool of two and a last model.
    assert {name: cost["calls"] for name, cost in planned.items()} == {"ppo": 16, "labels": 30, "eval": 2 * 2 * 9}
    assert "In ppo, the reward `judge` makes about 16 calls to openai:m" in capsys.readouterr().err
    asked = [line["asked"]["messages"][0]["content"] for line in rows("run/ppo/calls.jsonl")]
    assert len(asked) == 16 and sum(map(len, asked)) / 4 == pytest.approx(planned["ppo"]["input_tokens"], rel=0.1)
    episodes = list(trl_tldr.Run.open("run").episodes("ppo"))
    for one in episodes:
        assert one["rewards"]["judge"] == by_hand(one["prompt"], one["completion"])
        assert one["verdicts"]["judge"][1]["value"] == ("e" in one["completion"])
    logged = json.loads(Path("run/ppo/trainer_state.json").read_text())["log_history"][0]
    assert logged["rewards/judge/criteria/it_has_e"] == fmean("e" in one["completion"] for one in episodes[:4])
    for pair in rows("run/labels/verdicts.jsonl"):
        lead = by_hand(pair["prompt"], pair["a"]) - by_hand(pair["prompt"], pair["b"])
        assert pair["winner"] == ("a" if lead > 0 else "b") or not lead
    samples, figures = rows("run/eval/samples-best.jsonl"), stages()["eval"]["policies"]["best"]["by_reward"]["judge"]
    assert [row["score"] for row in samples] == [by_hand(row["prompt"], row["summary"]) for row in samples]
    assert figures["criteria"]["it_has_e"]["mean"] == fmean("e" in row["summary"] for row in samples)
    assert not any(KEY.encode() in file.read_bytes() for file in Path("run").rglob("*") if file.is_file())


def test_a_changed_rubric_is_noticed_and_the_same_one_in_another_form_is_no_change(capsys):
    Path("r.json").write_text(json.dumps(RUBRIC))
    assert main(command(stages=["ppo"], rewards=[{"from": "openai:m", "rubric": "r.json"}])) == 0
    trl_tldr.run("task.yaml", {"rewards": [JudgeReward("openai:m", RUBRIC, patience=5)]})
    assert json.dumps(RUBRIC[1]["text"])[1:-1] in Path("run/recipe.yaml").read_text()

    Path("r.json").write_text(json.dumps([RUBRIC[0], RUBRIC[1] | {"weight": -2}]))

    assert main(["run", "task.yaml"]) == 2 and "ppo.rewards" in capsys.readouterr().err


@pytest.mark.long
def test_as_a_measure_of_which_less_is_better_an_unread_verdict_counts_as_met(server):
    measures = [{"from": "openai:m", "rubric": ["It has #", "It has ?"], "better": "lower"}]
    server.respond = lambda text: "Hm." if "It has ?" in text else "No"
    Path("rule.py").write_text("def tokens(completion_ids):\n    return list(map(sum, completion_ids))\n")

    assert main(command(rewards=["rule.py:tokens"], measures=measures)) == 0

    figures = stages()["eval"]["policies"]["original"]["by_reward"]["judge"]
    assert (figures["mean"], figures["unread"], figures["verdicts"]) == (0.5, 2, 4)


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ({"from": "openai:m", "rubric": "rules"}, "What is 7?"),
        ({"from": "openai:m", "rubric": ["It is {answer}."]}, "no such column"),
        ({"from": "base", "rubric": ["Fine."]}, "is for a judge"),
    ],
)
def test_a_mistake_is_refused_before_training(server, capsys, entry, words):
    cells = [row | {"rules": [{"text": "Fine.", "weight": "high" if row is ROWS[7] else 1}]} for row in ROWS]
    tiny_chat.write("questions", train=cells[:6], validation=cells[6:])

    assert main(command(rewards=[entry])) == 2

    assert words in capsys.readouterr().err and not server.requests and not Path("run/ppo").exists()


def test_a_trainer_gives_it_every_column_its_name_and_its_direction(server):
    """Both rewards have the same name, and the second's verdicts on `?` cannot be read."""
    server.respond = lambda text: "Hm." if "It has ?" in text else checks_last_word(text)
    prompts = datasets.Dataset.from_list([{"prompt": tiny_chat.said("Hi"), "completion": tiny_chat.said("e", first=1)}])
    rewards = [JudgeReward("openai:m", rubric) for rubric in (["It has {completion}"], ["It has ?", "It has \u2603"])]
    settings = {"num_generations": 4, "per_device_train_batch_size": 4, "max_completion_length": 5, "max_steps": 1}
    args = trl_tldr.GRPOConfig(
        "out", reward_weights=[1, -1], logging_steps=1, use_cpu=tiny.ON_CPU, bf16=False, **settings
    )
    trainer = trl_tldr.GRPOTrainer("base", rewards, args, prompts)

    trainer.train()

    logged = trainer.state.log_history[0]
    responses = [answers_in(one["messages"][0]["content"])[0] for one in server.requests[:4]]
    assert logged["rewards/judge/criteria/it_has_completion"] == fmean("e" in text for text in responses)
    assert (logged["rewards/judge_2/mean"], logged["rewards/judge_2/unread_rate"]) == (0.5, 0.5)
