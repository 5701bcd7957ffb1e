# RLHF of a small chat model on one 12 GB card: a reward model on human preferences, and then PPO. No value is tuned.
model: HuggingFaceTB/SmolLM2-360M-Instruct
stages: [reward, ppo, eval]
lora: {r: 16}

data:
  comparisons: HuggingFaceH4/ultrafeedback_binarized  # PPO answers the same prompts
  chat: true
  max_query_length: 512
  max_comparison_length: 512

trainer:
  learning_rate: 1.0e-4
  adam_epsilon: 1.0e-8
  max_grad_norm: 1.0
  bf16: auto
  max_eval_rows: 1000

reward:
  global_batch_size: 32
  group_by_prompt: true

ppo:
  learning_rate: 2.0e-5
  critic_learning_rate: 1.0e-4
  total_episodes: 25600
  global_batch_size: 128
  num_generations: 4
  num_ppo_epochs: 2
  response_length: 384
  lam: 1.0

eval:
  max_eval_rows: 500
  temperature: 0.7
