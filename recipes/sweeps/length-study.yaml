# How much of PPO's gain is length, and what each control costs: see docs/length.md. Lengths suit TL;DR summaries.
# The first variant's reward model scores every row of the table.
recipes: [pythia-14m]
table: length
set:
  stages: [sft, reward, ppo, eval]
  ppo.kl_coef: 0.05  # the paper's, which leaves room for what the controls are to prevent
variants:
  ppo: {eval.pool_prompts: 256, ppo.keep_checkpoints: true, ppo.save_total_limit: null}
  length-only: {ppo.length_reward_target: 40, ppo.value_init: policy}
  high-kl: {ppo.kl_coef: 0.15}
  kl-target: {ppo.kl_target: 6, ppo.kl_horizon: 512}
  length-penalty: {ppo.length_penalty_limit: 30}
  reward-scaling: {ppo.reward_scaling: true}
  omit-long: {ppo.omit_longer_than: 30}
  balanced: {reward.balance_lengths: true}
  truncated: {reward.max_confidence: 1.0}
  random-pairs: {reward.random_pair_share: 0.25}
  odin: {reward.odin: true}
