"""Whole runs with a classifier as the reward, with measures, and on a test set."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from random import Random
from statistics import fmean

import datasets
import pytest
import tiny
import tiny_chat
from tiny_classifiers import plain_output, save_bert
from tiny_runs import rows, stages

from trl_tldr.audits.evaluation import counted_samples, sample_metrics
from trl_tldr.audits.measures import measure_agreement
from trl_tldr.cli import main
from trl_tldr.data.sources import TEST, open_source
from trl_tldr.errors import UserError
from trl_tldr.pipeline.running.reporting import read_results
from trl_tldr.report.findings import findings
from trl_tldr.report.results import headlines, spreads
from trl_tldr.report.variants import spread_table
from trl_tldr.rollouts.scoring import Scoring

RECIPE = f"""
model: base
output_dir: run
stages: [ppo, best_of_n, eval]
data: {{prompts: prompts}}
rewards: [{{from: mood, label: glad}}]
measures:
  - counts.py:is_even
  - {{from: "trl_tldr.rewards:log_perplexity", args: {{model: base}}, better: lower}}
ppo: {{max_steps: 1, global_batch_size: 4, num_generations: 2, response_length: 3, num_sample_generations: 0,
  learning_rate: 1e-2, use_cpu: {tiny.ON_CPU}, guard_reward_model: {{from: mood, label: calm}}}}
best_of_n: {{n: 2}}
eval: {{pool_size: 2, pool_prompts: 2, temperature: 1}}
"""
COUNTS = """
def is_even(completion_ids):
    print(len(completion_ids), file=open("calls.txt", "a"))
    return [float(sum(ids) % 2 == 0) for ids in completion_ids]
"""
RULES = """
def fives(completions):
    return [text.count("w5") for text in completions]

def sevens(completions):
    return [text.count("w7") for text in completions]

def on_topic(completions, topic):
    return [float(one) for one in topic]

def by_keywords(completions, **columns):
    return on_topic(completions, columns["topic"])
