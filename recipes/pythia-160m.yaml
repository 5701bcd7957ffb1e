# As pythia-410m, for a smaller GPU. Not tuned.
extends: pythia-410m
model: EleutherAI/pythia-160m  # the deduplicated 160m all but forbids EOS, so it never learns to stop

trainer:
  learning_rate: 1.0e-5
