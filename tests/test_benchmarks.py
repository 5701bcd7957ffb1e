import json
import random
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import cards
import pytest
import tiny
import torch
from arithmetic import Shape
from random_models import random_policy
from scale import write_varied
from tiny_runs import SAMPLE, rows
from workloads import by_post, typical_pairs, typical_posts, workloads

from trl_tldr.models.generation.sampler import draw_noise
from trl_tldr.pipeline.recipe.loading import load_recipe

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def test_posts_are_taken_at_even_quantiles_of_length():
    posts = [{"prompt_ids": [2] * length} for length in random.Random(0).sample(range(100), 100)]

    assert sorted(len(post["prompt_ids"]) for post in typical_posts(posts, 5)) == [10, 30, 50, 70, 90]


def test_a_step_has_as_many_pairs_to_a_post_as_the_whole_set():
    sizes = [1, 1, 1, 13] * 10
    rows = [
        {"prompt": post, "prompt_ids": [2] * 50, "chosen_ids": [3, pair], "rejected_ids": [4, pair]}
        for post, size in enumerate(sizes)
        for pair in range(size)
    ]

    step = typical_pairs(rows, 16)

    assert (len(step), len(by_post(step))) == (16, 4)


def test_only_the_grouped_mode_can_share_a_prompt_between_pairs():
    texts = {"completion": "a", "chosen": "a", "rejected": "b", "chosen_ids": [3], "rejected_ids": [4]}
    rows = [texts | {"prompt": f"post {post}", "prompt_ids": [2] * 50} for post in range(20) for _ in range(4)]

    reward = workloads(rows, rows, 16, 8)[1]

    assert (len(by_post(reward.rows)), len(by_post(reward.variants["same maths"]["rows"]))) == (4, 16)


def test_a_random_policy_writes_responses_of_real_length():
    model = random_policy(Shape(16, 1, tiny.VOCABULARY, heads=2), tiny.tokenizer())

    responses = tiny.sample(
        model, [(2, 3 + i % 20) for i in range(300)], draw_noise(300, 53, [0]), 0.7, [tiny.EOS], 300
    )

    assert fmean(map(len, responses)) == pytest.approx(50 * (1 - 0.98**53), abs=3)


@pytest.mark.slow
def test_with_a_shape_a_filled_work_folder_needs_no_network(monkeypatch):
    data = ["--summaries", "bundled:summaries", "--comparisons", "bundled:comparisons", "--work", "work"]
    command = [BENCHMARKS / "against_trl.py", *data, "--batch", "1", "--stages", "reward"]
    tiny.run_python(*command, "--repeats", "0")
    for name, value in {"HF_HUB_OFFLINE": "1", "HF_HOME": "empty", "PIP_NO_INDEX": "1"}.items():
        monkeypatch.setenv(name, value)

    printed = tiny.run_python(*command, "--shape", "70m", "--repeats", "1", "--warm-up", "1").stdout

    assert "| reward | grouped | TRL" in printed
    assert [row["variant"] for row in json.loads(Path("work/results.json").read_text())] == ["same maths", "grouped"]


def test_varied_rows_never_repeat_a_post():
    write_varied(SAMPLE / "summaries/validation.jsonl", Path("many.jsonl"), 50)

    assert len({row["post"] for row in rows("many.jsonl")}) == 50


def test_every_card_that_a_recipe_promises_is_tried():
    promised = {trial.name: trial.card for trial in cards.trials()}

    assert len(promised) == 7
    assert (promised["pythia-6.9b-8bit"], promised["pythia-6.9b-8bit-as-4bit"]) == (12, 8)


@pytest.mark.parametrize("trial", cards.trials(), ids=lambda trial: trial.name)
def test_a_card_is_tried_with_its_recipes_own_batches(trial, monkeypatch):
    commands = []
    monkeypatch.setattr(cards, "random_model", lambda work, _: work)
    monkeypatch.setattr(cards.subprocess, "Popen", lambda command, **_: commands.append(command))

    cards.start(Path(), trial, SimpleNamespace(completions="bundled:summaries", comparisons="bundled:comparisons"))

    _, _, _, name, *overrides = commands[0]
    tried, shipped = load_recipe(name, overrides).sections, load_recipe(trial.recipe).sections
    for stage in ("sft", "reward", "ppo", "dpo"):
        size = shipped[stage]["global_batch_size"]
        assert tried[stage]["global_batch_size"] == size <= cards.TWO_STEPS["trainer.max_train_rows"]


def test_a_recipe_that_was_not_run_has_not_passed(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (15 * 2**30, 16 * 2**30))
    monkeypatch.setattr(cards, "start", lambda *_: None)
    monkeypatch.setattr(cards, "finish", lambda _, trial, __: cards.Outcome(trial, True, "fits"))

    assert not cards.check_cards(Path("work"), None)
    assert "| pythia-6.9b-lora | 24 | not run" in capsys.readouterr().out


def test_a_recipes_peak_is_that_of_its_highest_stage():
    Path("recipe").mkdir()
    Path("recipe.log").touch()
    Path("recipe/summary.json").write_text(json.dumps({"stages": {"ppo": {"peak_gib": 5.0}, "eval": {"peak_gib": 2}}}))

    outcome = cards.finish(Path(), cards.Trial(8, "recipe"), SimpleNamespace(wait=lambda: 0))

    assert "5.0 GiB in ppo" in outcome.text
