"""One measurement in a process of its own: `measure.py JOB.json RESULT.json`. `bench.py` writes the jobs."""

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
PPO_PHASES = {"sample": "_sample", "score": "_score", "critic": "_train_critic", "policy": "_train_policy"}


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


class Stopwatch(TrainerCallback):
    """Times the last step, as one in the middle of a run: loading, tokenising and Adam's allocation come before it."""

    def __init__(self) -> None:
        self.running = Counter[str]()

    def time_phase(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            started = now()
            result = method(*args)
            self.running[name] += now() - started
            return result

        return call

    def on_train_begin(self, *args: Any, optimizer: Any, **kwargs: Any) -> None:
        optimizer = getattr(optimizer, "optimizer", optimizer)
        for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
            parameter.grad = torch.zeros_like(parameter)
        optimizer.step()  # without gradient or decay, it moves no weight
        optimizer.zero_grad()
        self.started = now()

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.seconds, self.started = now() - self.started, now()
        self.phases, self.running = self.running, Counter[str]()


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
    settings |= {"gradient_checkpointing": False, "learning_rate": 3e-6, "lr_scheduler_type": "constant"}
    settings |= {"total_episodes": job["steps"] * job["batch"]} if stage == "ppo" else {"max_steps": job["steps"]}
    settings |= job["settings"]
    settings["gradient_accumulation_steps"] = job["batch"] // settings["per_device_train_batch_size"]
    args = getattr(package, f"{NAMES[stage]}Config")(**settings)
    return getattr(package, f"{NAMES[stage]}Trainer")(
        args=args, processing_class=tokenizer, train_dataset=Dataset.from_list(rows), callbacks=[stopwatch], **models
    )


def peak_resident_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's `ru_maxrss` starts at the parent's peak.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def measure(job: dict[str, Any]) -> dict[str, Any]:
    stopwatch, is_our_ppo = Stopwatch(), (job["package"], job["stage"]) == ("trl_tldr", "ppo")
    trainer = build_trainer(job, stopwatch)
    for name, method in PPO_PHASES.items() if is_our_ppo else ():
        setattr(trainer, method, stopwatch.time_phase(name, getattr(trainer, method)))
    trainer.train()
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak_resident_bytes()
    result = {"seconds": stopwatch.seconds, "peak_gib": peak / 2**30}
    if is_our_ppo:
        return result | {
            "phases": stopwatch.phases,
            "response_tokens": trainer.state.log_history[-2]["response/length"],
        }
    return result


if __name__ == "__main__":
    Path(sys.argv[2]).write_text(json.dumps(measure(json.loads(Path(sys.argv[1]).read_text()))))
