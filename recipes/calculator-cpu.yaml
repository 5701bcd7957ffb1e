# The calculator recipe on two CPU cores, beside the same training without the tool. docs/results.md says what it gains.
extends: calculator
model: HuggingFaceTB/SmolLM2-135M-Instruct
stages: [original, sft, sft-unaided, rl-unaided, rl, eval]
lora: null

data:
  chat_template: trl:qwen2_5  # its own has no place for tools
  system_prompt: Solve the problem.

sft: &sft
  max_train_rows: 200
  max_eval_rows: 16
  global_batch_size: 8
  num_train_epochs: 3
  learning_rate: 3.0e-4
  warmup_steps: 5

rl: &rl
  kind: ppo
  start: sft
  advantage_estimator: grpo
  num_generations: 8
  global_batch_size: 128
  total_episodes: 5120
  num_ppo_epochs: 1
  response_length: 96
  temperature: 1.5  # after SFT a cooler policy repeats one wrong expression, and its group teaches nothing
  learning_rate: 6.0e-5
  warmup_steps: 3
  kl_coef: 0
  num_sample_generations: 0
  local_rollout_forward_batch_size: 128
  max_cache_tokens: 40000

sft-unaided:
  <<: *sft
  kind: sft
  tools: null
  demonstrate: trl_tldr.tools:solved_unaided

rl-unaided:
  <<: *rl
  start: sft-unaided

eval:
  batch_size: 100
  max_cache_tokens: 40000
