"""Each consumer recipe of the paper's sizes, for two steps of every stage, within the memory of its card.

`gpu.py` starts this file once for each recipe, with the card's GB and the arguments of `trl_tldr run`.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from arithmetic import PYTHIAS, Shape
from random_models import random_policy, word_tokenizer

from trl_tldr import DataConfig
from trl_tldr.cli import main
from trl_tldr.pipeline.planning.plan import RESERVE_GIB
from trl_tldr.pipeline.recipe.files import shipped_recipes

SHAPES = {"1b": PYTHIAS["1B"], "2.8b": Shape(2560, 32, heads=32), "6.9b": PYTHIAS["6.9B"]}
# The batch sizes stay the recipe's own, since they decide the memory.
TWO_STEPS = {
    "trainer.max_steps": 2,
    "trainer.max_train_rows": 256,
    "trainer.save_strategy": "no",
    "trainer.disable_tqdm": "true",
    "ppo.num_sample_generations": 0,
    "eval.pool_size": "null",
    "eval.temperature": 0.7,
}


class Trial(NamedTuple):
    card: int  # GB
    recipe: str
    quantization: str | None = None

    @property
    def name(self) -> str:
        return f"{self.recipe}-as-{self.quantization}" if self.quantization else self.recipe


class Outcome(NamedTuple):
    trial: Trial
    fits: bool
    text: str


def trials() -> list[Trial]:
    """What the recipes' comments promise, largest card first."""
    found = []
    for name, path in shipped_recipes().items():
        if name.startswith("pythia-"):
            for quantization, card in re.findall(r"(?:--quantization (\w+).*?)?(\d+) GB card", path.read_text()):
                found.append(Trial(int(card), name, quantization or None))
    return sorted(found, key=lambda trial: -trial.card)


def check_cards(work: Path, data: DataConfig) -> bool:
    """Nothing is timed, so as many run at once as the GPU has room for."""
    free, total = (size / 2**30 for size in torch.cuda.mem_get_info())
    running: list[tuple[Trial, subprocess.Popen[bytes]]] = []
    outcomes = []
    for trial in trials():
        if trial.card - RESERVE_GIB["gpu"] > free:
            outcomes.append(Outcome(trial, False, f"not run: this GPU has {free:.1f} of {total:.1f} GiB free"))
            continue
        while running and trial.card + sum(other.card for other, _ in running) > free:
            outcomes.append(finish(work, *running.pop(0)))
        running.append((trial, start(work, trial, data)))
    outcomes += [finish(work, trial, process) for trial, process in running]

    print("\n| Recipe | Card, GB | Result |\n|---|---|---|")
    for trial, _, text in sorted(outcomes, key=lambda outcome: outcome.trial.name):
        print(f"| {trial.name} | {trial.card} | {text} |")
    return all(outcome.fits for outcome in outcomes)


def start(work: Path, trial: Trial, data: DataConfig) -> subprocess.Popen[bytes]:
    shutil.rmtree(work / trial.name, ignore_errors=True)
    overrides = TWO_STEPS | {"model": random_model(work, trial.recipe.split("-")[1]), "output_dir": work / trial.name}
    overrides |= {"data.completions": data.completions, "data.comparisons": data.comparisons}
    if trial.quantization:
        overrides["quantization"] = trial.quantization
    command = [sys.executable, __file__, str(trial.card), trial.recipe]
    command += [f"--{key}={value}" for key, value in overrides.items()]
    with (work / f"{trial.name}.log").open("w") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"OMP_NUM_THREADS": "2"})


def random_model(work: Path, size: str) -> Path:
    folder, tokenizer = work / f"random-{size}", word_tokenizer()
    if not folder.is_dir():
        with torch.device("cuda"):
            random_policy(SHAPES[size], tokenizer, torch.bfloat16).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        torch.cuda.empty_cache()
    return folder


def finish(work: Path, trial: Trial, process: subprocess.Popen[bytes]) -> Outcome:
    status, log = process.wait(), (work / f"{trial.name}.log").read_text()
    if status or "failed its check" in log:
        print(log[-2000:], file=sys.stderr)
        return Outcome(trial, False, f"failed: see {trial.name}.log")
    stages = json.loads((work / trial.name / "summary.json").read_text())["stages"]
    highest = max(stages, key=lambda name: stages[name]["peak_gib"])
    peak, retries = stages[highest]["peak_gib"], log.count("Memory ran out")
    return Outcome(trial, True, f"fits: peak {peak:.1f} GiB in {highest}, {retries} retries with less")


def run_within(card: str, *arguments: str) -> int:
    """PyTorch may take the card's memory, less what the plan leaves for the driver and a desktop."""
    torch.cuda.set_per_process_memory_fraction((int(card) - RESERVE_GIB["gpu"]) * 2**30 / torch.cuda.mem_get_info()[1])
    return main(["run", *arguments])


if __name__ == "__main__":
    sys.exit(run_within(*sys.argv[1:]))
