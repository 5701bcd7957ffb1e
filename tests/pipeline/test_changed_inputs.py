"""A finished stage is not shown as new once something that it read, or left, has changed."""

import json
import shutil
import sys
from pathlib import Path

import chat_server
import pytest
import tiny_chat
import torch
from filelock import FileLock
from tiny_runs import rows, stages

from trl_tldr.cli import main

SLOW = pytest.mark.slow
RULE = "import helpers\n\ndef rule(completions):\n    return [helpers.VALUE] * len(completions)\n"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def flip_last_byte(path):
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def best_of(*rewards):
    """A command for a stage that has rewards, and no work to do before an evaluation."""
    best = {"kind": "best_of_n", "n": 2, "rewards": list(rewards)}
    Path("mine.yaml").write_text(json.dumps({"extends": "tiny.yaml", "stages": ["best"], "best": best}))
    return ["run", "mine.yaml"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("start", "changed"),
    [
        pytest.param("import helpers", "rules/helpers.py", marks=SLOW),
        ("from helpers import VALUE", "rules/deeper.py"),
        ("def later():\n    from kit.text import words", "rules/kit/text/shared.py"),
        pytest.param("import sys\nsys.path.insert(0, 'lib')\nimport elsewhere", "lib/elsewhere.py", marks=SLOW),
        pytest.param("import importlib\nimportlib.import_module('deeper')", "rules/deeper.py", marks=SLOW),
    ],
    ids=["beside", "through another", "in a function", "on an added path", "by name"],
)
def test_a_module_that_a_reward_imports_may_not_change(finished, start, changed, capsys):
    write(dict.fromkeys(("rules/deeper.py", "rules/unused.py", "rules/kit/text/shared.py", "lib/elsewhere.py"), ""))
    write({"rules/helpers.py": "import deeper\nVALUE = 1", "rules/kit/text/words.py": "from . import shared"})
    write({"rules/main.py": f"import json, numpy\n{start}\ndef rule(completions): ..."})
    assert main(command := best_of("rules/main.py:rule")) == 0
    write({"rules/unused.py": "VALUE = 2"})
    assert main(command) == 0 and "best is finished already" in capsys.readouterr().err

    write({changed: "VALUE = 2"})

    assert main(command) == 2 and Path(changed).stem + ")" in capsys.readouterr().err


@pytest.mark.slow
def test_a_reward_in_a_package_and_a_file_in_its_arguments_may_not_change_but_its_log_may(
    finished, monkeypatch, capsys
):
    rule = "from .parts import VALUE\ndef rule(completions, words, log):\n    print(1, file=open(log, 'a'))\n"
    write({"site/own_rules/__init__.py": rule + "    return [0] * len(completions)", "words.txt": "a", "log.txt": ""})
    write({"site/own_rules/parts.py": "VALUE = 1"})
    monkeypatch.syspath_prepend("site")
    entry = {"from": "own_rules:rule", "args": {"words": "words.txt", "log": "log.txt"}}
    label = {"kind": "label", "pairs": 1, "rewards": [entry, "reward"], "response_length": 4}
    Path("mine.yaml").write_text(json.dumps({"extends": "tiny.yaml", "stages": ["labels"], "labels": label}))
    assert main(["run", "mine.yaml"]) == main(["run", "mine.yaml"]) == 0 and Path("log.txt").read_text()

    write({"site/own_rules/parts.py": "VALUE = 2", "words.txt": "b"})

    assert main(["run", "mine.yaml"]) == 2
    printed = capsys.readouterr().err
    assert "the module own_rules.parts" in printed and "args.words" in printed and "args.log" not in printed
    record = json.loads(Path("run/labels/stage.json").read_text())
    record["inputs"] |= dict.fromkeys(("labels.rewards.rule", "labels.rewards.rule.args.words"))
    Path("run/labels/stage.json").write_text(json.dumps(record))
    assert main(["run", "mine.yaml"]) == 0


