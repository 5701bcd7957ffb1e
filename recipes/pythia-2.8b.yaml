# The paper's 2.8B run: the 1B values, in smaller micro-batches.
extends: pythia-1b
model: EleutherAI/pythia-2.8b-deduped

ppo:
  per_device_train_batch_size: 4
  local_rollout_forward_batch_size: 32
