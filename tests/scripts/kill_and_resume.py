"""Kill a recipe's run at random moments, start it again each time, and compare its end with an unbroken run's.

python tests/scripts/kill_and_resume.py FOLDER quickstart --runs 2 --kills 6 --lora.r 8
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import random
import sys
import time
from pathlib import Path

import trl_tldr.pipeline.running.runner  # noqa: F401  each attempt is a fork, so that no kill is spent on the imports
from trl_tldr.cli import main
from trl_tldr.pipeline.recipe.loading import load_recipe


def attempt(command, folder):
    with open(f"{folder}.log", "a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
        sys.exit(main([*command, f"--output_dir={folder}"]))


def start(command, folder):
    process = multiprocessing.get_context("fork").Process(target=attempt, args=(command, folder))
    process.start()
    return process


def finish(command, folder):
    (process := start(command, folder)).join()
    assert process.exitcode == 0, Path(f"{folder}.log").read_text()[-3000:]


def results(folder):
    files = [*folder.glob("**/*.safetensors"), *folder.glob("*/*.jsonl")]
    return {str(file.relative_to(folder)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def is_finished(folder, stage):
    record = folder / stage / "stage.json"
    return record.is_file() and json.loads(record.read_text())["figures"] is not None


def torn(folder):
    return {path for path in folder.glob("*/checkpoint-*") if not (path / "trainer_state.json").is_file()}


def stages_of(command):
    return load_recipe(command[1], command[2:]).stages


def kill_once(command, folder, stage, seconds, in_a_save):
    """Some seconds into a stage, or in its next save. Returns where the kill fell, or None if the run ended first."""
    process, left_torn, order = start(command, folder), torn(folder), stages_of(command)
    while process.is_alive() and not all(is_finished(folder, name) for name in order[: order.index(stage)]):
        time.sleep(0.005)
    deadline = time.monotonic() + seconds
    while process.is_alive() and (not torn(folder) - left_torn if in_a_save else time.monotonic() < deadline):
        time.sleep(0.001)
    process.kill()
    process.join()
    assert process.exitcode in (0, -9), Path(f"{folder}.log").read_text()[-3000:]
    place = next((name for name in order if not is_finished(folder, name)), "the report")
    return place + " (in a save)" * bool(torn(folder) - left_torn) if process.exitcode else None


def survives(top, command, runs, kills, seed, only):
    finish(command, top / "unbroken")
    expected, generator, outcomes = results(top / "unbroken"), random.Random(seed), []
    stages = json.loads((top / "unbroken/summary.json").read_text())["stages"]
    for folder in (top / f"broken-{number}" for number in range(runs)):
        targets = [*(only or stages), *generator.choices(only or list(stages), k=kills)][:kills]
        places = [
            kill_once(
                command,
                folder,
                stage,
                generator.uniform(0, 0.9) * stages[stage]["seconds"],
                number % 3 == 1 and "steps" in stages[stage],
            )
            for number, stage in enumerate(sorted(targets, key=stages_of(command).index))
        ]
        finish(command, folder)
        found = results(folder)
        differing = sorted(name for name in expected | found if expected.get(name) != found.get(name))
        outcomes.append({"kills": list(filter(None, places)), "files": len(expected), "differing": differing})
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("recipe")
    for name, default in (("--runs", 2), ("--kills", 6), ("--kill-seed", 0)):
        parser.add_argument(name, type=int, default=default)
    parser.add_argument("--kill-in", nargs="+", help="only these stages")
    args, overrides = parser.parse_known_args()
    args.folder.mkdir(parents=True)
    outcomes = survives(
        args.folder, ["run", args.recipe, *overrides], args.runs, args.kills, args.kill_seed, args.kill_in
    )
    print(json.dumps(outcomes))
    sys.exit(any(outcome["differing"] for outcome in outcomes))
