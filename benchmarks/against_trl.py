"""Each trainer beside TRL's, on the same posts, model, precision and batch. See docs/speed.md."""

import argparse
import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

from arithmetic import PYTHIAS, ratio
from transformers import AutoTokenizer
from workloads import RESPONSES_PER_PROMPT, Workload, token_groups, workloads

from trl_tldr import DataConfig, load_comparisons, load_summaries

Result = dict[str, Any]


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.work = options, options.work.resolve()
        self.old_trl, self.model = self.work / "trl-1.12", self.work / "run" / "sft"

    def prepare(self) -> None:
        """Install TRL 1.12, and fine-tune the model briefly so that its responses have real lengths."""
        if not self.old_trl.is_dir():
            install = ["install", "--quiet", "--no-deps", "--target", str(self.old_trl), "trl==1.12.0"]
            subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        overrides = {"model": self.options.model, "output_dir": self.model.parent, "data.comparisons": "null"}
        overrides |= {"data.summaries": self.options.summaries, "sft.max_train_rows": 160, "sft.max_eval_rows": 16}
        arguments = [f"--{key}={value}" for key, value in overrides.items()]
        subprocess.run([sys.executable, "-m", "trl_tldr", "sft", "pythia-14m", *arguments], check=True)

    def measure(self, workload: Workload, release: str | None, micro_batch: int, **ours: Any) -> Result:
        """Train one step in a new process, with a release of TRL or else with trl_tldr."""
        job = {"stage": workload.stage, "package": "trl" if release else "trl_tldr", "model": str(self.model)}
        job |= {"rows": ours.pop("rows", workload.rows), "settings": workload.settings | ours}
        job |= {"batch": len(workload.rows), "micro_batch": micro_batch, "scratch": str(self.work / "scratch")}
        files = self.work / "job.json", self.work / "result.json"
        files[0].write_text(json.dumps(job))
        environment = os.environ | ({"PYTHONPATH": str(self.old_trl)} if release == "1.12.0" else {})
        command = [sys.executable, Path(__file__).with_name("measure.py"), *files]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
        if process.returncode:
            sys.exit(process.stderr)
        result = json.loads(files[1].read_text())
        side = f"TRL {release}" if release else f"trl_tldr {ours or ''}"
        print(f"{workload.stage}, {side}, micro-batch {micro_batch}: {result['seconds']:.1f} s", file=sys.stderr)
        return result

    def best_peer(self, workload: Workload) -> tuple[str, int]:
        """The faster release, and then its micro-batch, doubled for as long as that helps."""
        releases = ["1.12.0"] if workload.stage == "ppo" else sorted({"1.12.0", version("trl")})
        seconds, release = min((self.measure(workload, release, 1)["seconds"], release) for release in releases)
        size = 1
        while len(workload.rows) % (2 * size) == 0:
            if (doubled := self.measure(workload, release, 2 * size)["seconds"]) >= seconds:
                break
            seconds, size = doubled, 2 * size
        return release, size

    def compare(self, workload: Workload, peer: tuple[str, int]) -> list[dict[str, Any]]:
        """Alternate the sides, so that a drift in the machine's speed meets both."""
        theirs: list[Result] = []
        ours: dict[str, list[Result]] = {variant: [] for variant in workload.variants}
        for _ in range(self.options.repeats):
            theirs.append(self.measure(workload, *peer))
            for variant, settings in workload.variants.items():
                ours[variant].append(self.measure(workload, None, peer[1], **settings))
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
            f"| {row['stage']} | {row['variant']} | TRL {row['peer'][0]}, {row['peer'][1]} | {seconds:.1f} "
            f"| {median(ratios):.2f}× ({min(ratios):.2f} to {max(ratios):.2f}) | {ours:.2f} / {theirs:.2f} |"
        )
    for row in (row for row in comparisons if row["stage"] == "ppo"):
        shares = {
            name: median(r["phases"][name] / r["seconds"] for r in row["ours"]) for name in row["ours"][0]["phases"]
        }
        print(f"\nPPO's time, {row['variant']}: {', '.join(f'{name} {share:.0%}' for name, share in shares.items())}.")


def print_arithmetic(chosen: list[Workload], summaries: Any, comparisons: Any) -> None:
    print(f"\n| Arithmetic ratio | Mode | {' | '.join(PYTHIAS)} |\n|---|---|---|---|---|")
    for stage, variant in ((workload.stage, variant) for workload in chosen for variant in workload.variants):
        groups = token_groups(stage, variant, summaries, comparisons)
        print(f"| {stage} | {variant} | {' | '.join(f'{ratio(stage, s, groups):.2f}×' for s in PYTHIAS.values())} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--summaries", required=True, help="as a recipe's data.summaries")
    parser.add_argument("--comparisons", required=True, help="as a recipe's data.comparisons")
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--stages", nargs="+", choices=["sft", "reward", "dpo", "ppo"])
    parser.add_argument("--batch", type=int, default=16, help="posts or pairs in the step")
    parser.add_argument("--episodes", type=int, default=8, help="in PPO's rollout; a multiple of 8")
    parser.add_argument("--repeats", type=int, default=3, help="0 prints the arithmetic alone")
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark"))
    options = parser.parse_args()
    if options.batch < 1 or options.episodes < 1 or options.episodes % RESPONSES_PER_PROMPT:
        parser.error(f"--batch must be above 0, and --episodes a multiple of {RESPONSES_PER_PROMPT}")

    data, tokenizer = DataConfig(options.summaries, options.comparisons), AutoTokenizer.from_pretrained(options.model)
    summaries, comparisons = load_summaries(data, tokenizer, "train")[0], load_comparisons(data, tokenizer, "train")[0]
    chosen = workloads(summaries, comparisons, options.batch, options.episodes)
    chosen = [workload for workload in chosen if options.stages is None or workload.stage in options.stages]
    if options.repeats > 0:
        bench, peers, results = Bench(options), dict[str, tuple[str, int]](), []
        bench.prepare()
        for workload in chosen:
            peers[workload.stage] = peers.get(workload.stage) or bench.best_peer(workload)
            results += bench.compare(workload, peers[workload.stage])
            (bench.work / "results.json").write_text(json.dumps(results, indent=2))
        print_speed(results)
    print_arithmetic(chosen, summaries, comparisons)


if __name__ == "__main__":
    main()
