"""The whole GPU path in one command, without a network. See docs/speed.md.

It runs `doctor`, races each trainer against TRL at the 1B shape, and holds each consumer recipe to its card's memory.
"""

import argparse
import json
import subprocess
import sys
import time
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

import torch
from against_trl import best_peer, compare, known_peer, print_speed
from arithmetic import PYTHIAS
from bench import OLD_TRL, Bench
from cards import check_cards
from random_models import word_tokenizer, write_random_posts
from workloads import workloads

from trl_tldr import DataConfig, load_comparisons, load_completions

PARTS = ("doctor", "race", "cards")
SEARCH_ROWS, SMALLEST_MICRO_BATCH = 64, 16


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
    summaries, comparisons = (list(load(data, tokenizer, "train")[0]) for load in (load_completions, load_comparisons))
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
    parts = {"doctor": doctor, "race": partial(race, options, data), "cards": partial(check_cards, options.work, data)}
    for name, part in parts.items():
        if name in options.parts:
            started = time.perf_counter()
            passed[name] = part()
            print(
                f"\n{name}: {'passed' if passed[name] else 'FAILED'} in {time.perf_counter() - started:.0f} s\n",
                flush=True,
            )
    return 0 if all(passed.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
