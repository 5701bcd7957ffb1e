"""One measurement in a process of its own: `measure.py JOB.json RESULT.json`. `against_trl.py` writes the jobs."""

import json
import resource
import sys
import time
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

NAMES = {"sft": "SFT", "reward": "Reward", "dpo": "DPO", "ppo": "PPO"}
PPO_PHASES = {"sample": "_sample", "score": "_score", "advantages": "_advantages", "update": "_update"}


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Stopwatch(TrainerCallback):
    """From the start of training to the end of the last step, so loading and tokenising are left out."""

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self.started = now()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds = now() - self.started


def build_trainer(job: dict[str, Any], stopwatch: Stopwatch) -> Any:
    stage, rows, folder = job["stage"], job["rows"], job["model"]
    package = import_module("trl.experimental.ppo" if (job["package"], stage) == ("trl", "ppo") else job["package"])
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left" if stage == "ppo" else "right")

    def policy() -> Any:
        return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def scorer() -> Any:
        return AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32, num_labels=1)

    torch.manual_seed(0)
    models = {"model": scorer() if stage == "reward" else policy()}
    if stage in ("dpo", "ppo"):
        models["ref_model"] = policy()
    if stage == "ppo":
        models |= {"reward_model": scorer(), "value_model": scorer()}

    settings = {"output_dir": job["scratch"], "report_to": "none", "save_strategy": "no", "disable_tqdm": True}
    settings |= {"bf16": False, "gradient_checkpointing": False, "learning_rate": 3e-6, "num_train_epochs": 1}
    settings |= {"per_device_train_batch_size": job["micro_batch"]}
    settings |= {"gradient_accumulation_steps": job["batch"] // job["micro_batch"]} | job["settings"]
    args = getattr(package, f"{NAMES[stage]}Config")(**settings)
    return getattr(package, f"{NAMES[stage]}Trainer")(
        args=args, processing_class=tokenizer, train_dataset=Dataset.from_list(rows), callbacks=[stopwatch], **models
    )


def timed(method: Callable[..., Any], name: str, seconds: Counter[str]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        started = now()
        result = method(*args)
        seconds[name] += now() - started
        return result

    return call


def measure(job: dict[str, Any]) -> dict[str, Any]:
    stopwatch, phases = Stopwatch(), Counter[str]()
    trainer = build_trainer(job, stopwatch)
    if (job["package"], job["stage"]) == ("trl_tldr", "ppo"):
        for name, method in PPO_PHASES.items():
            setattr(trainer, method, timed(getattr(trainer, method), name, phases))
    trainer.train()
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident
    return {"seconds": stopwatch.seconds, "peak_gib": peak / 2**30, "phases": phases}


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(measure(json.loads(Path(sys.argv[1]).read_text()))))
