# The paper's 6.9B run: the 1B values, in smaller micro-batches.
extends: pythia-1b
model: EleutherAI/pythia-6.9b-deduped

ppo:
  per_device_train_batch_size: 1
  local_rollout_forward_batch_size: 4
  offload_frozen_models: true
