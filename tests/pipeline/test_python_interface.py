"""`trl_tldr.run` and `Run`."""

import json
import os
import re
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest
import tiny
from transformers import TrainerCallback

import trl_tldr
from trl_tldr import Run
from trl_tldr.cli import main
from trl_tldr.errors import UserError
from trl_tldr.pipeline.recipe.loading import load_recipe
from trl_tldr.rewards.given import GivenFunction

ONLINE = {"stages": ["ppo"], "ppo.advantage_estimator": "grpo", "ppo.missing_eos_score": None}


def letters(completions):
    return [text.count("e") for text in completions]


def defined(source):
    """As a notebook's cell does."""
    names = {"__name__": "__main__", "partial": partial, "cache": cache, "re": re}
    exec(source, names)
    return names["reward"]


@pytest.mark.long
def test_a_mapping_with_a_function_trains_as_a_file_with_its_name_does(recipe):
    Path("mine.py").write_text("def letters(completions):\n    return [text.count('e') for text in completions]\n")
    words = ["--stages=ppo", "--ppo.advantage_estimator=grpo", "--ppo.missing_eos_score=null"]
    assert main(["run", "tiny.yaml", *words, "--rewards=mine.py:letters", "--output_dir=named"]) == 0
    logged = []

    run = trl_tldr.run(
        {"extends": "tiny.yaml", **ONLINE},
        {"output_dir": Path("given"), "rewards": [letters]},
        callbacks=[logged.append],
    )

    ours, theirs = (trl_tldr.load_policy(path) for path in (run.model_path("ppo"), "named/ppo"))
    start = trl_tldr.load_policy(run.model_path("original"))
    assert (
        tiny.distance(tiny.weights(ours), tiny.weights(theirs)) == 0 < tiny.distance(*map(tiny.weights, (ours, start)))
    )
    assert run.summary == json.loads(Path("given/summary.json").read_text())
    episodes = run.episodes("ppo")
    assert [episode["step"] for episode in episodes] == [1] * 4 + [2] * 4 and episodes == Run.open("named").episodes(
        "ppo"
    )
    assert [one["rewards"] for one in episodes] == [{"letters": one["completion"].count("e")} for one in episodes]
    first = next(line for line in logged if "rewards/letters/mean" in line)
    assert (first["stage"], first["step"]) == ("ppo", 1)
    assert first["rewards/letters/mean"] == np.mean([one["rewards"]["letters"] for one in episodes[:4]])


