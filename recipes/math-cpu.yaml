# The math recipe on two CPU cores. So small a model solves few problems, and so short a run is unlikely to change that.
extends: math
model: HuggingFaceTB/SmolLM2-135M-Instruct

trainer:
  bf16: false

ppo:
  learning_rate: 1.0e-4
  total_episodes: 128
  global_batch_size: 64
  num_sample_generations: 1
  per_device_eval_batch_size: 2

eval:
  max_eval_rows: 100
  pool_size: 4
  pool_prompts: 16
