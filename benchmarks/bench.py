"""The benchmark's work folder, and single measurements in it."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from arithmetic import Shape
from transformers import AutoTokenizer

Result = dict[str, Any]

OLD_TRL = "1.12.0"


class OutOfMemoryError(Exception):
    pass


@dataclass
class Bench:
    work: Path
    settings: dict[str, Any]  # for every trainer on both sides
    warm_up_steps: int = 0
    model: Path | str | None = None
    shape: Shape | None = None  # of random weights, for which `model` holds only the tokenizer
    old_trl: Path | None = None
    keeps_processes: bool = False  # a GPU's peak can be reset between measurements, and a CPU's cannot
    processes: dict[str | None, subprocess.Popen[str]] = field(default_factory=dict)

    def __enter__(self) -> "Bench":
        return self

    def __exit__(self, *_: object) -> None:
        while self.processes:
            self.processes.popitem()[1].communicate()

    def fetch_old_trl(self) -> bool:
        self.old_trl = (self.old_trl or self.work / "trl-1.12").resolve()
        install = [
            "install",
            "--quiet",
            "--retries",
            "1",
            "--no-deps",
            "--target",
            str(self.old_trl),
            f"trl=={OLD_TRL}",
        ]
        return self.old_trl.is_dir() or subprocess.run([sys.executable, "-m", "pip", *install]).returncode == 0

    def fetch(self, model: str) -> Any:
        """Keep TRL 1.12 and the tokenizer in the work folder, which can then go to a machine without network."""
        if not self.fetch_old_trl():
            sys.exit(f"TRL {OLD_TRL}, the peer, could not be installed.")
        saved = self.work / "tokenizers" / Path(model).name
        if not saved.is_dir():
            AutoTokenizer.from_pretrained(model).save_pretrained(saved)
        return AutoTokenizer.from_pretrained(saved)

    def fine_tune(self, model: str, summaries: str) -> None:
        """A short SFT, so that responses have real lengths."""
        self.model = self.work / "run" / "sft"
        overrides = {"model": model, "output_dir": self.model.parent, "data.comparisons": "null"}
        overrides |= {"data.completions": summaries, "sft.max_train_rows": 160, "sft.max_eval_rows": 16}
        arguments = [f"--{key}={value}" for key, value in overrides.items()]
        subprocess.run([sys.executable, "-m", "trl_tldr", "sft", "pythia-14m", *arguments], check=True)

    def draw(self, shape: Shape, tokenizer: Any) -> None:
        """Use random weights instead, which need no download."""
        self.model, self.shape = self.work / "random", shape
        tokenizer.add_special_tokens({"pad_token": "[PAD]"})
        tokenizer.save_pretrained(self.model)

    def measure(self, stage: str, rows: list[Any], batch: int, release: str | None, **settings: Any) -> Result:
        """Train in another process, with a release of TRL or else with trl_tldr."""
        job = {"stage": stage, "package": "trl" if release else "trl_tldr", "model": str(self.model), "rows": rows}
        job |= {"batch": batch, "steps": 1 + self.warm_up_steps, "settings": self.settings | settings}
        job |= {"scratch": str(self.work / "scratch"), "shape": self.shape}
        side, log = (
            f"{stage}, {f'TRL {release}' if release else 'trl_tldr'}, {batch} rows, {settings}",
            self.work / f"{release or 'trl_tldr'}.log",
        )
        if release not in self.processes:
            self.processes[release] = self._start(release, log)
        process: Any = self.processes[release]
        print(json.dumps(job), file=process.stdin, flush=True)
        if not (line := process.stdout.readline()):
            sys.exit(log.read_text() or f"{side}: ended with status {process.wait()}")
        if not self.keeps_processes:
            self.__exit__()
        if (result := json.loads(line)) is None:
            raise OutOfMemoryError(side)
        print(f"{side}: {result['seconds']:.2f} s, {result['peak_gib']:.2f} GiB", file=sys.stderr)
        return result

    def _start(self, release: str | None, log: Path) -> subprocess.Popen[str]:
        folders = [str(self.old_trl) if release == OLD_TRL else "", os.environ.get("PYTHONPATH", "")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
        command, pipes = [sys.executable, Path(__file__).with_name("measure.py")], subprocess.PIPE
        with log.open("w") as errors:
            return subprocess.Popen(command, stdin=pipes, stdout=pipes, stderr=errors, env=environment, text=True)
