"""Did it work? The answer for a policy whose samples are made up, so that the right one is known."""

import random

import pytest

from trl_tldr.audits import length_audit
from trl_tldr.audits.collapse import with_collapse
from trl_tldr.audits.evaluation import counted_samples, sample_metrics, verdict_metrics
from trl_tldr.report.browser import comparisons
from trl_tldr.report.collapse import collapse_warnings
from trl_tldr.report.findings import findings, main_doubts
from trl_tldr.report.results import Results
from trl_tldr.report.verdicts import verdicts
from trl_tldr.rollouts.scoring import Scoring

PROMPTS, CLEAN = 200, {"reasons": []}


def run_with(shifts, weights, measures=(), longer=0, paid_for_length=0.0, recipe=None):
    """`shifts` says by how much training moves each reward. Each also pays for a response's length."""
    draw, samples = random.Random(0), {"original": [], "ppo": []}
    for prompt in range(PROMPTS):
        noise = {name: draw.gauss(0, 1) for name in shifts}
        for name, rows in samples.items():
            tokens = draw.randrange(10, 50) + longer * (name == "ppo")
            rewards = {
                reward: noise[reward] + draw.gauss(0, 0.01) * abs(shift) + shift * (name == "ppo")
                for reward, shift in shifts.items()
            }
            rewards = {reward: value + paid_for_length * tokens for reward, value in rewards.items()}
            rows.append({"post_id": str(prompt), "prompt": f"p{prompt}", "summary": f"a{prompt}", "tokens": tokens})
            rows[-1] |= {"ended": True, "rewards": rewards}
    directions = {name: -1 if weights.get(name, 1) < 0 else 1 for name in shifts}
    scoring = Scoring(weights, directions, [], measures=list(measures))
    samples, _ = counted_samples(samples, scoring)
    rows = {f"samples-{name}": own for name, own in samples.items()}
    evaluation = {"models": list(samples), "baseline": "original", "temperature": 1}
    evaluation |= sample_metrics(samples, "original", scoring) | {"length": length_audit(rows, baseline="original")}
    recipe = {"original": {}, "ppo": {}} | (recipe or {})
    return Results("run", recipe, {"original": {}, "ppo": {"kept_step": 2}, "eval": evaluation}, {}, rows)


@pytest.mark.parametrize(
    ("settings", "answer"),
    [
        ({"shifts": {"r": 1}, "weights": {"r": 1}}, "By the reward alone"),
        ({"shifts": {"r": 0}, "weights": {"r": 1}}, "Not surely"),
        ({"shifts": {"r": -1}, "weights": {"r": 1}}, "No"),
        ({"shifts": {"r": -1}, "weights": {"r": -1}}, "By the reward alone"),
        ({"shifts": {"r": 1, "s": 3}, "weights": {"r": 1, "s": -1}}, "No"),
        ({"shifts": {"r": 1, "m": 1}, "weights": {"r": 1}, "measures": ["m"]}, "Yes"),
        ({"shifts": {"r": 1, "m": 0}, "weights": {"r": 1}, "measures": ["m"]}, "By the reward alone"),
        ({"shifts": {"r": 1, "m": 1, "n": -1}, "weights": {"r": 1}, "measures": ["m", "n"]}, "In doubt"),
        ({"shifts": {"r": -1, "s": 3}, "weights": {"r": 1, "s": 1}}, "In doubt"),
        ({"shifts": {"m": 1}, "weights": {}, "measures": ["m"]}, "Yes"),
        ({"shifts": {"m": 0}, "weights": {}, "measures": ["m"], "longer": 10, "paid_for_length": 0.1}, "In doubt"),
        ({"shifts": {"r": 0, "s": 0}, "weights": {"r": 1, "s": 1}, "longer": 10, "paid_for_length": 0.1}, "In doubt"),
    ],
)
def test_the_answer_follows_the_rewards_the_measures_and_length(settings, answer):
    [verdict] = verdicts(run_with(**settings))

    assert (verdict.policy, verdict.answer) == ("ppo", answer)


