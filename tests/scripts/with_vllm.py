"""Runs recipes one after another, in vLLM's environment. Each argument is a recipe's file."""

import gc
import sys

import vllm_on_cpu

from trl_tldr.cli import main

vllm_on_cpu.set_up_trainer()
for recipe in sys.argv[1:]:
    if status := main(["run", recipe]):
        sys.exit(status)
gc.collect()
assert not vllm_on_cpu.LAYERS, "An engine's weights have outlived its stage."
