# GRPO on GSM8K with a right-or-wrong reward, for a small chat model on one 12 GB card. No value is tuned.
model: Qwen/Qwen2.5-0.5B-Instruct
stages: [ppo, eval]
lora: {r: 16}
rewards: ["trl_tldr.rewards:correct_number"]

data:
  prompts: openai/gsm8k:main
  chat: true
  system_prompt: Solve the problem step by step, and end with the answer as a number.
  max_query_length: 256

trainer:
  bf16: auto

ppo:
  advantage_estimator: grpo
  learning_rate: 2.0e-5
  adam_epsilon: 1.0e-8
  max_grad_norm: 1.0
  total_episodes: 51200
  global_batch_size: 256
  num_generations: 8
  num_ppo_epochs: 1
  response_length: 256
  kl_coef: 0.0

eval:
  temperature: 0.0
