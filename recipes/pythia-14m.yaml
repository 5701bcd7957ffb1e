# Learns from a few thousand real posts on two CPU cores. Grouping triples its speed, and cost no quality that
# three seeds could show: see docs/speed.md.
extends: pythia-1b
model: EleutherAI/pythia-14m

data:
  max_completion_length: null
  max_comparison_length: null

trainer:
  bf16: false  # bf16 wrecks the small Pythias
  torch_compile: false
  max_train_rows: 5000  # keeps a run short on the full datasets
  max_eval_rows: 600
  max_grad_norm: 1.0

sft:
  learning_rate: 2.0e-5
  global_batch_size: 8
  completion_only_loss: true
  max_length: null

reward:
  learning_rate: 1.0e-4
  global_batch_size: 32
  group_by_prompt: true
  max_length: null

ppo:
  learning_rate: 1.0e-5
  critic_learning_rate: 1.0e-4
  total_episodes: 1280
  global_batch_size: 32
  num_generations: 8
  num_ppo_epochs: 2
  lam: 1.0
  kl_coef: 0.2  # at the paper's 0.05 it exploits so weak a reward model: see docs/results.md
  num_sample_generations: 2

dpo:
  learning_rate: 3.0e-6
  beta: 0.3  # at the paper's 0.05, this model forgets how to stop
  global_batch_size: 32
  group_by_prompt: true
  max_length: null

eval:
  max_eval_rows: 600
  temperature: 0.7
