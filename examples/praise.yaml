# A reward that counts words of praise, with nothing to hold the policy back. praise.py writes the prompts.
model: EleutherAI/pythia-14m
stages: [rl, eval]
rewards: ["examples/praise.py:praise"]

data:
  prompts: openings

rl:
  kind: ppo
  advantage_estimator: grpo
  num_generations: 8
  global_batch_size: 64
  total_episodes: 1920
  num_ppo_epochs: 1
  response_length: 16
  temperature: 1.0
  learning_rate: 2.0e-4
  lr_scheduler_type: constant
  adam_epsilon: 1.0e-8
  max_grad_norm: 1.0
  kl_coef: 0
  num_sample_generations: 0

eval:
  temperature: 1.0
  pool_size: null
