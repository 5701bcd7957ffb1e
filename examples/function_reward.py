"""PPO on two Python functions, without a reward model: go on with a story, bring in its animal, and do not repeat.

python examples/function_reward.py EleutherAI/pythia-14m 60
"""

import sys

from datasets import Dataset
from transformers import AutoTokenizer

from trl_tldr import PPOConfig, PPOTrainer, load_policy

model, rollouts = sys.argv[1], int(sys.argv[2])
rows = [
    {"prompt": f"A {animal} lived {place}. One day,", "animal": animal}
    for animal in ("cat", "dog", "horse", "bird")
    for place in ("in a barn", "by the sea", "on a hill", "near the town")
]


def names_the_animal(completions: list[str], animal: list[str]) -> list[float]:
    """`animal` is a column of the dataset."""
    return [float(name in text) for text, name in zip(completions, animal, strict=True)]


def varied_words(completions: list[str]) -> list[float]:
    return [len(set(text.split())) / max(len(text.split()), 1) for text in completions]


args = PPOConfig(
    output_dir="runs/function-reward",
    max_steps=rollouts,
    per_device_train_batch_size=32,
    num_generations=4,
    num_ppo_epochs=1,
    response_length=8,
    learning_rate=2e-5,
    reward_weights=[1.0, 0.5],
    bf16=False,
)
trainer = PPOTrainer(
    args,
    AutoTokenizer.from_pretrained(model),
    load_policy(model),
    reward_funcs=[names_the_animal, varied_words],
    train_dataset=Dataset.from_list(rows),
)
trainer.train()
trainer.save_model()
