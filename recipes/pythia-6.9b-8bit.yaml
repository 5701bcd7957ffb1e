# Pythia-6.9B with LoRA over 8-bit weights, planned for a 12 GB card such as an RTX 3060. Not tuned.
# With `--quantization 4bit`, it is planned for an 8 GB card.
extends: pythia-6.9b-lora
quantization: 8bit
lora: {r: 8}
