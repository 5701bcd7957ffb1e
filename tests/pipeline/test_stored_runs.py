"""What earlier releases stored still opens.

stored/format-1.tar.xz was written by commit f916220. It holds a tiny `base` model, `tiny.yaml`, its `finished` run, and
a `half-done` one that stopped in PPO. stored/chat-lora.tar.xz was written by commit a69e1f3 with scripts/store_runs.py.
It holds the same for `chat.yaml`: conversations, LoRA, and GRPO on two functions and a judge.
"""

import json
import runpy
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import yaml
from safetensors.torch import load_file
from tiny_runs import rows, stages

import trl_tldr
import trl_tldr.rewards
from trl_tldr.cli import main
from trl_tldr.errors import UserError
from trl_tldr.pipeline.recipe.loading import load_recipe
from trl_tldr.pipeline.running.hub import stage_card
from trl_tldr.pipeline.running.reporting import read_results
from trl_tldr.runs.folder import RunFolder

STORED = Path(__file__).parents[1] / "stored"
MODELS = ("sft", "reward", "ppo", "dpo")


@pytest.fixture(autouse=True)
def whole_table(monkeypatch):
    """Those releases sampled the ids that pad an embedding table too, so only then can a run end as theirs did."""
    for module in ("trainers.ppo.loop", "trainers.ppo.trainer", "evaluation.generation"):
        monkeypatch.setattr(f"trl_tldr.{module}.vocabulary_size_of", lambda tokenizer: None)


@pytest.fixture
def stored():
    shutil.unpack_archive(STORED / "format-1.tar.xz", ".")


@pytest.fixture
def chat_runs(server):
    shutil.unpack_archive(STORED / "chat-lora.tar.xz", ".")
    server.respond = runpy.run_path(str(tiny.SCRIPTS / "store_runs.py"))["respond"]
    return server


@pytest.mark.long
@pytest.mark.parametrize("recipe", ["tiny.yaml", "run/recipe.yaml"])
def test_a_half_done_run_resumes_to_the_end_that_its_own_release_reached(stored, recipe, capsys):
    Path("half-done").rename("run")

    assert main(["run", recipe]) == 0

    assert "Resuming from run/ppo/checkpoint-1" in capsys.readouterr().err
    for model in ("ppo", "ppo/critic", "dpo"):
        ours, theirs = (load_file(f"{run}/{model}/model.safetensors") for run in ("run", "finished"))
        tiny.assert_close(ours, theirs, atol=1e-3, rtol=0)  # a step moves a weight by 5e-3 or more
    ours, theirs = (rows(f"{run}/eval/samples-ppo.jsonl") for run in ("run", "finished"))  # none of which ends
    assert [row["raw_rewards"]["reward"] for row in ours] == pytest.approx([row["score"] for row in theirs], abs=1e-3)
    assert main(["report", "run", "finished"]) == 0 and "PPO from sft" in Path("report.html").read_text()


def test_a_finished_run_stays_finished_and_every_command_reads_it(stored, printed_json):
    before = stages("finished")

    assert main(["run", "finished/recipe.yaml"]) == main(["report", "finished"]) == 0

    assert stages("finished") == before
    assert "No response of PPO or SFT ends" in Path("finished/report.html").read_text()
    assert printed_json("audit", "reward", "finished")["all"]["pairs"] == 4
    assert printed_json("audit", "overoptimization", "finished")["curves"].keys() == {"best_of_n", "ppo"}
    assert all(printed_json("audit", kind, "finished") for kind in ("length", "cartography"))
    assert printed_json(
        "judge", "finished/ppo", "--against=finished/sft", "--judge=reward:finished/reward", "--output=v.jsonl"
    )
    assert all("## Results" in stage_card(RunFolder(Path("finished")), name, "me/it").text() for name in MODELS)
    assert main(["summarize", "finished", "--post", "My cat sings."]) == 0


@pytest.mark.long
def test_a_finished_run_takes_a_larger_budget_and_a_new_stage(stored):
    more = {"extends": "tiny.yaml", "output_dir": "finished", "stages": ["ppo", "again", "eval"]}
    Path("more.yaml").write_text(json.dumps(more | {"ppo": {"max_steps": 3}, "again": {"kind": "ppo", "start": "ppo"}}))

    assert main(["run", "more.yaml"]) == 0

    assert stages("finished")["ppo"]["steps"] == 3 and "again" in stages("finished")["eval"]["policies"]


@pytest.mark.parametrize("stage", MODELS)
def test_a_pickled_config_loads_and_trains(stored, stage):
    config = torch.load(f"finished/{stage}/training_args.bin", weights_only=False)

    assert type(config) is getattr(trl_tldr, type(config).__name__) and config.to_dict()["learning_rate"] == 1e-2
    if stage == "ppo":
        config.output_dir = "again"
        trainer = trl_tldr.PPOTrainer(config, tiny.tokenizer(), tiny.policy(), None, tiny.scorer(), tiny.prompts())
        assert trainer.train().global_step == 2


