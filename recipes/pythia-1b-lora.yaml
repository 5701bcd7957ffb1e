# Pythia-1B with LoRA, planned for an 8 GB card such as an RTX 3060 Ti. Every value here departs from the paper; none is tuned.
extends: pythia-1b
lora: {r: 16}

trainer:
  learning_rate: 3.0e-5  # ten times the paper's, as LoRA usually wants
  adam_epsilon: 1.0e-8  # the paper's would damp an adapter's small gradients
  torch_compile: false
  max_eval_rows: 1000

reward: {group_by_prompt: true}
dpo: {group_by_prompt: true}
ppo:
  total_episodes: 256000
  global_batch_size: 256
  num_generations: 8
  num_ppo_epochs: 2
eval: {max_eval_rows: 2000}
