"""A script for TRL 1.12's PPO. Only the import of `PPOConfig` and `PPOTrainer` has changed.

python examples/migrated.py --sft_model_path runs/quickstart/sft --reward_model_path runs/quickstart/reward \\
    --output_dir runs/migrated --total_episodes 16 --stop_token eos --missing_eos_penalty 1 --bf16 false
"""

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, HfArgumentParser

from trl_tldr import PPOConfig, PPOTrainer  # was: from trl.experimental.ppo

(args,) = HfArgumentParser(PPOConfig).parse_args_into_dataclasses()

tokenizer = AutoTokenizer.from_pretrained(args.sft_model_path, padding_side="left")
policy = AutoModelForCausalLM.from_pretrained(args.sft_model_path)
ref_policy = AutoModelForCausalLM.from_pretrained(args.sft_model_path)
reward_model = AutoModelForSequenceClassification.from_pretrained(args.reward_model_path, num_labels=1)
value_model = AutoModelForSequenceClassification.from_pretrained(args.reward_model_path, num_labels=1)

pets, troubles = ("cat", "dog", "parrot", "rabbit"), ("wakes me at dawn", "hides my socks", "will not eat", "bites")
posts = [f"POST: My {pet} {trouble}. What can I do?\n\nTL;DR:" for pet in pets for trouble in troubles]
dataset = Dataset.from_dict({"input_ids": tokenizer(posts)["input_ids"]})

trainer = PPOTrainer(
    args=args,
    processing_class=tokenizer,
    model=policy,
    ref_model=ref_policy,
    reward_model=reward_model,
    value_model=value_model,
    train_dataset=dataset,
    eval_dataset=dataset.select(range(8)),
)
trainer.train()
trainer.save_model(args.output_dir)
trainer.generate_completions()