def test_a_run_without_fingerprints_stays_finished_and_later_changes_show(chat_runs, capsys):
    before = stages("finished")

    assert main(["run", "finished/recipe.yaml"]) == 0

    assert capsys.readouterr().err.count("is finished already") == 3
    assert stages("finished") == before and not chat_runs.requests and not chat_runs.probes
    assert main(["generate", "finished", "--prompt", "Hello"]) == main(["report", "finished"]) == 0
    Path("rules/helpers.py").write_text('VOWELS = "aeiouy"')
    assert main(["run", "finished/recipe.yaml"]) == 2 and "the module helpers" in capsys.readouterr().err


@pytest.mark.long
def test_a_checkpoint_without_checksums_resumes_to_the_end_that_its_own_release_reached(chat_runs, capsys):
    Path("half-done").rename("run")

    assert main(["run", "chat.yaml"]) == 0

    printed = capsys.readouterr().err
    assert "sft is finished already" in printed and "Resuming from run/ppo/checkpoint-1" in printed
    ours, theirs = (load_file(f"{run}/ppo/adapter_model.safetensors") for run in ("run", "finished"))
    tiny.assert_close(ours, theirs, atol=1e-3, rtol=0)


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_lost_weights_show_also_in_a_run_that_did_not_list_them(chat_runs, damage, capsys):
    damage(Path("finished/ppo/adapter_model.safetensors"))

    assert main(["run", "finished/recipe.yaml"]) == 2 and "is missing or has changed" in capsys.readouterr().err


def test_the_first_releases_evaluation_is_upgraded_in_memory_only(stored):
    before = {file: file.read_bytes() for file in Path("finished/eval").iterdir()}
    assert stages("finished")["eval"].keys().isdisjoint({"baseline", "scored_by"})

    run = read_results(Path("finished"))

    assert (run.baseline, run.weights) == ("sft", {"reward": 1})
    assert [row["raw_rewards"]["reward"] for row in run.samples("ppo")] == [
        row["score"] for row in rows("finished/eval/samples-ppo.jsonl")
    ]
    assert before == {file: file.read_bytes() for file in Path("finished/eval").iterdir()}
    assert trl_tldr.Run.open("finished").summary["stages"] == stages("finished")


def test_a_release_that_adds_a_reward_of_its_own_outdates_no_run(chat_runs, monkeypatch):
    Path("later.py").write_text(Path(trl_tldr.rewards.__file__).read_text() + "\ndef another(completions): ...\n")
    monkeypatch.setattr(trl_tldr.rewards, "__file__", "later.py")
    before = stages("finished")

    assert main(["ppo", "finished/recipe.yaml"]) == 0 and stages("finished") == before


@pytest.mark.slow
def test_a_judges_saved_calls_are_not_paid_for_again_where_the_recipe_names_their_server(chat_runs):
    recipe = Path("finished/recipe.yaml")
    saved = yaml.safe_load(recipe.read_text())
    saved["eval"]["judge_base_url"] = chat_runs.url
    recipe.write_text(yaml.safe_dump(saved, sort_keys=False))
    before = rows("finished/eval/verdicts-ppo.jsonl")

    assert main(["eval", str(recipe)]) == 0

    assert not chat_runs.requests and rows("finished/eval/verdicts-ppo.jsonl") == before


def test_the_earlier_names_of_keys_are_the_same_settings(chat_runs):
    earlier = ["--data.summaries=chats", "--data.max_summary_length=9", "--eval.pool_posts=3", "--eval.shown_posts=1"]

    recipe = load_recipe("finished/recipe.yaml", earlier)

    assert (recipe.data.completions, recipe.data.max_completion_length) == ("chats", 9)
    assert recipe.sections["eval"].items() >= {"pool_prompts": "3", "shown_prompts": "1"}.items()
    assert "pool_posts" not in recipe.sections["eval"]
    with pytest.raises(UserError, match="`summaries` is the earlier name of `completions`, and both are set"):
        load_recipe("finished/recipe.yaml", ["--data.summaries=a", "--data.completions=b"])


def test_a_changed_value_of_a_renamed_key_still_shows(chat_runs, capsys):
    assert "eval.pool_posts" in json.loads(Path("finished/eval/stage.json").read_text())["settings"]

    assert main(["run", "finished/recipe.yaml", "--eval.pool_prompts=3"]) == 2

    assert "`eval.pool_prompts` was 2 and is now 3" in capsys.readouterr().err
