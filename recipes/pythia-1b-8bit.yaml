# Pythia-1B with LoRA over 8-bit weights, planned for a 6 GB card such as an RTX 3050. Not tuned.
extends: pythia-1b-lora
quantization: 8bit
