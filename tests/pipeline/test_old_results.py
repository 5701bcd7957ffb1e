"""Old results stay until new ones are complete: under an exception, Ctrl-C or a kill, and in every command."""

import json
import os
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
from tiny_runs import rows, stages

from trl_tldr.cli import main
from trl_tldr.data.pairs import write_rows
from trl_tldr.pipeline.context.continuing import Continuity
from trl_tldr.runs.folder import RunFolder

FAILING = """
def broken(completions):
    raise RuntimeError("The grader is down.")

def interrupted(completions):
    raise KeyboardInterrupt
"""


class Killed(BaseException):
    pass


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != "calls.jsonl")
    return {path: path.read_bytes() for path in files if not any(part[0] == "." for part in path.parts)}


def interrupted(monkeypatch, command, step):
    def stop(self, args, state, *_, **__):
        if state.global_step == step:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Continuity, "on_step_begin", stop)
        return main([*command, "--trainer.save_steps=1"]) == 130


@pytest.mark.long
def test_an_evaluation_that_fails_leaves_the_run_as_it_was_and_one_that_ends_leaves_no_old_rows(finished):
    Path("rule.py").write_text(FAILING)
    command = ["eval", "tiny.yaml", "--eval.temperature=1"]
    shutil.rmtree("run/ppo")
    Path("run/eval/notes.jsonl").write_text("{}")
    before = contents("run")

    with pytest.raises(RuntimeError, match="grader is down"):
        main([*command, "--rewards=rule.py:broken"])
    assert main([*command, "--rewards=rule.py:interrupted"]) == 130

    assert contents("run") == before and Path("run/eval/pool.jsonl") in before
    assert main([*command, "--eval.pool_size=null"]) == 0
    assert not Path("run/eval/pool.jsonl").exists() and not Path("run/eval/samples-ppo.jsonl").exists()
    assert Path("run/eval/notes.jsonl").exists() and RunFolder(Path("run")).recipe()["eval"]["temperature"] == 1


@pytest.mark.slow
def test_an_evaluation_whose_judge_fails_does_not_replace_a_complete_one(finished, server, capsys):
    before = contents("run")
    server.respond = lambda _: (500, {})
    command = ["eval", "tiny.yaml", "--eval.judge=openai:m", "--eval.judge_retries=0", "--eval.judge_check_rows=null"]

    assert main(command) == 1 and "The earlier result of eval stays" in capsys.readouterr().err

    assert contents("run") == before
    server.respond = lambda _: "[[A]]"
    assert main(command) == 0 and "judge" in stages()["eval"]


@pytest.mark.long
def test_a_finished_stage_stands_after_a_larger_budget_is_interrupted(finished, monkeypatch, capsys):
    Path("run/ppo/README.md").write_text("My own card.")
    before = contents("run")

    assert interrupted(monkeypatch, ["run", "tiny.yaml", "--ppo.max_steps=2000"], step=3)

    assert contents("run") == before
    assert main(["generate", "run", "--prompt=Hello"]) == 0 and "Using the ppo policy" in capsys.readouterr().err
    assert main(["run", "tiny.yaml"]) == 0 and capsys.readouterr().err.count("is finished already") == 5
    assert main(["ppo", "tiny.yaml", "--ppo.max_steps=3"]) == 0
    assert stages()["ppo"]["steps"] == 3 and Path("run/ppo/earlier-run-1/checkpoint-3").is_dir()
    assert Path("run/ppo/README.md").read_text() == "My own card."
    assert (
        "eval" not in stages() and contents("run")[Path("run/eval/pool.jsonl")] == before[Path("run/eval/pool.jsonl")]
    )


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--lora.r=4"], ["--sft.keep_checkpoints"]])
@pytest.mark.parametrize("was_finished", [True, False])
def test_a_mistyped_budget_leaves_no_trace_in_the_weights(recipe, monkeypatch, caplog, options, was_finished):
    command = ["sft", "tiny.yaml", *options, "--sft.max_steps=3", "--sft.save_steps=1"]
    assert main(command) == 0 if was_finished else interrupted(monkeypatch, command, 2)
    shutil.copytree("run", "direct")
    assert main([*command, "--sft.max_steps=6", "--output_dir=direct"]) == 0

    assert interrupted(monkeypatch, [*command, "--sft.max_steps=6000"], 4)
    assert interrupted(monkeypatch, [*command, "--sft.max_steps=6"], 5)
    assert main(command) == 0 and stages()["sft"]["steps"] == 3
    assert main([*command, "--sft.max_steps=6"]) == 0

    ours, direct = (next(Path(run, "sft").glob("*.safetensors")).read_bytes() for run in ("run", "direct"))
    assert ours == direct and not Path("run/.drafts").exists()
    assert "Resuming from run/.drafts/sft/checkpoint-5" in caplog.text


@pytest.mark.slow
def test_a_stage_that_keeps_its_best_model_takes_a_larger_budget(recipe):
    command = ["sft", "tiny.yaml", "--sft.load_best_model_at_end", "--sft.eval_strategy=steps", "--sft.eval_steps=1"]
    command += ["--sft.save_steps=1"]

    assert main(command) == main([*command, "--sft.max_steps=4"]) == 0

    assert stages()["sft"]["steps"] == 4


