"""The benchmark's work folder, and single measurements in it."""

import json
import math
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from arithmetic import Shape
from transformers import AutoTokenizer, GPTNeoXConfig, GPTNeoXForCausalLM

from trl_tldr import PPOConfig

Result = dict[str, Any]

OLD_TRL = "1.12.0"
TOKENS_PER_EOS = 50  # which, cut at 53 tokens, makes responses average 33, about what real summaries do


class OutOfMemoryError(Exception):
    pass


@dataclass
class Bench:
    work: Path
    settings: dict[str, Any]  # for every trainer on both sides
    warm_up_steps: int = 0
    model: Path | str | None = None

    def fetch(self, model: str) -> Any:
        """Keep TRL 1.12 and the tokenizer in the work folder, which can then go to a machine without network."""
        if not (self.work / "trl-1.12").is_dir():
            install = ["install", "--quiet", "--no-deps", "--target", str(self.work / "trl-1.12"), f"trl=={OLD_TRL}"]
            subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        saved = self.work / "tokenizers" / Path(model).name
        if not saved.is_dir():
            AutoTokenizer.from_pretrained(model).save_pretrained(saved)
        return AutoTokenizer.from_pretrained(saved)

    def fine_tune(self, model: str, summaries: str) -> None:
        """A short SFT, so that responses have real lengths."""
        self.model = self.work / "run" / "sft"
        overrides = {"model": model, "output_dir": self.model.parent, "data.comparisons": "null"}
        overrides |= {"data.summaries": summaries, "sft.max_train_rows": 160, "sft.max_eval_rows": 16}
        arguments = [f"--{key}={value}" for key, value in overrides.items()]
        subprocess.run([sys.executable, "-m", "trl_tldr", "sft", "pythia-14m", *arguments], check=True)

    def draw(self, shape: Shape, tokenizer: Any) -> None:
        """Use random weights instead, which need no download."""
        self.model = self.work / "random"
        shutil.rmtree(self.model, ignore_errors=True)
        tokenizer.add_special_tokens({"pad_token": "[PAD]"})
        random_policy(shape, tokenizer).save_pretrained(self.model)
        tokenizer.save_pretrained(self.model)

    def measure(self, stage: str, rows: list[Any], batch: int, release: str | None, **settings: Any) -> Result:
        """Train in a new process, with a release of TRL or else with trl_tldr."""
        job = {"stage": stage, "package": "trl" if release else "trl_tldr", "model": str(self.model), "rows": rows}
        job |= {"batch": batch, "steps": 1 + self.warm_up_steps, "settings": self.settings | settings}
        job |= {"scratch": str(self.work / "scratch")}
        files = self.work / "job.json", self.work / "result.json"
        files[0].write_text(json.dumps(job))
        folders = [str(self.work / "trl-1.12") if release == OLD_TRL else "", os.environ.get("PYTHONPATH", "")]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, folders))}
        command = [sys.executable, Path(__file__).with_name("measure.py"), *files]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        side = f"{stage}, {f'TRL {release}' if release else 'trl_tldr'}, {batch} rows, {settings}"
        if "OutOfMemoryError" in process.stderr:
            raise OutOfMemoryError(side)
        if process.returncode:
            sys.exit(process.stderr or f"{side}: ended with status {process.returncode}")
        result = json.loads(files[1].read_text())
        print(f"{side}: {result['seconds']:.1f} s, {result['peak_gib']:.2f} GiB", file=sys.stderr)
        return result


@torch.no_grad()
def random_policy(shape: Shape, tokenizer: Any) -> Any:
    """A Pythia of this shape that picks EOS once in `TOKENS_PER_EOS` tokens, and the others about evenly."""
    sizes = {"hidden_size": shape.width, "intermediate_size": 4 * shape.width, "num_hidden_layers": shape.layers}
    tokens = {"eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    torch.manual_seed(0)
    model = GPTNeoXForCausalLM(
        GPTNeoXConfig(vocab_size=shape.vocabulary, num_attention_heads=shape.heads, **sizes, **tokens)
    )
    norm, head = model.gpt_neox.final_layer_norm, model.get_output_embeddings().weight
    norm.weight[0], norm.bias[0] = 0, 1  # the head's first input is now always 1
    head *= 0.01
    head[tokenizer.eos_token_id, 0] = PPOConfig.temperature * math.log((shape.vocabulary - 1) / (TOKENS_PER_EOS - 1))
    return model
