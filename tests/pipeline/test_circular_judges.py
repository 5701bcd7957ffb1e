"""A judge that the policies were trained to please gives no finding, however it is spelled."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from tiny_runs import stages

from trl_tldr.cli import main
from trl_tldr.data.pairs import write_rows
from trl_tldr.pipeline.context.circularity import why_circular
from trl_tldr.pipeline.running.reporting import read_results
from trl_tldr.report.findings import findings
from trl_tldr.report.results import headlines
from trl_tldr.runs.folder import RunFolder


def reason(judges, policy="ppo", **changes):
    """For the finished run, with these keys in its recipe."""
    recipe = RunFolder(Path("run")).recipe()
    recipe |= {key: recipe.get(key, {}) | own if isinstance(own, dict) else own for key, own in changes.items()}
    return why_circular(judges.split(","), Path("run"), recipe, [policy])


def store_judge(run, model, **keys):
    RunFolder(Path(run)).write("recipe.yaml", yaml.safe_dump({"model": model, "judge": {}} | keys))
    RunFolder(Path(run)).write_record("judge", {"settings": {"model": model}, "figures": {}})


def test_the_reward_that_was_trained_on_under_any_spelling(finished):
    shutil.copytree("run/reward", "copy")
    Path("run/reward/checkpoint-1").mkdir()
    Path("link").symlink_to("run/reward")
    spellings = ["reward", "reward:run/reward", "reward:./run/../run/reward/", f"reward:{Path('run/reward').resolve()}"]

    for judges in (*spellings, "reward:copy", "reward:link", "reward:run/reward/checkpoint-1", "openai:m,reward:copy"):
        assert "PPO was trained on" in reason(judges), judges
    assert reason("reward:run/reward", ppo={"rewards": ["copy"]})
    assert reason("reward:me/rm", reward={"hub_model_id": "me/rm"})
    assert reason("reward:org/RM", reward={"from": "hub/models--org--rm/snapshots/abc"})
    assert reason("reward:run/reward", "best", best={"kind": "best_of_n"})
    assert not reason("openai:m") and not reason("reward:run/reward", "dpo")
    assert not reason("reward", ppo={"rewards": ["reward", "checks.py:mine"], "reward_weights": [0, 1]})


def test_a_language_model_that_graded_or_labelled(finished):
    write_rows(Path("votes.jsonl"), [{"winner": "a", "judge": "hf:org/x + openai:m, on paraphrases by openai:w"}])
    labels = {"kind": "label", "start": "ppo", "judge": ["hf:org/x", "openai:m"]}
    ways = [
        {"rewards": [{"from": "openai:m", "args": {"base_url": "http://localhost:1/v1"}}]},
        {"labels": labels, "reward": {"labels": ["labels"]}},
        {"labels": labels, "dpo": {"labels": ["labels"]}, "ppo": {"start": "dpo", "rewards": ["checks.py:mine"]}},
        {"data": {"comparisons": "votes.jsonl"}},
    ]

    for changes in ways:
        assert all(reason(judge, **changes) for judge in ("openai:m", "openai:host/M-2025-01-31", "hf:org/m")), changes
        assert not reason("openai:m-mini", **changes) and not reason("openai:w", **changes)


def test_through_other_runs_and_later_reward_models_but_not_by_sharing_peoples_votes(finished):
    shutil.copytree("run", "earlier")
    later, votes = {"kind": "reward", "start": "reward"}, {"kind": "label", "start": "ppo", "ballot": True}

    assert reason("reward:earlier/reward", "theirs", theirs={"kind": "policy", "from": "earlier/ppo"})
    assert reason("reward", again=later, ppo={"rewards": ["again"]}) and reason("again", again=later)
    assert not reason("gold", votes=votes, reward={"labels": ["votes"]}, gold={"kind": "reward", "labels": ["votes"]})


def test_a_trained_judge_on_the_policys_base(finished, original):
    shutil.copytree(original / "base", "same")
    store_judge("a", "same"), store_judge("b", "org/base"), store_judge("c", "org/base-1b")
    store_judge("d", "org/other", judge={"start": "sft"}, sft={"from": "run/sft"})
    shutil.copytree("b/judge", "moved")

    assert "same base model" in reason("trained:a/judge", "dpo") and reason("trained:d/judge")
    assert reason("trained:b/judge", model="org/base") and reason("trained:moved", model="org/base")
    assert not reason("trained:b/judge") and not reason("trained:c/judge", model="org/base")


def test_it_is_named_and_shows_in_no_table_finding_or_headline(finished, capsys):
    shutil.copytree("run/reward", "copy")
    keys = ["--eval.judge=reward:run/reward", "--eval.judge_check_rows=null", "--eval.gold=reward:copy"]

    assert main(["eval", "tiny.yaml", *keys, "--eval.pool_size=2"]) == 0

    said, evaluation = capsys.readouterr(), stages()["eval"]
    assert "win rate" not in said.out and "`eval.judge` is circular" in said.err
    assert evaluation["judge"]["policies"] == {} and evaluation["judge"]["withheld"]["policies"]["ppo"]["judged"] == 6
    assert "gold" not in evaluation["overoptimization"]["curves"]["ppo"]["points"][0]

    # As a69e1f3 stored it, and read from another folder.
    record = json.loads(Path("run/eval/stage.json").read_text())
    judge = record["figures"]["judge"]
    judge |= judge.pop("withheld")
    del judge["circular"], record["figures"]["directions"], record["figures"]["overoptimization"]["circular"]
    shutil.copytree("run", "old")
    Path("old/eval/stage.json").write_text(json.dumps(record))
    for run in (read_results(Path("run")), read_results(Path("old"))):
        shown, doubts = map(" ".join, findings(run))
        assert "The judge is circular" in doubts and "The second opinion is circular" in doubts
        assert "win rate" not in shown + doubts and "by the second opinion" not in shown + doubts
        assert not any("win_rate" in name or "agreement" in name for name in headlines(run.stages, "eval"))
        shutil.rmtree("run", ignore_errors=True)


@pytest.mark.slow
def test_a_gold_stage_that_a_second_policy_trains_on_and_a_judge_stage_of_the_run(finished):
    more = {"gold": {"kind": "reward", "seed": 1}, "second": {"kind": "ppo", "rewards": ["gold"]}, "judge": {}}
    more |= {"extends": "tiny.yaml", "stages": [*more, "eval"], "eval": {"gold": "gold", "judge": "trained:run/judge"}}
    Path("more.yaml").write_text(json.dumps(more))
    shutil.rmtree("run/eval")

    assert main(["run", "more.yaml"]) == 0

    evaluation = stages()["eval"]
    assert "second was trained on what gold" in evaluation["overoptimization"]["circular"]
    assert "same base model" in evaluation["judge"]["circular"] and "ppo_gold_gain" not in headlines(stages(), "eval")
