"""Each trainer beside TRL's, on the same posts, model, precision and batch. See docs/speed.md."""

import argparse
import json
import math
import sys
from importlib.metadata import version
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from arithmetic import PYTHIAS, ratio
from bench import OLD_TRL, Bench, OutOfMemoryError, Result
from workloads import GROUP_STAGES, RESPONSES_PER_PROMPT, Workload, ppo_workload, token_groups, workloads

from trl_tldr import DataConfig, load_comparisons, load_completions

Peer = tuple[str, int]  # a release of TRL, and its micro-batch
STAGES = ("sft", "reward", "dpo", "kto", "ppo", *GROUP_STAGES)
CLEARLY_SLOWER = 1.1
GROWTH_EPISODES = (8, 80)


def measure(bench: Bench, workload: Workload, release: str | None, micro_batch: int, **ours: Any) -> Result:
    rows, settings = ours.pop("rows", workload.rows), workload.settings | {"per_device_train_batch_size": micro_batch}
    return bench.measure(workload.stage, rows, len(workload.rows), release, **settings | ours)


def best_peer(bench: Bench, workload: Workload, smallest: int = 1, old: str = OLD_TRL) -> Peer:
    """The fastest release and micro-batch. Each release's is doubled until it is clearly slower than its own best."""
    seconds: dict[Peer, float] = {}
    releases = {"ppo": [OLD_TRL]} | dict.fromkeys(GROUP_STAGES, (version("trl"),))
    for release in releases.get(workload.stage, sorted({old, version("trl")})):
        size = max(smallest, 2) if workload.stage == "kto" else smallest  # its baseline needs two rows
        own_best = math.inf
        while len(workload.rows) % size == 0:
            try:
                seconds[release, size] = latest = measure(bench, workload, release, size)["seconds"]
            except OutOfMemoryError:
                break
            # Larger batches can close any gap on a GPU. A CPU gains little from them.
            is_out_of_reach = not torch.cuda.is_available() and latest > 2 * min(seconds.values())
            if latest > CLEARLY_SLOWER * own_best or is_out_of_reach:
                break
            size, own_best = 2 * size, min(own_best, latest)
    if not seconds:
        sys.exit(f"TRL's {workload.stage} does not fit in memory. Choose a smaller --shape.")
    return min(seconds, key=seconds.__getitem__)


def compare(bench: Bench, workload: Workload, peer: Peer, repeats: int, **own: Any) -> list[dict[str, Any]]:
    """Alternate the sides, so that a drift in the machine's speed meets both."""
    theirs: list[Result] = []
    ours: dict[str, list[Result]] = {variant: [] for variant in workload.variants}
    for seed in range(repeats):  # PPO's responses, and so its work, vary with the seed
        theirs.append(measure(bench, workload, *peer, seed=seed))
        for variant, settings in workload.variants.items():
            ours[variant].append(measure(bench, workload, None, peer[1], seed=seed, **own, **settings))
    return [
        {"stage": workload.stage, "variant": variant, "peer": peer, "theirs": theirs, "ours": results}
        for variant, results in ours.items()
    ]


def print_speed(comparisons: list[dict[str, Any]]) -> None:
    print("\n| Trainer | Mode | Peer, micro-batch | Its seconds | Speed ratio (range) | Peak GiB, ours / its |")
    print("|---|---|---|---|---|---|")
    for row in comparisons:
        ratios = [theirs["seconds"] / ours["seconds"] for theirs, ours in zip(row["theirs"], row["ours"], strict=True)]
        seconds = median(result["seconds"] for result in row["theirs"])
        ours, theirs = (median(result["peak_gib"] for result in row[side]) for side in ("ours", "theirs"))
        print(
            f"| {row['stage']} | {row['variant']} | TRL {row['peer'][0]}, {row['peer'][1]} | {seconds:.3g} "
            f"| {median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f}) | {ours:.2f} / {theirs:.2f} |"
        )
    for row in (row for row in comparisons if row["ours"][0]["response_tokens"]):
        runs = row["ours"]
        shares = (f"{name} {median(r['phases'][name] for r in runs):.0%}" for name in runs[0]["phases"])
        title, length = f"{row['stage'].upper()}'s time, {row['variant']}", fmean(r["response_tokens"] for r in runs)
        print(f"\n{title}: {', '.join(shares)}. Its responses average {length:.0f} tokens.")


def print_growth(bench: Bench, summaries: list[Any]) -> None:
    print("\n| PPO | Episodes a rollout | Seconds an episode | Peak GiB |\n|---|---|---|---|")
    for grouped, episodes in ((grouped, episodes) for grouped in (False, True) for episodes in GROWTH_EPISODES):
        workload = ppo_workload(summaries, episodes, grouped)
        ((variant, settings),) = workload.variants.items()
        result = measure(bench, workload, None, 4, num_ppo_epochs=1, **settings)  # further epochs repeat the first
        print(f"| {variant} | {episodes} | {result['seconds'] / episodes:.2f} | {result['peak_gib']:.2f} |", flush=True)


