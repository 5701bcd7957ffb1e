# Pythia-2.8B with LoRA over 8-bit weights, planned for an 8 GB card such as an RTX 3060 Ti. Not tuned.
extends: pythia-2.8b-lora
quantization: 8bit
