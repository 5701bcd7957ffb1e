"""PPO with LoRA on a chat model, which learns to answer briefly. A response ends at any of the model's end tokens.

python examples/chat_model.py HuggingFaceTB/SmolLM2-135M-Instruct 10
"""

import sys

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer

from trl_tldr import PPOConfig, PPOTrainer, load_policy

model, rollouts = sys.argv[1], int(sys.argv[2])
questions = ["What colour is grass?", "Which planet do we live on?", "What do bees make?", "What is ice made of?"]


def brevity(completions: list[list[dict[str, str]]]) -> list[float]:
    """After a prompt of messages, a completion is a list of one more."""
    return [-len(reply["content"].split()) / 10 for [reply] in completions]


args = PPOConfig(
    output_dir="runs/chat-model",
    max_steps=rollouts,
    per_device_train_batch_size=16,
    num_generations=4,
    num_ppo_epochs=1,
    response_length=16,
    stop_token="eos",
    missing_eos_penalty=1.0,
    learning_rate=5e-4,
    bf16=False,
)
trainer = PPOTrainer(
    args,
    AutoTokenizer.from_pretrained(model),
    load_policy(model),
    reward_funcs=brevity,
    train_dataset=Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in questions]),
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
