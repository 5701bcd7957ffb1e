"""Sweeps, and every shipped recipe with a tiny model swapped in."""

import json
from pathlib import Path
from statistics import fmean, stdev

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tiny_runs import SAMPLE, rows, stages
from transformers import AutoTokenizer

from trl_tldr import PPOTrainer
from trl_tldr.cli import main
from trl_tldr.pipeline.recipe.files import shipped_recipes, shipped_sweeps
from trl_tldr.pipeline.recipe.loading import load_recipe
from trl_tldr.pipeline.stages.base import check_stages
from trl_tldr.pipeline.studies.sweep_files import list_runs, read_sweep


def listed(capsys, *arguments):
    assert main(["sweep", *arguments, "--dry-run"]) == 0
    return capsys.readouterr().out.split()


@pytest.mark.slow
def test_a_sweep_reuses_stages_keeps_a_failed_run_resumes_and_gives_mean_and_spread(
    recipe, all_end, monkeypatch, capsys
):
    def one_run_fails(self, *inputs, step=PPOTrainer.training_step):
        if (self.args.seed, self.args.whiten_rewards, self.state.global_step) == (2, True, 1):
            raise FloatingPointError("The loss is nan")
        return step(self, *inputs)

    command = [
        "sweep",
        "tiny.yaml",
        "--seeds",
        "1,2",
        "--each",
        "ppo.whiten_rewards=true",
        "--stages",
        "sft,reward,ppo,eval",
    ]
    with monkeypatch.context() as patch:
        patch.setattr(PPOTrainer, "training_step", one_run_fails)
        assert main(command) == 1
    first = capsys.readouterr()
    failed = json.loads(Path("runs/sweep-tiny/sweep.json").read_text())["rows"][1]["runs"][1]
    assert main([*command, "--json"]) == 0
    second = capsys.readouterr()

    assert "1 of 2" in first.out and "seed-2 failed. FloatingPointError" in first.out and failed["status"] == "failed"
    assert [first.err.count(f"== {name} ==") for name in ("sft", "reward", "ppo")] == [2, 2, 4]
    assert second.err.count("== ppo ==") == 1 == second.err.count("Resuming from")
    gains = []
    for row in json.loads(second.out)["rows"]:
        gains.append([stages(run["folder"])["eval"]["policies"]["ppo"]["score_gain"] for run in row["runs"]])
        assert row["figures"]["ppo_score_gain"] == {"mean": fmean(gains[-1]), "sd": stdev(gains[-1])}
    assert main(["run", "tiny.yaml", "--seed", "2", "--ppo.whiten_rewards", *command[-2:]]) == 0
    assert stages()["eval"]["policies"]["ppo"]["score_gain"] == gains[1][1] != gains[0][1]


def test_vary_multiplies_and_each_adds(capsys):
    options = ["--vary", "ppo.lam=0.9,1", "--vary", "model=a/b,a_b", "--each", "sft.seed=1,2"]

    folders = listed(capsys, "quickstart", "--seeds", "1", "2", *options)

    assert len(set(folders)) == 2 * 2 * 3 * 2
    assert "runs/sweep-quickstart/quickstart/ppo.lam=1,model=a_b,sft.seed=2/seed-1" in folders


def test_the_paper_sweep_is_three_sizes_by_the_four_seeds(capsys):
    sizes, seeds = ("1b", "2.8b", "6.9b"), (44413, 55513, 66613, 77713)

    assert listed(capsys, "paper") == [f"runs/sweep-paper/pythia-{a}/baseline/seed-{b}" for a in sizes for b in seeds]


@pytest.mark.parametrize("name", shipped_sweeps())
def test_every_run_of_a_shipped_sweep_has_other_settings(name):
    runs = list_runs(read_sweep(name)[1], Path("out"))

    settings = [
        (run.recipe.model, run.recipe.data, [s.values for s in check_stages(run.recipe).values()]) for run in runs
    ]

    assert len(set(map(repr, settings))) == len(runs) > 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--seeds", "1,1"], "twice"),
        (["--seeds", "one"], "whole numbers"),
        (["--seeds", "1", "--seed", "2"], "seeds of its own"),
        (["--vary", "ppo.lam"], "KEY=A,B"),
        (["--vary", "seed=1,2"], "Use `seeds`"),
        (["--vary", "ppo.lam=0.5,7"], "ppo.lam=7: In `ppo`: `lam` is 7"),
        (["--each", "ppo.lamb=1"], "Did you mean `lam`"),
        ([word for key in "abcd" for word in ("--vary", f"{key}=1,2,3,4,5,6")], "limit is 1,000"),
    ],
)
def test_mistakes_show_before_any_run(arguments, message, capsys):
    assert main(["sweep", "quickstart", *arguments]) == 2
    assert message in capsys.readouterr().err and not Path("runs").exists()


