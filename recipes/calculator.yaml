# A small chat model learns to solve word problems with a calculator, on one 12 GB card. No value is tuned.
# SFT shows it 200 calls. RL then gets the other problems, and only whether its answer is right.
model: Qwen/Qwen2.5-0.5B-Instruct
stages: [original, sft, rl, eval]
lora: {r: 16}
tools: ["trl_tldr.tools:calculator"]
max_turns: 4
rewards:
  - {from: "trl_tldr.rewards:correct_number", args: {tolerance: 1.0e-4}}  # some answers are rounded

data:
  prompts: MU-NLPC/Calc-mawps
  augment: trl_tldr.tools:word_problem
  chat: true

trainer:
  bf16: auto
  adam_epsilon: 1.0e-8
  max_grad_norm: 1.0

sft:
  demonstrate: trl_tldr.tools:solved_with_calculator
  max_train_rows: 200
  max_eval_rows: 32
  global_batch_size: 8
  num_train_epochs: 2
  learning_rate: 2.0e-4

rl:
  kind: ppo
  advantage_estimator: grpo
  num_generations: 8
  global_batch_size: 256
  total_episodes: 25600
  num_ppo_epochs: 1
  response_length: 256
  temperature: 1.0
  learning_rate: 3.0e-5
  kl_coef: 0
  num_sample_generations: 0

eval:
  temperature: 0.0
  pool_size: null