def test_reward_files_in_two_folders_each_get_their_own_helpers(recipe, original, monkeypatch):
    late = "def rule(completions):\n    from helpers import VALUE\n    return [VALUE] * len(completions)\n"
    write({"a/main.py": RULE, "a/helpers.py": "from base import VALUE", "a/base.py": "VALUE = 1"})
    write({"b/main.py": RULE, "b/helpers.py": "from base import VALUE", "b/base.py": "VALUE = 2"})
    write({"c/main.py": late, "c/helpers.py": "VALUE = 3", "program/helpers.py": "VALUE = 0"})
    monkeypatch.syspath_prepend("program")
    monkeypatch.delitem(sys.modules, "helpers", raising=False)
    own = __import__("helpers")
    command = ["eval", "tiny.yaml", f"--sft.from={original}/run/sft", "--eval.pool_size=null"]

    assert main([*command, "--rewards=a/main.py:rule,b/main.py:rule,c/main.py:rule"]) == 0

    assert rows("run/eval/samples-sft.jsonl")[0]["rewards"] == {"rule": 1, "rule_2": 2, "rule_3": 3}
    assert sys.modules.pop("helpers") is own and "base" not in sys.modules


@pytest.mark.parametrize(
    "file", ["chat_template.jinja", "tokenizer_config.json", "generation_config.json", "model.safetensors"]
)
def test_the_models_folder_may_move_but_not_change(finished, original, file, capsys):
    shutil.copytree(original / "base", "moved")
    write({"moved/notes.txt": "mine"})
    assert main(command := ["dpo", "tiny.yaml", "--model=moved"]) == 0

    with open(f"moved/{file}", "a") as opened:
        opened.write("\n")

    assert main(command) == 2
    assert ("`model` was" if file == "model.safetensors" else f"`model` ({file})") in capsys.readouterr().err


@pytest.mark.slow
def test_a_borrowed_template_and_an_adapters_base_may_not_change(with_lora, original, recipe, capsys):
    shutil.copytree(original / "base", "base"), shutil.copytree(with_lora / "run/sft", "adapter")
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    write({"adapter/adapter_config.json": json.dumps(config | {"base_model_name_or_path": "base"})})
    tiny_chat.save_model("lender")
    adapted = ["sft", "tiny.yaml", "--sft.from=adapter", "--output_dir=adapted"]
    borrowing = ["sft", "tiny.yaml", "--data.chat_template=lender"]
    assert main(adapted) == main(borrowing) == 0

    flip_last_byte("base/model.safetensors")
    write({"lender/chat_template.jinja": tiny_chat.TEMPLATE + " "})

    assert main(adapted) == 2 and "model.safetensors of its base" in capsys.readouterr().err
    assert main(borrowing) == 2 and "`data.chat_template` (chat_template.jinja)" in capsys.readouterr().err


@pytest.mark.long
@pytest.mark.parametrize("key", ["gold", pytest.param("judge", marks=SLOW)])
def test_a_judges_weights_may_not_change_under_a_finished_evaluation(finished, key, capsys):
    shutil.copytree("run/reward", "other")
    options = ["tiny.yaml", f"--eval.{key}=reward:other", "--eval.pool_size=2", "--eval.max_eval_rows=2"]
    assert main(["eval", *options]) == main(["run", *options]) == 0

    flip_last_byte("other/model.safetensors")

    assert main(["run", *options]) == 2 and "reward:other` (model.safetensors)" in capsys.readouterr().err


@pytest.mark.slow
def test_a_finished_evaluation_does_not_pass_for_another_servers(finished, server, monkeypatch, capsys):
    options = ["tiny.yaml", "--eval.judge=openai:m", "--eval.judge_check_rows=null", "--eval.pool_size=null"]
    assert main(["eval", *options]) == 0
    assert main(["run", *options, f"--eval.judge_base_url={server.url}/"]) == 0

    with chat_server.serving() as other:
        assert main(["run", *options, f"--eval.judge_base_url={other.url}"]) == 2
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        assert main(["run", *options]) == 2

    assert capsys.readouterr().err.count("the server's address") == 2


