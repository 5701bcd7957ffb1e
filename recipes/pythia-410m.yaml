# The paper's data and details on one GPU, with shared prompts and a tenth of the episodes. Not tuned.
extends: pythia-1b
model: EleutherAI/pythia-410m-deduped

trainer:
  bf16: false  # bf16 wrecks the small Pythias
  torch_compile: false

reward:
  group_by_prompt: true

ppo:
  total_episodes: 102400
  global_batch_size: 128
  num_generations: 4

dpo:
  group_by_prompt: true
