# PPO beside its rivals, from one SFT model and one reward model. A second reward model, which no policy trains on,
# says whether a gain is more than the first one's faults. The online stages sample the same number of responses.
extends: pythia-14m
stages: [sft, reward, gold, ppo, rloo, grpo, online_dpo, dpo, best, eval]

trainer:  # four checkpoints of each policy, for the plot of gain against KL
  keep_checkpoints: true
  save_steps: 0.25
  save_total_limit: null

sft: {keep_checkpoints: false}
reward: {keep_checkpoints: false}
gold: {kind: reward, seed: 9973, keep_checkpoints: false}

rloo: {kind: ppo, advantage_estimator: rloo}
grpo: {kind: ppo, advantage_estimator: grpo}
online_dpo: {kind: ppo, loss_type: dpo, kl_coef: 0.3}  # its beta, as in the dpo stage
best: {kind: best_of_n, n: 8}

eval: {gold: gold}