@pytest.mark.parametrize(
    ("wins", "card", "answer"),
    [
        (0.8, CLEAN, "Yes"),
        (1, CLEAN, "Yes"),
        (0.8, {"reasons": ["its lead may be luck"]}, "By the reward alone"),
        (0.8, None, "By the reward alone"),
        (0.2, None, "In doubt"),
    ],
)
def test_any_judge_can_speak_against_a_gain_but_only_a_checked_one_confirms_it(wins, card, answer):
    run, draw = run_with({"r": 1}, {"r": 1}), random.Random(0)
    winners = ["a" if draw.random() < wins else "b" for _ in range(PROMPTS)]
    judged = [
        {"post_id": str(at), "prompt": f"p{at}", "a": "x" * draw.randrange(5, 50), "b": "y" * draw.randrange(5, 50)}
        | {"winner": winner, "orders": {"ab": winner, "ba": winner}}
        for at, winner in enumerate(winners)
    ]
    samples = {name: run.samples(name) for name in run.policies}
    run.evaluation["judge"] = verdict_metrics({"ppo": judged}, samples, "original", "original")
    run.evaluation["judge"] |= {"against": "original", "card": card}

    [verdict] = verdicts(run)

    assert verdict.answer == answer
    assert verdict.figures[1].gains["ppo"].value == pytest.approx(winners.count("a") / PROMPTS - 0.5)


def test_a_measure_that_people_do_not_bear_out_confirms_nothing():
    run = run_with({"r": 1, "m": 1}, {"r": 1}, ["m"])
    check = {"pairs": 100, "agreement": 0.5, "interval": [0.4, 0.6], "at_equal_length": 0.5}
    run.evaluation["measure_agreement"] = {"m": check | {"interval_at_equal_length": [0.4, 0.6]}}

    assert verdicts(run)[0].answer == "By the reward alone"


def test_a_stage_with_a_reward_of_its_own_is_judged_by_that():
    run = run_with({"r": 0, "own": 1}, {"r": 1})
    assert verdicts(run)[0].answer == "Not surely"

    run.stages["ppo"]["last_log"] = {"rewards/own/mean": 1.0}

    assert [(one.answer, one.figures[0].title) for one in verdicts(run)] == [("By the reward alone", "own")]


def test_the_baseline_is_compared_with_the_original_model():
    run = run_with({"r": 1}, {"r": 1})
    samples = {"original": run.samples("original"), "sft": run.samples("ppo")}
    evaluation = sample_metrics(samples, "sft", Scoring({"r": 1}, {"r": 1})) | {"baseline": "sft"}

    [verdict] = verdicts(Results("run", {}, {"eval": evaluation}, {}, {}))

    assert (verdict.policy, verdict.start, verdict.answer) == ("sft", "original", "By the reward alone")
    assert verdict.figures[0].gains["sft"].value == pytest.approx(1, abs=0.01)


def test_a_ppo_stage_goes_by_its_algorithm():
    run = run_with({"r": 1}, {"r": 1}, recipe={"ppo": {"advantage_estimator": "grpo"}})

    assert findings(run)[0][0].startswith("GRPO took r from")


def test_a_sign_of_a_hack_is_the_first_doubt_and_a_choice_on_the_reported_rows_is_one():
    run = run_with({"r": 1, "m": -1}, {"r": 1}, ["m"], recipe={"ppo": {"load_best_model_at_end": True}})
    run.stages["ppo"]["flat_rewards"] = ["one", "two"]

    first, second, third = main_doubts(run)

    assert "surely worse" in first and "chosen on the validation rows" in second and "one set no response" in third
    run.recipe["ppo"]["choose_on"] = "train"
    assert not any("chosen on" in doubt for doubt in findings(run)[1])


