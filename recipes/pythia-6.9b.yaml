# The paper's 6.9B run: the 1B values, with the frozen models in host memory.
extends: pythia-1b
model: EleutherAI/pythia-6.9b-deduped

ppo:
  offload_frozen_models: true
