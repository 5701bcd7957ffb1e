"""How time and memory grow: data preparation at multiples of the paper's size, and PPO over many rollouts.

python benchmarks/scale.py data DATA --times 1
python benchmarks/scale.py ppo DATA --rollouts 200
"""

import argparse
import json
import resource
import tempfile
import time
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean

import datasets
import psutil
from transformers import TrainerCallback

from trl_tldr import (
    DataConfig,
    PPOConfig,
    PPOTrainer,
    load_comparisons,
    load_completions,
    load_policy,
    load_reward_model,
)
from trl_tldr.models.weights.loading import load_tokenizer

MODEL = "EleutherAI/pythia-14m"
PAPER_ROWS = {"tldr": 117_000, "comparisons": 93_000}
MIB = 2**20


def write_varied(source: Path, target: Path, count: int) -> None:
    """The real rows over and over. Each pass has other titles and posts, so nothing can be cached across passes."""
    lines = source.read_text(encoding="utf-8").splitlines()
    with target.open("w", encoding="utf-8") as file:
        for number, line in enumerate(islice(cycle(lines), count)):
            row = json.loads(line)
            post = row.get("info", row)
            post |= {key: f"{number // len(lines)} {post[key]}" for key in ("title", "post")}
            file.write(json.dumps(row) + "\n")


def data(args: argparse.Namespace, work: Path) -> dict:
    datasets.disable_caching()  # or a second run would time the cache
    for name, count in PAPER_ROWS.items():
        (work / name).mkdir()
        write_varied(args.data / name / "train.jsonl", work / name / "train.jsonl", int(count * args.times))
        write_varied(args.data / name / "validation.jsonl", work / name / "validation.jsonl", 10)
    tokenizer, config = load_tokenizer(MODEL), DataConfig(str(work / "tldr"), str(work / "comparisons"))
    before, started, used = psutil.Process().memory_info().rss, time.monotonic(), time.process_time()
    loaded = [load(config, tokenizer, "train") for load in (load_completions, load_comparisons)]
    return {
        "read": [report.read for _, report in loaded],
        "seconds": round(time.monotonic() - started),
        "cpu_seconds": round(time.process_time() - used),
        "mib_before": before // MIB,
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
    }


class Resident(TrainerCallback):
    def __init__(self) -> None:
        self.mib: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.mib.append(psutil.Process().memory_info().rss / MIB)


def ppo(args: argparse.Namespace, work: Path) -> dict:
    tokenizer, memory = load_tokenizer(MODEL), Resident()
    posts = load_completions(DataConfig(str(args.data / "tldr")), tokenizer, "train")[0]
    sizes = {"global_batch_size": 8, "num_generations": 4, "num_ppo_epochs": 1, "response_length": 24}
    rest = {"guard": "warn", "missing_eos_score": None, "save_steps": 50, "save_total_limit": 1, "bf16": False}
    config = PPOConfig.paper(output_dir=str(work), max_steps=args.rollouts, **sizes, **rest)
    scorer = load_reward_model(MODEL, new_head=True)
    PPOTrainer(config, tokenizer, load_policy(MODEL), None, scorer, posts, callbacks=[memory]).train()
    tenth = max(args.rollouts // 10, 1)
    return {"mean_mib_by_tenth": [round(fmean(memory.mib[at : at + tenth])) for at in range(0, args.rollouts, tenth)]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("data", "ppo"))
    parser.add_argument("data", type=Path, help="a folder with tldr/ and comparisons/, each with a file per split")
    parser.add_argument("--times", type=float, default=1, help="the paper's size")
    parser.add_argument("--rollouts", type=int, default=200)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps({"data": data, "ppo": ppo}[arguments.what](arguments, Path(folder))))
