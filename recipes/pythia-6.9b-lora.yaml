# Pythia-6.9B with LoRA, planned for a 24 GB card such as an RTX 3090. Not tuned.
extends: pythia-2.8b-lora
model: EleutherAI/pythia-6.9b-deduped

ppo: {total_episodes: 64000, global_batch_size: 128}
