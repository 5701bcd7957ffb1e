"""Peak memory of PPO with LoRA, beside TRL 1.12's. See docs/memory.md."""

import argparse
from pathlib import Path

import torch
from bench import OLD_TRL, Bench
from workloads import ppo_workload

from trl_tldr import DataConfig, load_completions
from trl_tldr.models.allocator import use_huge_pages

PEERS = {
    "TRL 1.12, `peft_config`": {},
    "TRL 1.12, and by hand a LoRA critic, checkpointing and our allocator setting": {"lean": True},
}
OURS = {"LoRA": {}, "LoRA, 8-bit": {"quantization": "8bit"}, "LoRA, 4-bit": {"quantization": "4bit"}}
# The settings under which TRL needs least. Further epochs repeat the first.
SETTINGS = {"per_device_train_batch_size": 1, "local_rollout_forward_batch_size": 1, "num_ppo_epochs": 1}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--summaries", required=True, help="as a recipe's data.completions")
    parser.add_argument("--model", default="EleutherAI/pythia-410m-deduped")
    parser.add_argument("--episodes", type=int, default=4)
    parser.add_argument("--work", type=Path, default=Path("runs/benchmark"))
    options = parser.parse_args()
    use_huge_pages()  # for both sides
    shared = {"bf16": False, "use_cpu": not torch.cuda.is_available(), "gradient_checkpointing": True}
    bench = Bench(options.work.resolve(), shared | SETTINGS, model=options.model)
    summaries, _ = load_completions(DataConfig(options.summaries), bench.fetch(options.model), "train")
    workload = ppo_workload(list(summaries), options.episodes, grouped=False)

    def peak(release: str | None, lora: dict[str, object]) -> float:
        return bench.measure("ppo", workload.rows, options.episodes, release, **workload.settings, lora=lora)[
            "peak_gib"
        ]

    ours = {name: peak(None, lora) for name, lora in OURS.items()}
    peers = {name: peak(OLD_TRL, lora) for name, lora in PEERS.items()}
    print("| Trainer | Peak GiB | Of the first | Of the second |\n|---|---|---|---|")
    for name, gib in (peers | ours).items():
        print(f"| {name} | {gib:.2f} | {' | '.join(f'{gib / peer:.0%}' for peer in peers.values())} |")


if __name__ == "__main__":
    main()
