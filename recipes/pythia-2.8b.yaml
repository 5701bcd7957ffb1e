# The paper's 2.8B run: the 1B values.
extends: pythia-1b
model: EleutherAI/pythia-2.8b-deduped
