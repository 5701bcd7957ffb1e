# Pythia-2.8B with LoRA, planned for a 12 GB card such as an RTX 3060. Not tuned.
extends: pythia-1b-lora
model: EleutherAI/pythia-2.8b-deduped

trainer: {max_tokens_per_pass: 1024}
ppo: {total_episodes: 128000, max_cache_tokens: 4096}
eval: {max_tokens_per_pass: 1024, max_cache_tokens: 4096}
