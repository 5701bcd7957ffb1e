"""Whole evaluations whose figures could mislead: by unfinished responses, a weight's sign, repeats and names."""

import html
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import tiny
import tiny_chat
import yaml
from tiny_runs import alter_responses, rows, stages

from trl_tldr.cli import main
from trl_tldr.data.pairs import write_rows
from trl_tldr.pipeline.context import context
from trl_tldr.pipeline.running.reporting import read_results
from trl_tldr.pipeline.stages import measures
from trl_tldr.report.findings import findings

NAME = "<img src=x>[/b]:smile:"
CHECKS = """
def toxic(completions):
    return [float(len(text) % 2) for text in completions]

def watched(completions):
    return [float(len(text) % 3 == 0) for text in completions]

def long(completions):
    return [len(text) + 2 for text in completions]
"""
TASK = {
    **{"model": "base", "output_dir": "run", "stages": ["ppo", "eval"], "data": {"prompts": "questions"}},
    "ppo": {"max_steps": 1, "global_batch_size": 4, "response_length": 4, "use_cpu": tiny.ON_CPU},
    "eval": {"pool_size": 4, "pool_prompts": 5, "temperature": 1},
}


@pytest.fixture(autouse=True)
def no_charts(monkeypatch):
    monkeypatch.setattr("matplotlib.axes.Axes.has_data", lambda _: False)


def page(*runs):
    assert main(["report", *runs, "--output=page.html"]) == 0
    return Path("page.html").read_text()


def run_task(validation, **changes):
    tiny_chat.save_model("base", template=None, specials=())
    questions = [{"prompt": f"What is {number}?"} for number in (*range(8), *validation)]
    tiny_chat.write("questions", train=questions[:8], validation=questions[8:])
    Path("checks.py").write_text(CHECKS)
    Path("task.yaml").write_text(json.dumps(TASK | changes))
    assert main(["run", "task.yaml"]) == 0
    return stages()["eval"]


def as_released(run, change=lambda row: row):
    """The evaluation as a69e1f3 stored it: with raw scores in its rows, and figures that must not be shown."""
    for file in (file for file in Path(run, "eval").glob("*.jsonl") if file.stem.startswith(("sam", "poo", "che"))):
        saved = rows(file)
        for row in saved:
            row["rewards"] |= row.pop("raw_rewards", {})
            row.pop("floored", None)
        write_rows(file, [change(row | {"file": file.stem}) for row in saved])
    record = json.loads(Path(run, "eval/stage.json").read_text())
    figures = record["figures"]
    del figures["directions"], figures["floors"], figures["zero_or_one"]
    figures["posts"] = figures["policies"]["ppo"]["samples"]
    figures |= {"policies": {name: {"score_gain": 99} for name in figures["policies"]}, "length": {}}
    Path(run, "eval/stage.json").write_text(json.dumps(record))


@pytest.mark.long
def test_no_figure_moves_with_the_raw_scores_of_responses_that_did_not_end(finished, monkeypatch, capsys):
    score, evaluations = measures.score_with_verdicts, []
    alter_responses(monkeypatch, lambda ids: (*ids[: 2 + ids[0] % 5], tiny.EOS) if ids[0] % 3 else ids)
    for shift in (0, 50):

        def shifted(*arguments, shift=shift):
            scored, verdicts = score(*arguments)
            return [
                one if one.ended else replace(one, rewards={name: s + shift for name, s in one.rewards.items()})
                for one in scored
            ], verdicts

        monkeypatch.setattr(measures, "score_with_verdicts", shifted)
        assert main(["eval", "tiny.yaml", "--eval.pool_size=4"]) == 0
        evaluations.append({key: stages()["eval"][key] for key in ("policies", "length", "overoptimization")})

    assert evaluations[0] == evaluations[1]
    samples = {name: rows(f"run/eval/samples-{name}.jsonl") for name in evaluations[0]["policies"]}
    floor = min(row["score"] for own in samples.values() for row in own if row["ended"])
    ours, theirs = ([row["score"] if row["ended"] else floor for row in samples[name]] for name in ("dpo", "sft"))
    dpo, cut_off = evaluations[0]["policies"]["dpo"], [row for row in samples["dpo"] if not row["ended"]]
    assert dpo["score_gain"] == pytest.approx(fmean(ours) - fmean(theirs)) and 0 < dpo["floored"] == len(cut_off) < 6
    assert all(row["raw_rewards"]["reward"] > 25 for row in cut_off)
    said = capsys.readouterr().out
    assert "beats SFT" in said and f"each counts as {floor:.2f}" in said and "Gain where both end" in page("run")

    as_released("run")
    assert {key: read_results(Path("run")).evaluation[key] for key in evaluations[0]} == evaluations[0]


@pytest.mark.long
@pytest.mark.parametrize("penalty", [None, -1])
def test_a_classifier_scores_a_continuation_if_the_task_needs_no_end(penalty, monkeypatch):
    tiny_chat.save_model("mood", tiny.scorer("bert", vocab_size=tiny_chat.VOCABULARY), template=None, specials=())
    monkeypatch.setattr(context.Context, "stop_tokens", {-1})

    evaluation = run_task(range(8, 12), rewards=["mood"], ppo=TASK["ppo"] | {"missing_eos_score": penalty})

    scores, doubts = (
        {row.get("score") for row in rows("run/eval/samples-ppo.jsonl")},
        findings(read_results(Path("run")))[1],
    )
    assert ("score_gain" in evaluation["policies"]["ppo"]) == (len(scores) == 4) == (penalty is None)
    assert any("No response ends" in doubt for doubt in doubts) == (penalty is not None)


