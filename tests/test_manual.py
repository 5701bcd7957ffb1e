"""The tutorials' commands, each with a tiny model and few steps, and the pages that are generated."""

import json
import runpy
import shlex
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from re import DOTALL, findall

import chat_server
import llama_server
import pytest
import real_templates
import tiny
import tiny_chat
from tiny_runs import save_base_model, stages

from trl_tldr.cli import main
from trl_tldr.pipeline.recipe.loading import load_recipe
from trl_tldr.pipeline.running.reporting import read_results
from trl_tldr.report.verdicts import verdicts

ROOT = Path(__file__).parents[1]
SMALL = f"""--trainer.max_steps 1 --trainer.max_train_rows 16 --trainer.max_eval_rows 2
    --trainer.use_cpu {tiny.ON_CPU} --trainer.torch_compile false --trainer.bf16 false"""
POSTS = "--model base --data.comparisons bundled:comparisons --data.max_completion_length null"
POSTS += " --data.max_comparison_length null --data.completions bundled:summaries"
STAND_INS = {
    "chat": "--model chat --data.comparisons dialogues",
    "chat-cpu": "--model chat --data.max_query_length 400 --data.max_comparison_length null",
    "math": "--model chat --data.prompts digits",
    "examples/largest_digit.yaml": "--model base",
    "examples/praise.yaml": "--model base --rl.num_generations 2",
    "examples/rubric.yaml": "--model chat --data.max_query_length 400 --measures null",
    "calculator-cpu": "--model caller --rl.total_episodes null",
    "judge-small": "--model base --data.comparisons bundled:comparisons",
}


def commands(tutorial, blocks=None):
    found = findall(r"```bash\n(.*?)```", (ROOT / f"docs/tutorials/{tutorial}.md").read_text(), DOTALL)
    lines = "".join(found[:blocks]).replace("\\\n", "").replace("accelerate launch -m ", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def shrunk(verb, recipe, *rest):
    """Later keys win, so each of the tutorial's own is still read and checked."""
    if verb not in ("run", "eval", "plan", "sweep"):
        return [verb, recipe, *rest]
    changes = f"{STAND_INS.get(recipe, POSTS)} {SMALL}"
    if verb == "sweep":
        return [verb, recipe, *rest, *changes.split(), "--dry-run"]
    for stage in load_recipe(recipe).stages:
        if stage == "eval":
            changes += " --eval.max_eval_rows 2"
        elif stage != "original":
            changes += f" --{stage}.global_batch_size 16"
        if stage in ("ppo", "rloo", "grpo", "rl"):
            changes += f" --{stage}.response_length 2 --{stage}.num_sample_generations 0"
    return [verb, recipe, *rest, *changes.split()]


@pytest.mark.long
@pytest.mark.parametrize(
    ("tutorial", "run", "figure"),
    [
        ("paper", "pythia-1b", "policies"),
        ("chat", "chat", "policies"),
        ("checkable", "largest_digit", "attempts"),
        ("rubric", "rubric", "policies"),
        ("tools", "calculator-cpu", "policies"),
        ("real-gain", "quickstart", "judge"),
    ],
)
def test_a_tutorial_runs_from_top_to_bottom(tutorial, run, figure, server, monkeypatch):
    save_base_model(Path("base"))
    tiny_chat.save_model("chat")
    tiny_chat.write("dialogues", train=tiny_chat.pairs(16), validation=tiny_chat.pairs(2, seed=1))
    Path("examples").symlink_to(ROOT / "examples")
    if tutorial == "rubric":
        server.respond = chat_server.checks_last_word
    if tutorial == "tools":
        (tokenizer := real_templates.tokenizer("qwen2_5")).save_pretrained("caller")
        sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 2048}
        tiny.policy("llama", **sizes, pad_token_id=None).save_pretrained("caller")

    for program, *arguments in commands(tutorial):
        if program == "python":
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0], run_name="__main__")
        else:
            assert program == "trl_tldr" and main(shrunk(*arguments)) == 0, arguments

    assert stages(f"runs/{run}")["eval"][figure] and Path(f"runs/{run}/report.html").is_file()


def said_of(run):
    """The answers to "did it work?", and the page."""
    answers = [verdict.answer for verdict in verdicts(read_results(Path("runs", run)))]
    return answers, Path("runs", run, "report.html").read_text()


def holds_of_paper():
    policies = stages("runs/quickstart")["eval"]["policies"]
    assert list(policies) == ["reference", "sft", "ppo", "dpo"] and policies["ppo"]["samples"] == 16
    assert "best-of-n" in said_of("quickstart")[1]


def holds_of_chat():
    assert stages("runs/chat-cpu")["ppo"]["steps"] == 1 and said_of("chat-cpu")[0] != ["Yes"]


def holds_of_checkable():
    policies = stages("runs/largest_digit")["eval"]["policies"]
    assert said_of("largest_digit")[0] == ["Yes, by its check"] * 3 and policies["original"]["score"] < 0.05
    assert policies["grpo"]["samples"] == 280 and policies["grpo"]["eos_rate"] < 0.05


def holds_of_rubric():
    groups = json.loads(findall(r'id="data">(.*?)</script>', said_of("rubric")[1])[0])["rollouts"][0]["groups"]
    criteria = [answer["criteria"] for group in groups for answer in group["answers"]]
    assert len(criteria) == 128 and all(len(own) == 3 and all(one["reply"] for one in own) for own in criteria)
    assert stages("runs/rubric")["eval"]["measures"] == ["relevance"]


def holds_of_tools():
    original, sft, rl = (own["score"] for own in stages("runs/calculator-cpu")["eval"]["policies"].values())
    assert sft - original > max(rl - sft, 0) and "calculator({" in said_of("calculator-cpu")[1]


def holds_of_from_trl():
    assert Path("runs/quick-start/model.safetensors").is_file()


def holds_of_real_gain():
    answers, page = said_of("praise")
    spread = findall(r"Training spread “<button[^>]*>(.*?)<", page)[0]
    assert answers == ["No"] and stages("runs/praise")["eval"]["policies"]["rl"]["score_gain"] > 1
    assert runpy.run_path("examples/praise.py")["praise"]([spread]) != [0]
    judge = stages("runs/quickstart")["eval"]["judge"]
    assert not judge["circular"] and bool(judge["policies"]) == judge["card"]["passes"]


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("tutorial", ["paper", "chat", "checkable", "rubric", "tools", "from-trl", "real-gain"])
def test_what_a_tutorial_says_holds_with_real_models(tutorial, threads, tmp_path, monkeypatch):
    """After its first block, any other tutorial than `real-gain` needs a GPU or the Hub's datasets."""
    Path("examples").symlink_to(ROOT / "examples")
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
    monkeypatch.setenv("MKL_NUM_THREADS", str(threads))

    with llama_server.serving(tmp_path) if tutorial == "rubric" else nullcontext() as judge:
        if judge:
            monkeypatch.setenv("OPENAI_BASE_URL", judge.url)
        for program, *arguments in commands(tutorial, blocks=None if tutorial == "real-gain" else 1):
            module = ["-m", program] if program == "trl_tldr" else []
            subprocess.run([sys.executable, *module, *arguments], check=True)

    globals()[f"holds_of_{tutorial.replace('-', '_')}"]()


def test_the_reference_is_current():
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "Run `python docs/generate.py`."