"""
PROMPTS = [{"prompt": f"w{number} w3"} for number in range(4, 20)]


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    folder = tmp_path_factory.mktemp("measured")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("trl_tldr.pipeline.running.runner.write_report", lambda *_: None)
        tiny.tokenizer().save_pretrained("base")
        tiny.policy().save_pretrained("base")
        save_bert("mood")
        tiny_chat.write("prompts", train=PROMPTS[:8], validation=PROMPTS[8:12])
        Path("counts.py").write_text(COUNTS)
        Path("task.yaml").write_text(RECIPE)
        assert main(["run", "task.yaml"]) == 0
    return folder


@pytest.fixture
def copied(done):
    shutil.copytree(done, ".", dirs_exist_ok=True)


def test_a_classifier_scores_responses_that_do_not_end(done):
    samples = rows(done / "run/eval/samples-ppo.jsonl")
    texts = [f"{row['prompt']} {row['summary']}" for row in samples]
    expected = [plain_output(done / "mood", text).softmax(0)[2].item() for text in texts]
    assert [row["score"] for row in samples] == pytest.approx(expected, abs=1e-5)
    assert not all(row["ended"] for row in samples) and stages(done / "run")["eval"]["floors"] == {}
    assert read_results(done / "run").recipe["ppo"]["missing_eos_score"] is None


def test_only_the_evaluation_calls_a_measure(done):
    evaluation = stages(done / "run")["eval"]
    assert (done / "calls.txt").read_text().split() == ["12"]  # four prompts, and three policies
    assert evaluation["measures"] == ["is_even", "log_perplexity"] and evaluation["scored_by"] == {"glad": 1}
    assert evaluation["directions"] == {"glad": 1, "is_even": 1, "log_perplexity": -1}


def test_a_sweeps_table_shows_the_measures(done):
    mean = fmean(row["rewards"]["log_perplexity"] for row in rows(done / "run/eval/samples-ppo.jsonl"))
    group = {"subjects": ["ppo"], "figures": spreads([headlines(stages(done / "run"), "eval")])}
    table = spread_table([group], [{"variant": "a"}])
    assert table.rows[0][table.columns.index("log_perplexity (measure)")] == f"{mean:.3f}"


def test_new_measures_outdate_only_the_evaluation_and_a_new_label_the_training(copied, capsys):
    assert main(["run", "task.yaml", "--measures", "trl_tldr.rewards:positive_by_lexicon"]) != 0
    assert "The eval stage" in capsys.readouterr().err
    assert main(["eval", "run", "--measures", "trl_tldr.rewards:positive_by_lexicon"]) == 0
    assert "positive_by_lexicon (never trained on)" in capsys.readouterr().out
    assert "positive_by_lexicon (never trained on)" in Path("run/report.html").read_text()
    assert main(["run", "task.yaml", "--rewards", "[{from: mood, label: sad}]"]) != 0
    assert "The ppo stage" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("measures", "[{from: ./mood, label: sad}]", "would be circular"),
        ("measures", "[{from: 'trl_tldr.rewards:relevance', args: {model: mood, label: sad}}]", "would be circular"),
        ("rewards", "[{from: 'trl_tldr.rewards:relevance', args: {model: ./base}}]", "would be circular"),
        ("rewards", "counts.py:is_even", "would be circular"),
        ("ppo.teacher", "base", "would be circular"),
        ("measures", "[{from: 'trl_tldr.rewards:relevance', args: {model: prompts}}]", "Cannot load 'prompts'"),
        ("measures", "trl_tldr.rewards:relevance", "'model'"),
        ("measures", "[{from: 'counts.py:is_even', better: less}]", "`measures.better` cannot be"),
        ("measures", "[{from: 'counts.py:is_even', args: {api_key: a}}]", "looks like a secret"),
        ("measures", "reward", "no reward stage that the run has"),
        ("rewards", "[{from: 'counts.py:is_even', better: lower}]", "negative weight"),
        ("rewards", "[{from: 'counts.py:is_even', label: a}]", "is a function, and only a classifier"),
        ("rewards", "[{from: 'hf:base', label: a}]", "is a judge, and only a classifier"),
        ("rewards", "[{from: mood, reads: completion}]", "has no `label`"),
        ("rewards", "mood", "has the labels sad, calm, Glad"),
        ("eval.prompts", "missing.jsonl", "does not exist"),
        ("eval.prompts", "prompts/train.jsonl", "also in the training data"),
    ],
)
def test_a_mistake_shows_before_training(copied, capsys, key, value, message):
    assert main(["run", "task.yaml", "--output_dir", "new", f"--{key}", value]) != 0
    assert message in capsys.readouterr().err and not Path("new/ppo").exists()


def test_a_shipped_function_with_other_args_is_no_measure(copied, capsys):
    trained, measured = "trl_tldr.rewards:own_words", "[{from: 'trl_tldr.rewards:own_words', args: {enough: 5}}]"
    assert main(["run", "task.yaml", "--output_dir", "new", "--rewards", trained, "--measures", measured]) != 0
    assert "rewarded by the same function" in capsys.readouterr().err


def test_measures_are_checked_against_the_comparisons(copied, capsys):
    Path("rules.py").write_text(RULES)
    sides = [("w5 w6", "w7"), ("w5", "w6 w7"), ("w6 w6", "w5"), ("w6", "w7")]
    pairs = [{"prompt": f"w{20 + at} w4", "chosen": a, "rejected": b} for at, (a, b) in enumerate(sides)]
    tiny_chat.write("pairs", train=[pairs[0] | {"prompt": "w4"}], validation=pairs)
    tiny_chat.write("topics", test=[row | {"topic": 1} for row in PROMPTS[12:]])
    measures = "[rules.py:fives, {from: 'rules.py:sevens', better: lower}, rules.py:on_topic, rules.py:by_keywords]"

    assert main(["eval", "run", "--data.comparisons=pairs", "--eval.prompts=topics", "--measures", measures]) == 0

    checks = stages()["eval"]["measure_agreement"]
    assert checks["fives"]["agreement"] == (1 + 1 + 0 + 0.5) / 4
    assert checks["sevens"]["agreement"] == (1 + 1 + 0.5 + 1) / 4
    assert (checks["on_topic"]["pairs"], checks["on_topic"]["unscored"]) == (0, 4)
    unread = {"on_topic": [None, None], "by_keywords": [None, None]}
    assert rows("run/eval/pairs.jsonl")[2]["measures"] == {"fives": [0, 1], "sevens": [0, 0]} | unread
    said = " ".join(capsys.readouterr().out.split())
    assert "fives agrees with 62.5%" in said and "on_topic does not apply to the validation comparisons" in said


@pytest.mark.parametrize("sees_quality", [False, True])
def test_a_measure_of_length_alone_agrees_by_chance_at_equal_length(sees_quality):
    random, pairs = Random(0), []
    for post in range(1500):
        sides = [(random.randint(20, 120), random.gauss(0, 30)) for _ in range(2)]  # length and quality
        sides.sort(key=lambda side: -sum(side))
        scores = [length + (quality if sees_quality else random.gauss(0, 30)) for length, quality in sides]
        texts = {"chosen": "a" * sides[0][0], "rejected": "b" * sides[1][0]}
        pairs.append(texts | {"post": post, "measures": {"guess": scores}})
    check = measure_agreement(pairs, "guess", 1)
    assert check["interval"][0] > 0.6
    assert check["at_equal_length"] == pytest.approx(1 if sees_quality else 0.5, abs=0.04)


@pytest.mark.parametrize("beyond_length", [0, 1])
def test_a_measures_gain_that_is_only_length_is_a_doubt(done, beyond_length):
    def samples(moved):
        random = Random(moved)
        lengths = [random.choices([5, 10], [3 - 2 * moved, 1 + 2 * moved])[0] for _ in range(200)]
        rewards = [{"glad": moved + at % 2, "fit": size + moved * beyond_length} for at, size in enumerate(lengths)]
        row = {"ended": True, "summary": str(moved)}
        return [row | {"prompt": str(at), "tokens": lengths[at], "rewards": own} for at, own in enumerate(rewards)]

    shown, doubts = findings_of(done, samples, Scoring({"glad": 1.0}, {"glad": 1, "fit": 1}, measures=["fit"]))
    [sentence] = [text for text in (shown if beyond_length else doubts) if text.startswith("At equal length")]
    assert f"{beyond_length}.00 (" in sentence and ("only length" in sentence) != beyond_length


def findings_if(done, loss_change, ended=(False, False)):
    """The reward has surely risen, on 20 prompts."""

    def samples(moved):
        noises = (0.01 * (number % 3 - 1) * moved for number in range(20))
        rewards = [{"glad": 0.2 + moved / 2 + noise, "loss": 3 + moved * loss_change + noise} for noise in noises]
        row = {"tokens": 3, "ended": ended[moved], "summary": str(moved)}
        return [row | {"prompt": str(at), "rewards": own} for at, own in enumerate(rewards)]

    return findings_of(done, samples, Scoring({"glad": 1.0}, {"glad": 1, "loss": -1}, measures=["loss"]))


def findings_of(done, samples, scoring):
    counted, _ = counted_samples({"original": samples(0), "ppo": samples(1)}, scoring)
    run = read_results(done / "run")
    evaluation = run.evaluation | sample_metrics(counted, "original", scoring)
    files = {f"samples-{name}": own for name, own in counted.items()}
    return findings(replace(run, stages={"eval": evaluation}, rows=files))


@pytest.mark.parametrize(("change", "verdict"), [(0, "no sure change"), (-1, "surely better")])
def test_a_measure_that_holds_or_improves_is_no_doubt(done, change, verdict):
    shown, doubts = findings_if(done, change)
    assert doubts == [] and any("never trained on loss" in text and verdict in text for text in shown)


def test_a_measure_that_worsens_as_the_reward_rises_is_a_doubt(done):
    [doubt] = findings_if(done, 1)[1]
    assert "from 3.00 to 4.00" in doubt and "surely worse" in doubt and "gain in glad" in doubt


def test_a_measure_that_rises_only_as_more_responses_end_is_a_doubt(done):
    def samples(moved):
        row = {"tokens": 3, "summary": str(moved)}
        rewards = [{"glad": moved + at % 3, "gold": at % 7} for at in range(100)]
        return [
            row | {"prompt": str(at), "ended": bool(moved or at % 2), "rewards": own} for at, own in enumerate(rewards)
        ]

    scoring = Scoring({"glad": 1.0}, {"glad": 1, "gold": 1}, needs_end=["gold"], measures=["gold"])
    assert any(
        "change in gold" in text and "only have learned to end" in text
        for text in findings_of(done, samples, scoring)[1]
    )


def test_ending_far_less_than_at_the_start_is_a_doubt(done):
    assert findings_if(done, 0, (True, False))[1] == [
        "Only 0% of PPO's responses end, against 100% of the original model's."
    ]


def test_a_further_stage_evaluates_on_a_test_set(copied, capsys):
    tiny_chat.write("set", test=[PROMPTS[0], *PROMPTS[12:15]], validation=PROMPTS[15:])
    before = stages()["eval"]

    assert main(["run", "run", "--stages", "test", "--test.kind", "eval", "--test.prompts", "set"]) == 0

    assert [row["prompt"] for row in rows("run/test/samples-ppo.jsonl")] == [row["prompt"] for row in PROMPTS[12:15]]
    said = " ".join(capsys.readouterr().out.split())
    assert "3 prompts of set, sampled" in said and "In test: 1 prompts of set are left out" in said
    assert "In test: PPO never trained on is_even" in said and stages()["eval"] == before
    assert "On 3 prompts of set" in (page := Path("run/report.html").read_text()) and "On 4 validation prompts" in page
    Path("set/test.jsonl").write_text(json.dumps(PROMPTS[15]))
    assert main(["run", "run"]) != 0 and "`test.prompts` was" in capsys.readouterr().err


@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize(
    ("splits", "chosen"),
    [("train validation test", "test"), ("train dev", "dev"), ("train", "train"), ("hard", "hard"), ("train hard", "")],
)
def test_a_test_set_is_the_held_out_split_or_the_only_one(monkeypatch, splits, chosen, on_hub):
    parts = {name: [{"prompt": name}] for name in splits.split()}
    published = {name: datasets.Dataset.from_list(own) for name, own in parts.items()}
    monkeypatch.setattr(datasets, "load_dataset", lambda _: published)
    source = "org/set" if on_hub else tiny_chat.write("set", **parts)
    if chosen:
        assert [row["prompt"] for _, row in open_source(source, ["prompt"], TEST)[TEST].rows()] == [chosen]
    else:
        with pytest.raises(UserError, match="has no test"):
            open_source(source, ["prompt"], TEST)


def test_a_stray_file_beside_a_test_set_is_named(caplog):
    open_source(tiny_chat.write("stray", train=PROMPTS, test=PROMPTS, hard=PROMPTS), ["prompt"], TEST)
    assert "these files are not read: hard.jsonl." in caplog.text


def test_a_stage_has_no_label(recipe, capsys):
    assert main(["run", "tiny.yaml", "--ppo.rewards", "[{from: reward, label: good}]"]) != 0
    assert "`reward` is a stage, which gives one score" in capsys.readouterr().err