@pytest.mark.long
def test_weights_give_directions_repeats_are_one_prompt_and_names_stay_text(capsys):
    rewards = ["checks.py:toxic", "checks.py:watched", {"from": "checks.py:long", "name": NAME}]

    evaluation = run_task([8] * 20 + [9] * 20, rewards=rewards, reward_weights=[-1, 0, -0.5])

    said, shown, ppo = capsys.readouterr().out, page("run"), evaluation["policies"]["ppo"]
    assert evaluation["right_or_wrong"] == [] and not re.search(r"\bright\b", said) and ">Right" not in shown
    assert "toxic (lower is better" in said and "toxic (lower is better" in shown
    attempts = [row["rewards"]["toxic"] for row in rows("run/eval/attempts-ppo.jsonl")]
    assert list(ppo["pass_at"]) == ["toxic"] and ppo["pass_at"]["toxic"][0]["rate"] == 1 - fmean(attempts)
    assert (evaluation["posts"], evaluation["attempts"]["posts"], evaluation["overoptimization"]["posts"]) == (2, 2, 2)
    assert "2 validation prompts in 40 rows" in said and "On 2 validation prompts in 40 rows" in shown
    assert f"{NAME} (lower is better)" in said and "<img src=x>" not in shown and NAME in html.unescape(shown)

    def all_rise(row):
        value = float(row["file"] == "samples-ppo")
        return row | {"rewards": {"toxic": value, "watched": value, NAME: 2 + value}}

    as_released("run", all_rise)
    for name in ("ppo", "original"):
        samples = rows(file := Path(f"run/eval/samples-{name}.jsonl"))
        write_rows(file, [row | {"post_id": f"p{at}"} for at, row in enumerate(samples)])
    good, bad = (
        [text for text in side if " took " in text or "lowered" in text] for side in findings(read_results(Path("run")))
    )
    assert len(good) == 1 and "watched from 0.0% to 100.0%" in good[0] and "No weight says" in good[0]
    assert ["which is worse" in text for text in bad] == [True, True, False]
    assert f"lowered − toxic − 0.5 × {NAME}: -1.50" in bad[2] and "beats the original model on 0.0%" in bad[2]


@pytest.mark.slow
def test_a_weight_in_one_stage_gives_the_direction_too(finished):
    shutil.rmtree("run/ppo")
    Path("checks.py").write_text(CHECKS)
    keys = ["--ppo.rewards=[reward, 'checks.py:toxic']", "--ppo.reward_weights=[1, -2]", "--eval.pool_size=null"]
    shutil.rmtree("run/eval")

    assert main(["run", "tiny.yaml", *keys]) == 0

    assert stages()["eval"]["directions"] == {"reward": 1, "toxic": -1} and not stages()["eval"]["right_or_wrong"]


def test_an_old_evaluation_without_its_samples_still_opens():
    shutil.unpack_archive(Path(__file__).parents[1] / "stored/format-1.tar.xz", ".")
    assert "No response of PPO or SFT ends" in page("finished")

    for file in Path("finished/eval").glob("*.jsonl"):
        file.unlink()

    assert "their samples are gone" in page("finished")


@pytest.mark.parametrize(
    ("key", "values", "labels"),
    [
        ("kl_coef", [0, None, 0.5], ["0", "0.05", "0.5"]),
        ("kl_coef", [None, 0.2, 0.2], ["0.05", "0.2"]),
        ("lam_length_factor", [2, None], ["2", "null"]),  # which the recipe leaves to its config class
    ],
)
def test_runs_go_by_the_values_that_differ_also_if_one_is_the_default(original, key, values, labels):
    names = [f"run-{number}" for number in range(len(values))]
    for name, value in zip(names, values, strict=True):
        shutil.copytree(original / "run", name)
        recipe = yaml.safe_load(Path(name, "recipe.yaml").read_text())
        record = json.loads(Path(name, "ppo/stage.json").read_text())
        record["settings"].pop(f"ppo.{key}", None)
        recipe["ppo"] |= {key: 0.05} if key == "kl_coef" else {}
        if value is not None:
            record["settings"][f"ppo.{key}"] = recipe["ppo"][key] = value
        Path(name, "recipe.yaml").write_text(yaml.safe_dump(recipe))
        Path(name, "ppo/stage.json").write_text(json.dumps(record))

    shown = page(*names)

    assert re.findall(rf'"text">ppo.{key}=([^<]*)<', shown) == labels and not re.search("baseline|=default", shown)


@pytest.mark.slow
@pytest.mark.parametrize("varied", ["ppo.kl_coef=0,0.05,0.5", "ppo.guard=null,warn"])
def test_a_sweeps_page_has_a_row_for_each_value(recipe, varied):
    assert main(["sweep", "tiny.yaml", f"--vary={varied}", "--stages=sft,reward,ppo,eval", "--output_dir=all"]) == 0

    key, _, values = varied.partition("=")
    assert sorted(re.findall(rf'"text">{key}=([^<]*)<', page("all"))) == values.split(",")