@pytest.mark.slow
def test_a_kill_at_any_move_leaves_the_old_stage_or_the_new_one_whole(original, recipe, monkeypatch):
    def state():
        folder = RunFolder(Path("run"))
        logged = folder.metrics("dpo") and json.loads(Path("run/dpo/trainer_state.json").read_text())["global_step"]
        is_new = Path("run/dpo/model.safetensors").read_bytes() != (original / "run/dpo/model.safetensors").read_bytes()
        return folder.metrics("dpo")["steps"], logged, folder.recipe()["dpo"]["max_steps"], is_new, folder.evaluations()

    seen = []
    for last in count(0, 3):
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree(original / "run", "run")
        moves = count()

        def move(*paths, replace=os.replace, last=last, moves=moves):
            if next(moves) >= last:
                raise Killed
            replace(*paths)

        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", move)
            try:
                assert main(["dpo", "tiny.yaml", "--dpo.max_steps=3"]) == 0
                break
            except Killed:
                pass
        seen.append(state())
        assert main(["dpo", "tiny.yaml", "--dpo.max_steps=3"]) == 0 and state()[0] == 3

    old, new = (2, 2, 2, False, ["eval"]), (3, 3, 3, True, [])
    assert old in seen and new in seen and all(one in (old, new) for one in seen)


@pytest.mark.slow
def test_the_evaluation_stands_while_a_further_stage_trains_and_after_it(finished, monkeypatch, capsys):
    Path("mine.yaml").write_text(json.dumps({"extends": "tiny.yaml", "again": {"kind": "ppo", "start": "ppo"}}))
    command, before = ["run", "mine.yaml", "--stages=again", "--eval.temperature=1"], stages()["eval"]

    assert interrupted(monkeypatch, command, step=1) and RunFolder(Path("run")).metrics("eval") == before
    assert main(command) == main(["report", "run"]) == 0 and stages()["eval"] == before
    assert main(["run", "run/recipe.yaml", "--stages=eval"]) == 0

    assert "again" in stages()["eval"]["policies"] and stages()["eval"]["temperature"] == before["temperature"]


PAIRS = [{"prompt": f"Question {number}", "a": "A good answer.", "b": "Another answer."} for number in range(3)]
QUESTIONS = [{"question_id": number, "category": "writing", "turns": [f"Question {number}"]} for number in range(3)]
COMMANDS = {
    "judge": ["judge", "pairs.jsonl", "--output=out/verdicts.jsonl"],
    "audit": ["audit", "position", "pairs.jsonl", "--output=out"],
    "bench": ["bench", "openai:writer", "--questions=questions.jsonl", "--output=out"],
}


@pytest.mark.parametrize(
    "failure",
    [(500, {}), pytest.param((401, {}), marks=pytest.mark.slow), pytest.param("No idea.", marks=pytest.mark.slow)],
    ids=["down", "refusing", "unreadable"],
)
@pytest.mark.parametrize("name", COMMANDS)
def test_a_failing_judge_replaces_no_earlier_rows(name, failure, server):
    write_rows(Path("pairs.jsonl"), PAIRS), write_rows(Path("questions.jsonl"), QUESTIONS)
    command = [*COMMANDS[name], "--judge=openai:judge", "--retries=0"]
    again = [*command, "--max-tokens=99", *["--answer-tokens=99"] * (name == "bench")]  # so no saved call serves
    server.respond = lambda _: "[[7]]" if name == "bench" else "[[A]]"
    assert main(command) == 0
    before = {path: content for path, content in contents("out").items() if "calls" not in path.name}

    server.respond = lambda question: "A new answer." if question.startswith("Question") else failure
    assert main(again) != 0

    assert before and before.items() <= contents("out").items()
    server.respond = lambda _: "[[3]]" if name == "bench" else "[[B]]"
    assert main([*again, "--max-tokens=98"]) == 0
    assert all(path.read_bytes() != content and rows(path) for path, content in before.items())


HANGING = """
import concurrent.futures, sys, threading, time

def said():
    print("hanging", file=sys.stderr, flush=True)

def sleeping(completions):
    said()
    time.sleep(600)

def stubborn(completions):
    said()
    while True:
        try:
            time.sleep(600)
        except BaseException:
            pass

def pooled(completions):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        answer = pool.submit(threading.Event().wait)
        said()
        return answer.result()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "function", "number"),
    [
        ("ppo", "sleeping", signal.SIGTERM),
        ("ppo", "stubborn", signal.SIGINT),
        ("eval", "pooled", signal.SIGINT),
    ],
)
def test_a_second_signal_ends_a_command_whose_reward_hangs(finished, command, function, number):
    Path("rule.py").write_text(HANGING)
    shutil.rmtree("run/ppo")
    before = contents("run/eval")
    arguments = [sys.executable, "-m", "trl_tldr", command, "tiny.yaml", f"--rewards=rule.py:{function}"]

    def with_ctrl_c():  # a background job starts with it ignored
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, preexec_fn=with_ctrl_c) as process:
        try:
            assert any("hanging" in line for line in process.stderr)
            process.send_signal(number)
            assert any(f"Waiting for the reward `{function}`" in line for line in process.stderr)
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(0.5)
            process.send_signal(number)
            assert process.wait(60) == -number
        finally:
            process.kill()

    assert contents("run/eval") == before