@pytest.fixture(scope="module")
def swapped_in(original, tmp_path_factory):
    """Overrides for a tiny model and a few steps, on Parquet files with the columns of the authors' datasets."""
    folder, tokenizer = tmp_path_factory.mktemp("parquet"), AutoTokenizer.from_pretrained(original / "base")

    def columns(name, text, width):
        ids = tokenizer.encode(text)
        return {name: text, f"{name}_token": ids + [600] * (width - len(ids)), f"{name}_token_len": len(ids)}

    for split in ("train", "validation"):
        posts, pairs = [], []
        for post in rows(SAMPLE / f"summaries/{split}.jsonl")[:8]:
            query = f"SUBREDDIT: r/{post['subreddit']}\n\nTITLE: {post['title']}\n\nPOST: {post['post']}\n\nTL;DR:"
            ids, good, bad = tokenizer.encode(query), f" {post['summary'][:60]}", " No idea."
            shared = {"query": query, "query_token": [600] * (512 - len(ids)) + ids}
            posts.append(post | shared | columns("reference_response", good + "<|endoftext|>", 53))
            posts[-1] |= columns("query_reference_response", query + good + "<|endoftext|>", 562)
            raw = {
                "info": post,
                "summaries": [{"text": t, "policy": "p", "note": None} for t in (good, bad)],
                "choice": 0,
            }
            pairs.append(
                raw | shared | {"batch": "batch3", "split": split, "extra": {"confidence": 5}, "policies": "p--p"}
            )
            for side, text in (("chosen", good), ("rejected", bad)):
                pairs[-1] |= columns(side, text + "<|endoftext|>", 169) | {f"{side}_policy": "p"}
                pairs[-1] |= columns(f"query_{side}", query + text + "<|endoftext|>", 638)
        for name, table in (("completions", posts), ("comparisons", pairs)):
            (folder / name / "data").mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.Table.from_pylist(table), folder / name / f"data/{split}-00000-of-00001.parquet")
    overrides = {f"data.{name}": folder / name for name in ("completions", "comparisons")}
    overrides |= {"model": original / "base", "trainer.max_steps": 2, "trainer.global_batch_size": 8}
    return [f"--{key}={value}" for key, value in (overrides | {"ppo.num_sample_generations": 0}).items()]


OTHER_TASKS = ("chat", "math", "judge", "sentiment", "instructions")  # see test_manual.py and test_gain_recipes.py
ON_POSTS = [name for name in shipped_recipes() if not name.startswith(OTHER_TASKS)]


@pytest.mark.long
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "pythia-6.9b-8bit" else pytest.mark.slow) for n in ON_POSTS]
)
def test_every_shipped_recipe_of_the_papers_task_runs(name, swapped_in):
    assert main(["run", name, *swapped_in]) == 0

    figures = stages(f"runs/{name}")
    assert figures.keys() == set(load_recipe(name).stages)
    assert {stage["steps"] for stage in figures.values() if "steps" in stage} == {2}
    assert figures["eval"]["policies"]["ppo"]["samples"] == 8 == figures["eval"]["pairs"]
    assert Path(f"runs/{name}/ppo/adapter_config.json").exists() == name.endswith(("lora", "8bit"))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["paper", "details"])
def test_shipped_sweeps_run(name, swapped_in, capsys):
    assert main(["sweep", name, *swapped_in, "--json"]) == 0

    table = json.loads(capsys.readouterr().out)["rows"]
    assert [row["finished"] for row in table] == ([4] * 3 if name == "paper" else [1] * 12)
    assert all("reward_accuracy" in row["figures"] for row in table)
