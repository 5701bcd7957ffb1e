"""The whole GPU path in one command, without a network. See docs/speed.md.

It runs `doctor`, races each trainer against TRL at the 1B shape, and holds each consumer recipe to its card's memory.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import torch
from against_trl import best_peer, compare, known_peer, print_speed
from arithmetic import PYTHIAS, Shape
from bench import OLD_TRL, Bench
from random_models import random_policy, word_tokenizer, write_random_posts
from workloads import workloads

from trl_tldr import DataConfig, load_comparisons, load_summaries
from trl_tldr.pipeline.planning.plan import RESERVE_GIB
from trl_tldr.pipeline.recipe.files import shipped_recipes

PARTS = ("doctor", "race", "cards")
SHAPES = {"1b": PYTHIAS["1B"], "2.8b": Shape(2560, 32, heads=32), "6.9b": PYTHIAS["6.9B"]}
SEARCH_ROWS, SMALLEST_MICRO_BATCH = 64, 16
TWO_STEPS = {"trainer.max_steps": 2, "trainer.global_batch_size": 32, "trainer.save_strategy": "no"}
TWO_STEPS |= {"trainer.max_train_rows": 64, "ppo.global_batch_size": 64, "ppo.num_ppo_epochs": 1}
TWO_STEPS |= {
    "ppo.num_sample_generations": 0,
    "eval.pool_size": "null",
    "eval.temperature": 0.7,
    "trainer.disable_tqdm": "true",
}


def doctor() -> bool:
    return subprocess.run([sys.executable, "-m", "trl_tldr", "doctor"]).returncode == 0


def matrix_rate() -> float:
    """TFLOP/s in a large bf16 product, kept up for about a second, as training keeps it up."""
    left, right = (torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    products, started = 0, None
    while started is None or time.perf_counter() - started < 1:
        for _ in range(20):
            left @ right
        torch.cuda.synchronize()
        products, started = (0, time.perf_counter()) if started is None else (products + 20, started)
    return products * 2 * 8192**3 / (time.perf_counter() - started) / 1e12


def race(options: argparse.Namespace, data: DataConfig) -> bool:
    tokenizer, rate = word_tokenizer(), matrix_rate()
    torch.cuda.empty_cache()
    summaries, comparisons = (list(load(data, tokenizer, "train")[0]) for load in (load_summaries, load_comparisons))
    peers, results = dict(options.peers), []
    with Bench(options.work, {"bf16": True}, 1, old_trl=options.old_trl, keeps_processes=True) as bench:
        old = OLD_TRL if bench.fetch_old_trl() else version("trl")
        if old != OLD_TRL:
            print(f"Without TRL {OLD_TRL}, PPO has no peer and is left out of the race. See --old-trl.")
        bench.draw(PYTHIAS["1B"], tokenizer)
        small = {work.stage: work for work in reversed(workloads(summaries, comparisons, SEARCH_ROWS, SEARCH_ROWS))}
        for workload in workloads(summaries, comparisons, options.batch, options.episodes):
            if (stage := workload.stage) in options.stages and (stage != "ppo" or old == OLD_TRL):
                peers[stage] = peers.get(stage) or best_peer(bench, small[stage], SMALLEST_MICRO_BATCH, old)
                own = {"torch_compile": True, "gradient_checkpointing": None}
                own |= {"local_rollout_forward_batch_size": options.episodes} if stage == "ppo" else {}
                results += compare(bench, workload, peers[stage], options.repeats, **own)
    (options.work / "results.json").write_text(json.dumps(results, indent=2))
    print_speed(results)
    print(f"\nThe card multiplies bf16 matrices at {rate:.0f} TFLOP/s.")
    print("\n| Trainer | Mode | Tokens a second | TFLOP/s | Of that rate |\n|---|---|---|---|---|")
    for row in results:
        tokens, tflops = (median(run[name] for run in row["ours"]) for name in ("tokens_per_second", "tflops"))
        print(f"| {row['stage']} | {row['variant']} | {tokens:,.0f} | {tflops:.0f} | {tflops / rate:.0%} |")
    failed = {path for row in results for run in row["ours"] for path in run["failed_paths"]}
    print(f"\nThese fast paths failed their checks: {', '.join(sorted(failed))}." if failed else "")
    return not failed


def cards(options: argparse.Namespace, data: DataConfig) -> bool:
    """All five stages of each recipe. Nothing is timed, so as many run at once as the GPU has room for."""
    named = {name: re.search(r"(\d+) GB card", path.read_text()) for name, path in shipped_recipes().items()}
    waiting = sorted(((int(card[1]), name) for name, card in named.items() if card), reverse=True)
    room, running, rows = torch.cuda.mem_get_info()[0] / 2**30, [], []
    for card, name in waiting:
        if card > room:
            rows.append((name, card, "not run: this GPU is smaller", True))
            continue
        while card + sum(other for _, other, _ in running) > room:
            rows.append(finish_recipe(options.work, *running.pop(0)))
        running.append((name, card, start_recipe(options.work, name, card, data)))
    rows += [finish_recipe(options.work, *run) for run in running]
    print("\n| Recipe | Card, GB | Result |\n|---|---|---|")
    print("\n".join(f"| {name} | {card} | {result} |" for name, card, result, _ in sorted(rows)))
    return all(passed for *_, passed in rows)


def start_recipe(work: Path, name: str, card: int, data: DataConfig) -> subprocess.Popen[bytes]:
    size, tokenizer = name.split("-")[1], word_tokenizer()
    if not (model := work / f"random-{size}").is_dir():
        with torch.device("cuda"):
            random_policy(SHAPES[size], tokenizer).bfloat16().save_pretrained(model)
        tokenizer.save_pretrained(model)
        torch.cuda.empty_cache()
    shutil.rmtree(work / name, ignore_errors=True)
    overrides = TWO_STEPS | {"model": model, "output_dir": work / name}
    overrides |= {"data.summaries": data.summaries, "data.comparisons": data.comparisons}
    command = [
        sys.executable,
        __file__,
        "--within",
        str(card),
        name,
        *(f"--{key}={value}" for key, value in overrides.items()),
    ]
    with (work / f"{name}.log").open("w") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"OMP_NUM_THREADS": "2"})


def run_within(card: str, *arguments: str) -> int:
    """PyTorch may take the card's memory, less what the plan leaves for the driver and a desktop."""
    from trl_tldr.cli import main

    torch.cuda.set_per_process_memory_fraction((int(card) - RESERVE_GIB["gpu"]) * 2**30 / torch.cuda.mem_get_info()[1])
    status = main(["run", *arguments])
    print(f"\nPeak: {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")
    return status


