"""What an earlier release stored still opens. stored/format-1.tar.xz was written by commit f916220.

It holds a tiny `base` model, `tiny.yaml`, its `finished` run, and a `half-done` one that stopped in PPO.
"""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from safetensors.torch import load_file
from tiny_runs import stages

import trl_tldr
from trl_tldr.cli import main
from trl_tldr.pipeline.runs.folder import RunFolder
from trl_tldr.pipeline.runs.hub import stage_card

MODELS = ("sft", "reward", "ppo", "dpo")


@pytest.fixture(autouse=True)
def stored():
    shutil.unpack_archive(Path(__file__).parents[1] / "stored/format-1.tar.xz", ".")


@pytest.mark.parametrize("recipe", ["tiny.yaml", "run/recipe.yaml"])
def test_a_half_done_run_resumes_to_the_end_that_its_own_release_reached(recipe, capsys):
    Path("half-done").rename("run")

    assert main(["run", recipe]) == 0

    assert "Resuming from run/ppo/checkpoint-1" in capsys.readouterr().err
    for model in ("ppo", "ppo/critic", "dpo"):
        ours, theirs = (load_file(f"{run}/{model}/model.safetensors") for run in ("run", "finished"))
        tiny.assert_close(ours, theirs, atol=1e-3, rtol=0)  # a step moves a weight by 5e-3 or more
    assert stages()["eval"]["policies"]["ppo"]["score"] == pytest.approx(
        stages("finished")["eval"]["policies"]["ppo"]["score"], abs=1e-3
    )
    assert main(["report", "run", "finished"]) == 0 and "PPO from sft" in Path("report.html").read_text()


def test_a_finished_run_stays_finished_and_every_command_reads_it(printed_json):
    before = stages("finished")

    assert main(["run", "finished/recipe.yaml"]) == main(["report", "finished"]) == 0

    assert stages("finished") == before
    assert f"{before['eval']['policies']['ppo']['score_gain']:+.2f} (" in Path("finished/report.html").read_text()
    assert printed_json("audit", "reward", "finished")["all"]["pairs"] == 4
    assert printed_json("audit", "overoptimization", "finished")["curves"].keys() == {"best_of_n", "ppo"}
    assert all(printed_json("audit", kind, "finished") for kind in ("length", "cartography"))
    assert printed_json(
        "judge", "finished/ppo", "--against=finished/sft", "--judge=reward:finished/reward", "--output=v.jsonl"
    )
    assert all("## Results" in stage_card(RunFolder(Path("finished")), name, "me/it").text() for name in MODELS)
    assert main(["summarize", "finished", "--post", "My cat sings."]) == 0


def test_a_finished_run_takes_a_larger_budget_and_a_new_stage():
    more = {"extends": "tiny.yaml", "output_dir": "finished", "stages": ["ppo", "again", "eval"]}
    Path("more.yaml").write_text(json.dumps(more | {"ppo": {"max_steps": 3}, "again": {"kind": "ppo", "start": "ppo"}}))

    assert main(["run", "more.yaml"]) == 0

    assert stages("finished")["ppo"]["steps"] == 3 and "again" in stages("finished")["eval"]["policies"]


@pytest.mark.parametrize("stage", MODELS)
def test_a_pickled_config_loads_and_trains(stage):
    config = torch.load(f"finished/{stage}/training_args.bin", weights_only=False)

    assert type(config) is getattr(trl_tldr, type(config).__name__) and config.to_dict()["learning_rate"] == 1e-2
    if stage == "ppo":
        config.output_dir = "again"
        trainer = trl_tldr.PPOTrainer(config, tiny.tokenizer(), tiny.policy(), None, tiny.scorer(), tiny.prompts())
        assert trainer.train().global_step == 2
