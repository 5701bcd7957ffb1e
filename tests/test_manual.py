"""The tutorials' commands, each with a tiny model and few steps, and the pages that are generated."""

import runpy
import shlex
import sys
from pathlib import Path
from re import DOTALL, findall

import pytest
import tiny
import tiny_chat
from tiny_runs import save_base_model, stages

from trl_tldr.cli import main
from trl_tldr.pipeline.recipe.loading import load_recipe

ROOT = Path(__file__).parents[1]
SMALL = f"""--trainer.max_steps 1 --trainer.max_train_rows 16 --trainer.max_eval_rows 2
    --trainer.use_cpu {tiny.ON_CPU} --trainer.torch_compile false --trainer.bf16 false"""
POSTS = "--model base --data.comparisons bundled:comparisons --data.max_summary_length null"
POSTS += " --data.max_comparison_length null --data.summaries bundled:summaries"
STAND_INS = {
    "chat": "--model chat --data.comparisons dialogues",
    "chat-cpu": "--model chat --data.max_query_length 400 --data.max_comparison_length null",
    "math": "--model chat --data.prompts digits",
    "examples/largest_digit.yaml": "--model base",
    "judge-small": "--model base --data.comparisons bundled:comparisons",
}


def commands(tutorial):
    blocks = findall(r"```bash\n(.*?)```", (ROOT / f"docs/tutorials/{tutorial}.md").read_text(), DOTALL)
    lines = "".join(blocks).replace("\\\n", "").replace("accelerate launch -m ", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def shrunk(verb, recipe, *rest):
    """Later keys win, so each of the tutorial's own is still read and checked."""
    if verb not in ("run", "eval", "plan", "sweep"):
        return [verb, recipe, *rest]
    changes = f"{STAND_INS.get(recipe, POSTS)} {SMALL}"
    if verb == "sweep":
        return [verb, recipe, *rest, *changes.split(), "--dry-run"]
    for stage in load_recipe(recipe).stages:
        changes += " --eval.max_eval_rows 2" if stage == "eval" else f" --{stage}.global_batch_size 16"
        if stage in ("ppo", "rloo", "grpo"):
            changes += f" --{stage}.response_length 2 --{stage}.num_sample_generations 0"
    return [verb, recipe, *rest, *changes.split()]


@pytest.mark.parametrize(
    ("tutorial", "run", "figure"),
    [
        ("paper", "pythia-1b", "policies"),
        ("chat", "chat", "policies"),
        ("checkable", "largest_digit", "attempts"),
        ("real-gain", "pythia-14m", "judge"),
    ],
)
def test_a_tutorial_runs_from_top_to_bottom(tutorial, run, figure, server, monkeypatch):
    save_base_model(Path("base"))
    tiny_chat.save_model("chat")
    tiny_chat.write("dialogues", train=tiny_chat.pairs(16), validation=tiny_chat.pairs(2, seed=1))
    Path("examples").symlink_to(ROOT / "examples")

    for program, *arguments in commands(tutorial):
        if program == "python":
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0], run_name="__main__")
        else:
            assert program == "trl_tldr" and main(shrunk(*arguments)) == 0, arguments

    assert stages(f"runs/{run}")["eval"][figure] and Path(f"runs/{run}/report.html").is_file()


def test_the_reference_is_current():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "Run `python docs/generate.py`."
