"""Shows that a change moves no weight: trains every case of `all_trainers.py`, and some more, bit for bit.

Rounding differs between machines, so the record is made on the spot, first in a checkout of the earlier commit:

    PYTHONPATH=.:tests python tests/scripts/record_weights.py before.pt
    PYTHONPATH=.:tests python tests/scripts/record_weights.py after.pt --against EARLIER_CHECKOUT/before.pt
"""

import argparse
import contextlib
import io
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import all_trainers
import tiny
import torch
from all_trainers import CASES, GROUPS, PPO

FURTHER_CASES = {
    "sft-bf16": ("sft", False, {"bf16": True}),
    "reward-trl": ("reward", False, {}),
    "dpo-bf16": ("dpo", True, {"bf16": True}),
    "ppo-bf16": ("ppo", True, PPO | {"bf16": True}),
    "ppo-one-update": ("ppo", True, PPO | {"num_ppo_epochs": 1, "kl_estimator": "k3"}),
    "ppo-dropout-allowed": ("ppo", False, PPO | {"disable_dropout": False, "num_mini_batches": 2, "gamma": 0.9}),
    "ppo-offloaded": ("ppo", True, PPO | {"offload_frozen_models": True, "critic_learning_rate": 0.1}),
    "grpo-without-kl": ("ppo", False, GROUPS | {"advantage_estimator": "grpo", "kl_coef": 0, "max_grad_norm": 0.1}),
    "online-dpo-omitting": ("ppo", True, GROUPS | {"loss_type": "dpo", "omit_longer_than": 5, "temperature": 3.0}),
}
ALSO_PADDED = ("sft", "sft-regrouped", "reward", "dpo-grouped", "ppo", "rloo")


def record(name):
    trainer = all_trainers.build(name)
    with contextlib.redirect_stdout(io.StringIO()):
        trainer.train()
        trainer.evaluate()
    lines = [tiny.untimed(line) for line in trainer.state.log_history]
    lines = [{key: value for key, value in line.items() if not key.endswith(("runtime", "second"))} for line in lines]
    return {"weights": all_trainers.weights(trainer), "log": lines}


def record_all():
    CASES.update(FURTHER_CASES)
    records = {name: record(name) for name in CASES}
    os.environ["TRL_TLDR_PACK"] = "0"
    return records | {f"{name}-padded": record(name) for name in ALSO_PADDED}


def differences(before, after):
    for name, old in before.items():
        new = after[name]
        if distance := tiny.distance(old["weights"], new["weights"]):
            yield f"{name}: a weight differs by {distance:.3g}"
        for old_line, new_line in zip(old["log"], new["log"], strict=True):
            if changed := [key for key in old_line | new_line if old_line.get(key) != new_line.get(key)]:
                yield f"{name}: the log differs in {', '.join(changed)}"
                break


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=lambda path: Path(path).resolve())
    parser.add_argument("--against", type=Path, help="an earlier record")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with TemporaryDirectory() as scratch:
        all_trainers.SHARED["output_dir"] = scratch
        records = record_all()
    torch.save(records, options.file)
    if options.against is None:
        return 0
    found = list(differences(torch.load(options.against), records))
    print("\n".join(found) or f"All {len(records)} cases have the same weights and logs.")
    return 1 if found else 0


if __name__ == "__main__":
    sys.exit(main())
