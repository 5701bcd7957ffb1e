# A second round of RLHF: new pairs from the first round's policy, a reward model that has seen them, and PPO again.
# A second reward model stands in for the labellers. For RLAIF, replace `labels.rewards` by a `judge`; for people, by
# `ballot: true`.
extends: pythia-14m
stages: [sft, reward, gold, ppo, labels, reward2, ppo2, eval]

gold: {kind: reward, seed: 9973}
labels: {kind: label, start: ppo, pairs: 1000, rewards: [gold]}
reward2: {kind: reward, start: reward}  # reads the new pairs beside the original ones
ppo2: {kind: ppo, start: ppo, rewards: [reward2]}  # keeps the first round's critic, and its KL reference

eval: {gold: gold}
