"""Whole runs that are killed, meet a full disk or another process, or are given leaky data or unsafe models."""

import json
import resource
import shutil
import signal
import sys
from pathlib import Path

import pytest
import tiny
from tiny_runs import SAMPLE, rows, stages

import trl_tldr
from trl_tldr.cli import main
from trl_tldr.data.pairs import write_rows

KILL = tiny.SCRIPTS / "kill_and_resume.py"


@pytest.mark.slow
def test_a_run_killed_in_each_stage_ends_as_the_unbroken_one(recipe):
    options = ["--runs=1", "--kills=5", "--trainer.save_steps=1", "--trainer.max_steps=3"]

    [outcome] = json.loads(tiny.run_python(KILL, "kills", "tiny.yaml", *options).stdout)

    assert len(outcome["kills"]) >= 4 and outcome["files"] > 10 and outcome["differing"] == []


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--lora.r=8"]])
def test_the_quickstart_survives_kills_at_random_moments(options):
    outcomes = json.loads(tiny.run_python(KILL, "kills", "quickstart", "--runs=2", "--kills=7", *options).stdout)

    assert sum(len(outcome["kills"]) for outcome in outcomes) >= 10
    assert [outcome["differing"] for outcome in outcomes] == [[], []]


@pytest.mark.long
def test_checkpoints_that_a_kill_left_in_a_finished_stage_go_and_kept_ones_stay(recipe, monkeypatch):
    assert main(["sft", "tiny.yaml", "--sft.keep_checkpoints"]) == 0
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("trl_tldr.pipeline.running.runner.remove_checkpoints", lambda _: sys.exit())
        main(["reward", "tiny.yaml"])
    assert list(Path("run/reward").glob("checkpoint-*"))

    assert main(["reward", "tiny.yaml"]) == 0

    assert {path.parent.name for path in Path("run").glob("*/checkpoint-*")} == {"sft"}


@pytest.mark.long
@pytest.mark.parametrize("saving", ["steps", "no"])
def test_a_disk_that_takes_no_more_gets_a_message_and_the_same_command_goes_on(recipe, original, saving, capsys):
    command, before = ["sft", "tiny.yaml", f"--sft.save_strategy={saving}"], resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, before[1]))
    try:
        status = main(command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        signal.signal(signal.SIGXFSZ, handler)

    assert status == 1 and "disk is full" in capsys.readouterr().err and main(command) == 0
    assert Path("run/sft/model.safetensors").read_bytes() == (original / "run/sft/model.safetensors").read_bytes()


def test_a_summary_longer_than_the_models_positions_is_dropped_and_counted(original, recipe, capsys):
    shutil.copytree(original / "base", "short"), shutil.copytree(SAMPLE / "summaries", "posts")
    tiny.policy("gpt2", vocab_size=608, n_positions=220).save_pretrained("short")
    train = rows("posts/train.jsonl")
    write_rows(Path("posts/train.jsonl"), [*train, train[0] | {"summary": "word " * 200}])
    options = [
        "--model=short",
        "--data.completions=posts",
        "--data.max_completion_length=null",
        "--sft.max_train_rows=null",
    ]

    assert main(["run", "tiny.yaml", *options, "--ppo.response_length=99"]) == 2 and not Path("run/sft").exists()
    assert main(["sft", "tiny.yaml", *options]) == 0

    assert [stages()["sft"]["data"]["train"][key] for key in ("over_max_length", "used")] == [1, len(train)]
    assert "leaves out 1 train completions that do not fit in the model" in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.parametrize(("score", "is_flat"), [("1.0", True), ("len(text)", False)])
def test_a_reward_that_never_varies_is_said_to_have_taught_nothing(finished, capsys, score, is_flat):
    Path("rule.py").write_text(f"def same(completions):\n    return [{score} for text in completions]\n")
    shutil.rmtree("run/ppo")

    assert main(["ppo", "tiny.yaml", "--ppo.rewards=rule.py:same"]) == 0

    printed = capsys.readouterr()
    assert ("it has taught nothing" in printed.err) == ("so it taught PPO nothing" in printed.out) == is_flat


@pytest.mark.long
def test_a_run_opens_with_its_stages_and_ends_with_the_result_and_the_report(recipe, capsys):
    assert main(["run", "tiny.yaml", "--stages=sft,eval"]) == 0
    brief = capsys.readouterr()
    assert main(["eval", "tiny.yaml", "--verbose"]) == 0

    assert brief.err.startswith("Stages to run: sft, eval. Expect a minute or two.") and "median" not in brief.err
    assert "SFT took the loss" in brief.out and brief.out.endswith(f"The report is {Path('run/report.html')}.\n")
    assert "prompt tokens: min" in capsys.readouterr().err


@pytest.mark.long
def test_validation_posts_that_are_also_trained_on_are_left_out_and_counted(recipe, caplog):
    shutil.copytree(SAMPLE / "summaries", "posts")
    assert main(["sft", "tiny.yaml", "--data.completions=posts"]) == 0 and "left out" not in caplog.text
    held = rows("posts/validation.jsonl")
    write_rows(Path("posts/validation.jsonl"), held + rows("posts/train.jsonl")[:2])

    assert (
        main(
            [
                "run",
                "tiny.yaml",
                "--data.completions=posts",
                "--output_dir=leaky",
                "--stages=sft,eval",
                "--eval.max_eval_rows=99",
            ]
        )
        == 0
    )

    assert "2 validation prompts of posts are also in the training data" in caplog.text
    evaluation = stages("leaky")["eval"]
    assert (evaluation["posts"], evaluation["data"]["summaries"]["posts_in_training"]) == (len(held), 2)
    assert (
        main(["report", "leaky"]) == 0
        and "2 validation prompts of the completions" in Path("leaky/report.html").read_text()
    )


@pytest.mark.parametrize(
    "user", ["sft", "summarize", "plan", "judge", "SFTTrainer", "RewardTrainer", "DPOTrainer", "PPO"]
)
def test_a_models_own_code_is_not_run_or_asked_about(original, recipe, user, monkeypatch):
    shutil.copytree(original / "base", "foreign")
    classes = dict.fromkeys(("AutoConfig", "AutoModelForCausalLM", "AutoModelForSequenceClassification"), "own.Own")
    Path("foreign/config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    Path("foreign/own.py").write_text("open('was-run', 'w').close()\n")
    write_rows(Path("pairs.jsonl"), [{"prompt": "p", "a": "a", "b": "b"}])
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    commands = {
        "sft": ["sft", "tiny.yaml", "--model=foreign"],
        "summarize": ["summarize", "foreign", "--post=Text"],
        "plan": ["plan", "tiny.yaml", "--model=foreign"],
        "judge": ["judge", "pairs.jsonl", "--judge=reward:foreign", "--output=verdicts.jsonl"],
    }

    if user in commands:
        assert main(commands[user]) == 2
    else:
        with pytest.raises(ValueError, match="custom code"):
            if user == "PPO":
                tiny.trainer("ppo", reward_model="foreign")
            else:
                getattr(trl_tldr, user)("foreign", train_dataset=tiny.pairs())

    assert not Path("was-run").exists()