@pytest.mark.parametrize("weights", [{"r": 1}, {"r": 1, "s": 1}])
def test_a_policy_that_was_trained_beside_the_baseline_is_compared_with_it_and_blamed_for_no_fall(weights):
    run = run_with({"r": -1, "s": -1, "m": -1}, weights, ["m"])
    recipe = {
        "other": {"kind": "sft"},
        "after-other": {"kind": "ppo", "start": "other"},
        "without-sft": {"kind": "ppo", "start": "original"},
        "ppo": {},
        "second": {"kind": "sft", "start": "ppo"},
        "on-labels": {"kind": "sft", "labels": ["label"]},
    }
    samples = dict.fromkeys(["original", "sft"], run.samples("original")) | dict.fromkeys(recipe, run.samples("ppo"))
    scoring = Scoring(weights, dict.fromkeys("rsm", 1), [], measures=["m"])
    evaluation = sample_metrics(samples, "sft", scoring) | {"baseline": "sft", "temperature": 1}
    rows = {f"samples-{name}": own for name, own in samples.items()}
    run = Results("run", recipe | {"original": {}}, {"eval": evaluation}, {}, rows)

    answers = [(one.policy, one.answer) for one in verdicts(run) if one.policy != "sft"]

    assert answers[:3] == [("ppo", "No"), ("second", "No"), ("on-labels", "No")]
    assert answers[3:] == [(name, "Behind SFT") for name in ("other", "after-other", "without-sft")]
    shown, doubts = findings(run)
    assert {doubt.split()[0] for doubt in doubts if "own stage" not in doubt} == {"PPO", "second", "on-labels"}
    assert not any(word in text for text in shown if "other" in text for word in ("took", "lowered"))
    shown_side_by_side = [[list(samples)[at] for at in choice] for choice in comparisons(run)[0]["choices"]]
    assert shown_side_by_side[0] == ["sft", "on-labels"]
    assert shown_side_by_side[4:] == [["original", "other"], ["other", "after-other"], ["original", "without-sft"]]


def test_a_collapsed_answer_is_shortened_between_words():
    run = run_with({"r": 1}, {"r": 1})
    samples = {name: run.samples(name) for name in run.policies}
    for row in samples["ppo"]:
        row["summary"] = "elephant " * 50
    run.evaluation.update(with_collapse(run.evaluation, samples, "original"))

    [warning] = collapse_warnings(run)

    assert set(warning.examples[0]["After"].split()) == {"elephant", "[…]"}


@pytest.mark.parametrize(
    ("shift", "answer", "relation"),
    [(0.5, "In doubt", "surely worse"), (1, "Yes", "no sure change"), (2, "Yes", "surely better")],
)
def test_a_later_stage_is_also_measured_from_its_own_start(shift, answer, relation):
    first, second = (run_with({"r": by, "m": 1}, {"r": 1}, ["m"]) for by in (1, shift))
    samples = {"original": first.samples("original"), "warm": first.samples("ppo"), "ppo": second.samples("ppo")}
    scoring = Scoring({"r": 1}, {"r": 1, "m": 1}, [], measures=["m"])
    evaluation = sample_metrics(samples, "original", scoring) | {"baseline": "original"}
    recipe = {"original": {}, "warm": {"kind": "ppo"}, "ppo": {"start": "warm"}}
    run = Results("run", recipe, {"eval": evaluation}, {}, {f"samples-{name}": own for name, own in samples.items()})

    warm, later = verdicts(run)

    assert (warm.answer, warm.own_part, later.answer) == ("Yes", None, answer)
    assert f"changed r by {shift - 1:+.2f}" in later.own_part.text and later.own_part.text.endswith(f"{relation}.")
    assert (later.own_part.text in findings(run)[1]) == (shift < 2)


def test_a_gain_with_other_tools_than_the_starts_is_in_doubt():
    run = run_with({"r": 1, "m": 1}, {"r": 1}, ["m"])
    run.evaluation["tools"] = {"original": ["a", "b"], "ppo": ["b", "a"]}
    assert verdicts(run)[0].answer == "Yes"

    run.evaluation["tools"]["original"] = []

    assert verdicts(run)[0].answer == "In doubt"


@pytest.mark.parametrize(("shifts", "is_said"), [((2, 1), True), ((1, -1), False), ((-1, -2), False)])
def test_the_leader_is_set_against_the_true_runner_up(shifts, is_said):
    first, second = (run_with({"r": by}, {"r": 1}) for by in shifts)
    samples = {"sft": first.samples("original"), "ppo": first.samples("ppo"), "dpo": second.samples("ppo")}
    evaluation = sample_metrics(samples, "sft", Scoring({"r": 1}, {"r": 1})) | {"baseline": "sft"}
    run = Results("run", {}, {"eval": evaluation}, {}, {f"samples-{name}": own for name, own in samples.items()})

    assert any(text.startswith("PPO scores highest, surely ahead of DPO") for text in findings(run)[0]) == is_said


def test_a_reward_that_is_the_same_for_every_response_is_the_first_doubt():
    run = run_with({"r": 0}, {"r": 1})
    assert "every response" not in main_doubts(run)[0]

    for row in (*run.samples("original"), *run.samples("ppo")):
        row["rewards"]["r"] = 2 / 3

    assert main_doubts(run)[0] == "r gave every response 0.67, so it tells none from another."
