"""The paper's details inside a TRL project: SFT stays TRL's own, and the reward model and PPO get the details.

python examples/paper_details.py EleutherAI/pythia-14m 4
"""

import sys

import trl
from transformers import AutoTokenizer

from trl_tldr import (
    DataConfig,
    PPOConfig,
    PPOTrainer,
    RewardConfig,
    RewardTrainer,
    load_comparisons,
    load_completions,
    load_policy,
)

model, steps = sys.argv[1], int(sys.argv[2])
common = {"max_steps": steps, "per_device_train_batch_size": 4, "bf16": False, "gradient_checkpointing": False}

# Any datasets in TRL's formats would do. These are the bundled, model-written samples.
tokenizer = AutoTokenizer.from_pretrained(model)
data = DataConfig(completions="bundled:summaries", comparisons="bundled:comparisons")
summaries = load_completions(data, tokenizer, "train")[0].select_columns(["prompt", "completion"])
pairs = load_comparisons(data, tokenizer, "train")[0].select_columns(["prompt", "chosen", "rejected"])

args = trl.SFTConfig("runs/details/sft", loss_type="nll", **common)
sft = trl.SFTTrainer(load_policy(model), args, train_dataset=summaries, processing_class=tokenizer)
sft.train()
sft.save_model()

# Details one at a time: each is a further field of TRL's config.
args = RewardConfig(
    "runs/details/reward", dedicated_pad_token=True, head_init="scaled_normal", center_rewards=True, **common
)
reward = RewardTrainer("runs/details/sft", args, train_dataset=pairs, reference_dataset=summaries)
reward.train()

# Or all at once.
args = PPOConfig.paper(output_dir="runs/details/ppo", global_batch_size=8, num_generations=4, **common)
ppo = PPOTrainer(args, reward.processing_class, load_policy("runs/details/sft"), None, reward.model, summaries)
ppo.train()
ppo.save_model()