@pytest.mark.parametrize(
    "section",
    [
        {"rewards": [{"from": "openai:m", "args": {"base_url": "http://me:secret@127.0.0.1/v1"}}]},
        {"rewards": [{"from": "openai:m", "args": {"base_url": "http://127.0.0.1/v1?key=secret"}}]},
        {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": "http://me:secret@127.0.0.1"},
    ],
)
def test_a_password_in_the_address_of_a_stage_that_does_not_run_reaches_no_file(recipe, section, capsys):
    Path("mine.yaml").write_text(json.dumps({"extends": "tiny.yaml", "ppo": section}))

    assert main(["sft", "mine.yaml"]) == 2

    printed = capsys.readouterr().err
    assert "without a password" in printed and "secret" not in printed and not Path("run").exists()


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("ppo/model.safetensors", Path.unlink),
        ("ppo/model.safetensors", flip_last_byte),
        ("ppo/config.json", Path.unlink),
        ("ppo/critic/model.safetensors", flip_last_byte),
    ],
)
def test_a_stage_whose_files_are_gone_or_damaged_is_not_taken_as_finished(finished, file, damage, capsys):
    damage(Path("run", file))

    assert main(["run", "tiny.yaml"]) == 2

    assert f"its {file.removeprefix('ppo/')} is missing or has changed" in capsys.readouterr().err
    assert main(["generate", "run", "--prompt=Hello"]) == (0 if "critic" in file else 2)
    assert main(["dpo", "tiny.yaml"]) == 0  # which does not read it


@pytest.mark.slow
def test_an_evaluation_whose_rows_are_gone_is_done_again(finished):
    before = rows("run/eval/samples-ppo.jsonl")
    Path("run/eval/samples-ppo.jsonl").unlink()

    assert main(["run", "tiny.yaml"]) == 0 and rows("run/eval/samples-ppo.jsonl") == before


@pytest.mark.slow
@pytest.mark.parametrize("repeats", [True, False])
def test_a_stage_that_is_redone_must_give_the_weights_that_later_ones_read(finished, repeats, monkeypatch, capsys):
    before = stages()["ppo"]
    shutil.rmtree("run/sft")
    if not repeats:  # as a GPU's kernels need not
        monkeypatch.setattr("trl_tldr.SFTTrainer.training_step", lambda *_: torch.zeros(()))

    assert main(["run", "tiny.yaml"]) == (0 if repeats else 2)

    assert ("`sft` (model.safetensors)" in capsys.readouterr().err) != repeats and stages()["ppo"] == before


def test_a_run_is_planned_under_its_lock(finished, monkeypatch, capsys):
    """Else another command could finish a stage between this one's plan and its start."""
    monkeypatch.setattr("trl_tldr.pipeline.running.schedule.is_unfinished", lambda *_: pytest.fail("It planned."))

    with FileLock("run/.lock"):
        assert main(["run", "tiny.yaml"]) == 2

    assert "Another trl_tldr is running" in capsys.readouterr().err


@pytest.mark.slow
def test_a_sweep_shares_no_stage_between_rewards_that_differ_only_in_a_helper(recipe):
    write({"a/main.py": RULE, "a/helpers.py": "VALUE = 1", "b/main.py": RULE, "b/helpers.py": "VALUE = 2"})
    sweep = {"recipes": ["tiny.yaml"], "variants": {name: {"rewards": [f"{name}/main.py:rule"]} for name in "ab"}}
    Path("sweep.yaml").write_text(
        json.dumps(sweep | {"set": {"stages": ["sft", "ppo"], "ppo.missing_eos_score": None}})
    )

    assert main(["sweep", "sweep.yaml"]) == 0

    runs = sorted(file.parent for file in Path("runs").rglob("summary.json"))
    assert [stages(run)["ppo"]["last_log"]["objective/scores"] for run in runs] == [1, 2]
    assert (runs[0] / "sft/model.safetensors").samefile(runs[1] / "sft/model.safetensors")
