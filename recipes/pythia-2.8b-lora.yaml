# Pythia-2.8B with LoRA, planned for a 12 GB card such as an RTX 3060. Not tuned.
extends: pythia-1b-lora
model: EleutherAI/pythia-2.8b-deduped

ppo: {total_episodes: 128000}
