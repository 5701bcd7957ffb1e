# The chat recipe on two CPU cores, with a smaller model, fewer rows and shorter texts.
extends: chat
model: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  max_query_length: 160
  max_comparison_length: 256

trainer:
  bf16: false
  max_train_rows: 1200
  max_eval_rows: 400

reward:
  learning_rate: 3.0e-4
  global_batch_size: 16

ppo:
  learning_rate: 1.0e-4
  total_episodes: 256
  global_batch_size: 32
  num_ppo_epochs: 1
  response_length: 96
  num_sample_generations: 1
  per_device_eval_batch_size: 4

eval:
  max_eval_rows: 100
  pool_size: null
