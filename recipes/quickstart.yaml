# Every stage in a few minutes, on a small model-written sample. It shows that things run, not that they work.
extends: pythia-14m

data:
  completions: bundled:summaries
  comparisons: bundled:comparisons

trainer:
  logging_steps: 1
  save_steps: 0.5

sft:
  num_train_epochs: 3

reward:
  global_batch_size: 12

ppo:
  total_episodes: 128
  kl_coef: 0.05
  global_batch_size: 16
  num_generations: 4
  response_length: 32
  num_sample_generations: 1
  per_device_eval_batch_size: 2

dpo:
  global_batch_size: 12
