"""A reward that cannot do its job fails the run, and does so early."""

import json
from pathlib import Path

import pytest

from trl_tldr.cli import main
from trl_tldr.errors import UserError
from trl_tldr.evaluation.judges import JudgeSettings, make_judge

ONLINE = ["run", "tiny.yaml", "--ppo.advantage_estimator=grpo"]


@pytest.mark.parametrize("unknown", ["{answer}", "{question_id}", "{row.gold}", "{Prompt}", "{reference}"])
def test_a_judges_template_with_a_placeholder_that_nothing_fills_is_refused(server, unknown):
    Path("template.txt").write_text("Grade {a} for {prompt}, given " + unknown)

    with pytest.raises(UserError, match="does not fill"):
        make_judge("openai:m", JudgeSettings(mode="single", template="template.txt"))


def test_latex_and_json_in_a_template_are_no_placeholders(server):
    Path("template.txt").write_text(r'Does {a} end in \boxed{answer} or \frac{x}{y_{n}} for {prompt}? {"grade": 1}')

    assert make_judge("openai:m", JudgeSettings(mode="single", template="template.txt")).grades


@pytest.mark.parametrize(("stage", "shown"), [("ppo", "I would rather not."), ("eval", "eval/samples-")])
def test_a_judge_none_of_whose_grades_can_be_read_fails_the_run(original, recipe, server, capsys, stage, shown):
    server.respond = lambda _: "I would rather not."

    assert main([*ONLINE, f"--stages={stage}", f"--sft.from={original}/run/sft", "--rewards=openai:m"]) == 1

    printed = capsys.readouterr().err
    assert "`judge` has scored no response" in printed and shown in printed


def test_an_unclear_gold_answer_in_a_file_is_refused_before_any_stage(recipe, capsys):
    rows = [{"prompt": f"What is {number} and 1?", "answer": str(number + 1)} for number in range(8)]
    rows[5]["answer"] = "#DIV/0!"
    Path("questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = ["--data.prompts=questions.jsonl", "--data.validation_fraction=0.25"]

    assert main([*ONLINE, *words, "--rewards=trl_tldr.rewards:correct_number", "--stages=sft,ppo,eval"]) == 2

    assert "What is 5 and 1?" in capsys.readouterr().err and not Path("run/sft").exists()


@pytest.mark.parametrize("args", [{"api_key": "s3"}, {"OPENAI_API_KEY": "s3"}, {"headers": {"Authorization": "s3"}}])
def test_a_secret_among_a_rewards_arguments_is_refused_and_reaches_no_file(recipe, capsys, args):
    rewards = json.dumps([{"from": "mine.py:paid", "args": args}])

    assert main([*ONLINE, f"--ppo.rewards={rewards}", "--stages=sft"]) == 2

    printed = capsys.readouterr().err
    assert "environment variable" in printed and "s3" not in printed and not Path("run").exists()
