"""On two machines, each in a working directory of its own: mistakes, and what each process is told of them."""

import io
import json
import os
import shutil
import time
from contextlib import nullcontext, redirect_stderr
from pathlib import Path

import tiny
from filelock import FileLock

from trl_tldr.cli import main
from trl_tldr.errors import UserError
from trl_tldr.trainers import machines

IS_FIRST, outcomes = os.environ["RANK"] == "0", {}


def command(name, *words):
    started = time.monotonic()
    with redirect_stderr(io.StringIO()) as said:
        status = main(words)
    outcomes[name] = {"status": status, "said": said.getvalue(), "seconds": time.monotonic() - started}


def train(name, resume=None, **settings):
    try:
        tiny.trainer("sft", settings={"max_steps": 1, "output_dir": name} | settings).train(resume)
        outcomes[name] = {"status": 0, "said": ""}
    except UserError as error:
        outcomes[name] = {"status": 2, "said": str(error)}


command("run", "run", "../tiny.yaml")
machines.PATIENCE_SECONDS = 0.2
command("sweep", "sweep", "../tiny.yaml", "--seeds=1,2")
shared = ["run", "../tiny.yaml", "--output_dir=../shared", "--stages=sft"]
command("other settings", *shared, f"--sft.learning_rate={1 if IS_FIRST else 2}")
command("other data", *shared, "--data.completions=differs.jsonl", "--data.validation_fraction=0.2")
command("missing data", *shared, "--data.completions=first-only.jsonl", "--data.validation_fraction=0.2")
with FileLock("../busy/.lock") if IS_FIRST else nullcontext():
    command("busy", "run", "../tiny.yaml", "--output_dir=../busy")
command("shared sweep", "sweep", "../tiny.yaml", "--seeds=1,2", "--output_dir=../swept", "--stages=sft")
train("trainer", save_strategy="steps")
train("no checkpoints")
train("copies", save_on_each_node=True)
train("shared trainer", save_strategy="steps", output_dir="../kept")
if IS_FIRST:
    shutil.copytree("../kept", "own")
train("own checkpoint", "own/checkpoint-1")
Path("outcomes.json").write_text(json.dumps(outcomes))