@pytest.mark.long
def test_a_function_that_keeps_a_log_resumes_and_a_changed_one_is_refused(recipe, capsys):
    source = "calls, WORD = [], {!r}\ndef reward(completions):\n    calls.append(1)\n"
    source += "    return [text.count(WORD) for text in completions]"
    reward = defined(source.format("e"))
    settings = ONLINE | {"rewards": [reward], "ppo.max_steps": 3, "ppo.save_steps": 1}

    class Crash(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                raise RuntimeError("The kernel died.")

    with pytest.raises(RuntimeError, match="kernel"):
        trl_tldr.run("tiny.yaml", settings, callbacks=[Crash])
    with pytest.raises(UserError, match="not finished"):
        Run.open("run").model_path("ppo")
    run = trl_tldr.run("tiny.yaml", settings)
    calls = len(reward.__globals__["calls"])

    assert [episode["step"] for episode in run.episodes("ppo")] == [1] * 4 + [2] * 4 + [3] * 4
    assert trl_tldr.run("tiny.yaml", settings) == run and len(reward.__globals__["calls"]) == calls
    with pytest.raises(UserError, match="WORD"):
        trl_tldr.run("tiny.yaml", settings | {"rewards": [defined(source.format("a"))]})
    assert main(["run", "run/recipe.yaml"]) == 2 and "Go on from Python" in capsys.readouterr().err
    assert main(["generate", "run", "--prompt", "Hello"]) == main(["report", "run"]) == 0


def test_a_larger_budget_adds_to_the_saved_episodes(finished):
    before = Run.open("run").episodes("ppo")

    after = trl_tldr.run("tiny.yaml", {"ppo.max_steps": 3}, only="ppo").episodes("ppo")

    assert after[:8] == before and [episode["step"] for episode in after[8:]] == [3] * 4


@pytest.mark.parametrize(
    "source",
    [
        "def reward(completions): return [{}]",
        "import torch\n@torch.no_grad()\ndef reward(completions): return [{}]",
        "class Base:\n  def __call__(self, completions): return [{}]\nclass Own(Base): pass\nreward = Own()",
        "class Own:\n  @classmethod\n  def score(cls, completions): return [{}]\nreward = Own.score",
        "class Own:\n  n = property(lambda self: {})\nown = Own()\nreward = lambda completions: [own.n]",
        "import numpy as np\nMOST = np.int64({})\nreward = lambda completions: [MOST]",
        "import numpy as np\nALL = np.full(3, {}, np.float32)\nreward = lambda completions: ALL",
        "import pandas as pd\nALL = pd.DataFrame([{}])\nreward = lambda completions: ALL[0]",
        "MOST = {}\nRULES = [lambda text: MOST]\nreward = lambda completions: [RULES[0](0)]",
        "from scipy.special import expit\nreward = lambda completions, key=str.lower: [expit({})]",
        "from dataclasses import *\n@dataclass\nclass Own: n: int\nOWN = Own({})\nreward = lambda completions: [OWN.n]",
        "LIMIT = {}\nreward = lambda completions: [len(text) < LIMIT for text in completions]",
        "def helper(text): return {}\ndef reward(completions): return [helper(text) for text in completions]",
        "@cache\ndef helper(text): return {}\ndef reward(completions): return list(map(helper, completions))",
        "def reward(completions, limit={}): return [limit]",
        "def make(limit): return lambda completions: [limit]\nreward = make({})",
        "reward = partial(lambda completions, limit: [limit], limit={})",
        "WORDS = {{'a': {{'b', '{}'}}}}\ndef reward(completions): return [WORDS]",
        "PATTERN = re.compile('{}')\ndef reward(completions): return [PATTERN]",
        "class Limit:\n  def __call__(self, completions): return [{}]\nreward = Limit()",
        "class Own:\n  def score(self, completions): return [self.n]\nown = Own()\nown.n = {}\nreward = own.score",
    ],
)
def test_a_change_in_what_a_function_reads_shows_and_its_place_does_not(source):
    def fingerprint(text):
        function = GivenFunction("python:reward", defined(text))
        return function.fingerprint(), function.variables()

    assert (
        fingerprint(source.format(1)) == fingerprint("\n# moved\n" + source.format(1)) != fingerprint(source.format(2))
    )


def test_a_variable_that_only_shares_a_methods_name_is_not_read():
    reward = defined("count = 1\nreward = lambda completions: [text.count('e') for text in completions]")

    assert "count" not in GivenFunction("python:reward", reward).variables()


def test_a_log_that_only_the_evaluation_writes_to_outdates_no_stage(recipe):
    reward = defined(
        "seen = []\ndef reward(completions):\n    seen.extend(completions[8:])\n    return [1] * len(completions)"
    )
    settings = ONLINE | {"rewards": [reward], "stages": ["ppo", "eval"], "ppo.max_steps": 1, "eval.pool_size": None}

    run = trl_tldr.run("tiny.yaml", settings)

    assert reward.__globals__["seen"] and trl_tldr.run("tiny.yaml", settings) == run


def test_overrides_by_key_give_what_the_command_lines_do(recipe):
    by_key = {"ppo.kl_coef": np.float64(0.1), "ppo": {"lam": 1}, "lora": True, "lora.r": 4, "stages": ("sft", "ppo")}
    words = ["--ppo.kl_coef=0.1", "--ppo.lam=1", "--lora.r=4", "--stages=sft,ppo"]

    ours, theirs = load_recipe(Path("tiny.yaml"), by_key), load_recipe("tiny.yaml", words)

    assert (ours.lora, ours.stages) == (theirs.lora, theirs.stages)
    assert [ours.sections["ppo"][key] for key in ("kl_coef", "lam", "num_generations")] == [0.1, 1, 2]
    assert by_key["ppo"] == {"lam": 1}


def test_two_functions_of_one_name_stay_apart(recipe):
    first, second = (lambda completions: [1]), (lambda completions: [2])

    loaded = load_recipe("tiny.yaml", {"rewards": [first, {"from": second, "name": "two"}], "ppo.rewards": second})

    assert loaded.rewards == ["python:lambda", {"from": "python:lambda_2", "name": "two"}]
    assert loaded.sections["ppo"]["rewards"] == ["python:lambda_2"]
    assert loaded.functions == {"python:lambda": first, "python:lambda_2": second}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: trl_tldr.run("tiny.yaml", {"ppo.kl_cof": 1}), "Did you mean `kl_coef`"),
        (lambda: trl_tldr.run("tiny.yaml", {"ppo": 1, "ppo.lam": 1}), "also set as a whole"),
        (lambda: trl_tldr.run("tiny.yaml", {"rewards": [tiny.policy()]}), "folder or Hub id"),
        (lambda: trl_tldr.run("tiny.yaml", callbacks=[lambda: None]), "one dict"),
        (lambda: trl_tldr.run("tiny.yaml", only="pop"), "The stages are|Did you mean"),
        (lambda: trl_tldr.run("tiny.yaml", {"data.prompts": np.ones(2)}), "`data.prompts` is of the type ndarray"),
        (lambda: trl_tldr.run("tiny.yaml", {"rewards": [{"from": letters, "args": {"of": {1}}}]}), "args.of.*partial"),
        (lambda: trl_tldr.run(3), "A recipe is"),
        (lambda: Run.open("nowhere"), "not a run's folder"),
        (lambda: Run.open("run").episodes("sft"), "no episodes"),
        (lambda: Run.open("run").model_path("rl"), "Its stages are sft"),
        (lambda: Run.open("run").model_path("eval"), "makes no model"),
    ],
)
def test_a_mistake_is_named(finished, call, message):
    with pytest.raises(UserError, match=message):
        call()


def test_reading_a_run_loads_no_torch(finished):
    code = "import sys, trl_tldr; run = trl_tldr.Run.open('run'); run.summary, run.model_path('ppo')\n"
    code += "print(len(run.episodes('ppo')), 'torch' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["8", "False"]


@pytest.mark.slow
def test_the_manuals_example_runs_in_a_notebook(original):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    page = (Path(__file__).parents[2] / "docs/python.md").read_text(encoding="utf-8")
    small = (original / "tiny.yaml").as_posix()
    cells = [code.replace('"quickstart"', repr(small)) for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL)]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in (*cells, cells[0])])

    nbclient.NotebookClient(notebook, resources={"metadata": {"path": os.getcwd()}}).execute()

    assert "ppo is finished already" in str(notebook.cells[-1].outputs)
    assert {"brevity"} == Run.open("runs/brief").episodes("ppo")[0]["rewards"].keys()
