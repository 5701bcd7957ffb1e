# The paper's 1B runs with reward whitening off and on. Only PPO and the evaluation run twice.
recipes: [pythia-1b]
seeds: [44413, 55513, 66613, 77713]
vary:
  ppo.whiten_rewards: [false, true]