def print_arithmetic(chosen: list[Workload], summaries: Any, comparisons: Any) -> None:
    print(f"\n| Arithmetic ratio | Mode | {' | '.join(PYTHIAS)} |\n|---|---|---|---|---|")
    for stage, variant in ((workload.stage, variant) for workload in chosen for variant in workload.variants):
        if stage in ("kto", *GROUP_STAGES):
            continue
        groups = token_groups(stage, variant, summaries, comparisons)
        for padded in (False, True) if stage == "ppo" else (False,):
            ratios = " | ".join(f"{ratio(stage, shape, groups, padded):.2f}×" for shape in PYTHIAS.values())
            print(f"| {stage}{', against padding' if padded else ''} | {variant} | {ratios} |")


def known_peer(text: str) -> tuple[str, Peer]:
    stage, release, micro_batch = text.split(":")
    if stage not in STAGES or release not in (OLD_TRL, version("trl")) or int(micro_batch) < 1:
        raise ValueError(text)
    return stage, (release, int(micro_batch))


def read_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--summaries", required=True, help="as a recipe's data.completions")
    parser.add_argument("--comparisons", required=True, help="as a recipe's data.comparisons")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--shape", choices=PYTHIAS, help="random weights of this size, with the tokenizer of --model")
    parser.add_argument("--bf16", action="store_true", help="autocast on both sides")
    parser.add_argument("--stages", nargs="+", choices=STAGES)
    parser.add_argument("--batch", type=int, default=16, help="posts or pairs in the step")
    parser.add_argument("--episodes", type=int, default=8, help="in PPO's rollout; a multiple of 8")
    parser.add_argument("--repeats", type=int, default=3, help="0 only fills --work and prints the arithmetic")
    parser.add_argument("--warm-up", type=int, default=int(torch.cuda.is_available()), help="untimed steps; 1 on a GPU")
    parser.add_argument("--peers", nargs="+", type=known_peer, default=[], help="skip a search, as in ppo:1.12.0:4")
    parser.add_argument("--growth", action="store_true", help="also time our PPO at 8 and at 80 episodes a rollout")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark"))
    options = parser.parse_args()
    if options.batch < 1 or options.episodes < 1 or options.episodes % RESPONSES_PER_PROMPT:
        parser.error(f"--batch must be above 0, and --episodes a multiple of {RESPONSES_PER_PROMPT}")
    if min(options.repeats, options.warm_up) < 0:
        parser.error("--repeats and --warm-up cannot be negative")
    if "kto" in (options.stages or STAGES) and options.batch % 2:
        parser.error("KTO's micro-batches have two rows or more, so --batch must be even")
    for stage, (_, micro_batch) in options.peers:
        steps = {"ppo": options.episodes} | dict.fromkeys(GROUP_STAGES, max(options.episodes, 2 * RESPONSES_PER_PROMPT))
        if steps.get(stage, options.batch) % micro_batch:
            parser.error(f"a micro-batch of {micro_batch} does not divide {stage}'s step")
    return options


def main() -> None:
    options = read_options()
    bench = Bench(
        options.work.resolve(), {"bf16": options.bf16, "use_cpu": not torch.cuda.is_available()}, options.warm_up
    )
    data, tokenizer = DataConfig(options.summaries, options.comparisons), bench.fetch(options.model)
    summaries = list(load_completions(data, tokenizer, "train")[0])
    comparisons = list(load_comparisons(data, tokenizer, "train")[0])
    chosen = workloads(summaries, comparisons, options.batch, options.episodes)
    chosen = [workload for workload in chosen if options.stages is None or workload.stage in options.stages]

    if options.repeats or options.growth:
        print(f"On {torch.cuda.get_device_name() if torch.cuda.is_available() else f'{torch.get_num_threads()} cores'}")
        if options.shape:
            bench.draw(PYTHIAS[options.shape], tokenizer)
        else:
            bench.fine_tune(options.model, options.summaries)
    if options.repeats:
        peers, results = dict(options.peers), []
        for workload in chosen:
            peers[workload.stage] = peers.get(workload.stage) or best_peer(bench, workload)
            results += compare(bench, workload, peers[workload.stage], options.repeats)
            (bench.work / "results.json").write_text(json.dumps(results, indent=2))
        print_speed(results)
    if options.growth:
        print_growth(bench, summaries)
    print_arithmetic(chosen, summaries, comparisons)


if __name__ == "__main__":
    main()
