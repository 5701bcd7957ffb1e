"""Trains each trainer on a fixed global batch, alone or under a launcher, and saves every process's weights."""

import os
import sys

import tiny
import torch

SHARED = {"global_batch_size": 8, "per_device_train_batch_size": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-3}
PPO = {"total_episodes": 24, "num_ppo_epochs": 2}
GROUPED = {"group_by_prompt": True, "max_tokens_per_pass": 48}
# name: stage, whether it starts from `Config.paper()`, settings
CASES = {
    "sft": ("sft", False, {}),
    "sft-paper": ("sft", True, {}),
    "sft-regrouped": ("sft", True, {"max_tokens_per_pass": 24}),
    "reward": ("reward", True, {}),
    "reward-grouped": ("reward", True, GROUPED),
    "dpo": ("dpo", False, {}),
    "dpo-precomputed": ("dpo", True, {"precompute_ref_log_probs": True}),
    "dpo-grouped": ("dpo", True, GROUPED),
    "ppo": ("ppo", True, PPO),
    "ppo-grouped": ("ppo", True, PPO | {"num_generations": 2, "num_mini_batches": 2, "max_tokens_per_pass": 24}),
    "ppo-all-used": ("ppo", True, PPO | {"ddp_find_unused_parameters": False, "ddp_static_graph": True}),
    "ppo-warm-up": ("ppo", True, PPO | {"critic_warmup_steps": 1, "whiten_rewards": True}),
    "ppo-process-whitening": ("ppo", True, PPO | {"whitening_scope": "process"}),
    "ppo-trl": ("ppo", False, PPO),
}


def run(name):
    stage, paper, settings = CASES[name]
    dataset = {"sft": tiny.completions(16), "ppo": tiny.prompts(10)}.get(stage, tiny.pairs(8, 2))
    trainer = tiny.trainer(
        stage, dataset=dataset, settings=SHARED | settings, paper=paper, eval_dataset=dataset.select(range(3))
    )
    before = tiny.weights(trainer.model)
    trainer.train()
    trainer.evaluate()
    return {
        "moved": tiny.distance(before, tiny.weights(trainer.model)),
        "weights": tiny.weights(trainer.model),
        "processes": trainer.args.world_size,
        "losses": tiny.logged(trainer, "loss"),
        "offset": getattr(trainer.model.config, "score_offset", 0.0),
    }


if __name__ == "__main__":
    torch.save({name: run(name) for name in CASES}, f"{sys.argv[1]}/rank-{os.environ['RANK']}.pt")