def finish_recipe(work: Path, name: str, card: int, process: subprocess.Popen[bytes]) -> tuple[str, int, str, bool]:
    status, log = process.wait(), (work / f"{name}.log").read_text()
    if status or "failed its check" in log:
        print(log[-2000:], file=sys.stderr)
        return name, card, f"failed: see {name}.log", False
    peak, retries = re.search(r"Peak: (.*)", log)[1], log.count("Memory ran out")
    return name, card, f"fits: peak {peak}, {retries} retries with less", True


def read_options() -> argparse.Namespace:
    stages: Any = ("sft", "reward", "dpo", "ppo")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--stages", nargs="+", choices=stages, default=stages, help="of the race")
    parser.add_argument("--batch", type=int, default=128, help="posts or pairs in a step")
    parser.add_argument("--episodes", type=int, default=256, help="in PPO's rollout")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--peers", nargs="+", type=known_peer, default=[], help="skip a search, as in ppo:1.12.0:16")
    parser.add_argument(
        "--old-trl", type=Path, help=f"a folder made by: pip install --no-deps --target FOLDER trl=={OLD_TRL}"
    )
    parser.add_argument("--work", type=lambda path: Path(path).resolve(), default="runs/benchmark-gpu")
    options = parser.parse_args()
    if options.repeats < 1 or any(size < 1 or size % SEARCH_ROWS for size in (options.batch, options.episodes)):
        parser.error(f"--repeats must be above 0, and --batch and --episodes multiples of {SEARCH_ROWS}")
    if not torch.cuda.is_available():
        parser.error("there is no CUDA GPU here. For a CPU, use against_trl.py and `trl_tldr doctor`")
    return options


def main() -> int:
    options, passed = read_options(), {}
    data = DataConfig(*write_random_posts(options.work / "data", max(options.episodes, options.batch) * 2))
    print(f"On {torch.cuda.get_device_name()}, with PyTorch {torch.__version__}\n", flush=True)
    for name, part in {"doctor": lambda *_: doctor(), "race": race, "cards": cards}.items():
        if name in options.parts:
            started = time.perf_counter()
            passed[name] = part(options, data)
            print(
                f"\n{name}: {'passed' if passed[name] else 'FAILED'} in {time.perf_counter() - started:.0f} s\n",
                flush=True,
            )
    return 0 if all(passed.values()) else 1


if __name__ == "__main__":
    sys.exit(run_within(*sys.argv[2:]) if sys.argv[1:2] == ["--within"] else main())
