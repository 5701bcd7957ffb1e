"""The shipped recipes with Pythia-14m."""

import json
import os
from pathlib import Path

import pytest
import tiny

pytestmark = pytest.mark.slow


def run(recipe, *overrides):
    tiny.run_python("-m", "trl_tldr", "run", recipe, "--output_dir", "run", *overrides, threads=None)
    return json.loads(Path("run/summary.json").read_text())["stages"]


@pytest.mark.parametrize("mode", ["", "--lora", "--quantization=8bit", "--quantization=4bit"])
def test_quickstart(mode):
    stages = run("quickstart", *mode.split())

    assert stages["ppo"]["steps"] >= 4
    assert stages["sft"]["summary_loss_after"] < stages["sft"]["summary_loss_before"]


def test_the_two_round_recipe_survives_kills_in_its_second_round():
    data = ["--data.completions=bundled:summaries", "--data.comparisons=bundled:comparisons", "--labels.pairs=32"]
    short = [
        "--trainer.max_steps=4",
        "--trainer.save_steps=1",
        "--eval.pool_prompts=4",
        "--ppo2.num_sample_generations=0",
    ]
    kills = ["--runs=1", "--kills=3", "--kill-in", "labels", "reward2", "ppo2"]

    printed = tiny.run_python(tiny.SCRIPTS / "kill_and_resume.py", "kills", "two-rounds", *data, *short, *kills).stdout

    [outcome] = json.loads(printed)
    assert len(outcome["kills"]) == 3 and outcome["differing"] == []


@pytest.mark.skipif("TRL_TLDR_DATA" not in os.environ, reason="TRL_TLDR_DATA does not name the real data's folder")
def test_pythia_14m_learns_from_real_posts():
    data = Path(os.environ["TRL_TLDR_DATA"])

    stages = run("pythia-14m", "--data.completions", data / "tldr", "--data.comparisons", data / "comparisons")

    ppo = stages["eval"]["policies"]["ppo"]
    assert stages["sft"]["summary_loss_before"] - stages["sft"]["summary_loss_after"] >= 0.25
    assert stages["eval"]["preferences"]["reward"]["accuracy"] >= 0.6
    assert ppo["score_gain"] > 2 * ppo["score_gain_se"] and ppo["eos_rate"] >= 0.9
