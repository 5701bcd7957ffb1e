# The paper's data and details on one GPU, with shared prompts and a tenth of the episodes. Not tuned.
extends: pythia-1b
model: EleutherAI/pythia-410m-deduped

trainer:
  bf16: false  # bf16 wrecks the small Pythias

reward:
  group_by_prompt: true

ppo:
  total_episodes: 102400
  global_batch_size: 128
  num_generations: 4
  local_rollout_forward_batch_size: 16
  max_tokens_per_pass: 2048

dpo:
  group_by_prompt: true
