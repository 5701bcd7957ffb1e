"""Laying settings over a preset, as `Config.paper()` and recipes both do."""

from typing import Any

# Setting the first field lifts a preset value of the second, which would contradict it.
REPLACES = {
    "gradient_accumulation_steps": "global_batch_size",
    "global_batch_size": "gradient_accumulation_steps",
    "gradient_checkpointing": "activation_checkpointing",
    "activation_checkpointing": "gradient_checkpointing",
    "missing_eos_penalty": "missing_eos_score",
    "missing_eos_score": "missing_eos_penalty",
    "stop_token_id": "stop_token",
    "stop_token": "stop_token_id",
    "num_train_epochs": "total_episodes",
    "model": "revision",
    "from": "revision",
}


def overlay(preset: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    lifted = {REPLACES.get(name) for name, value in overrides.items() if value is not None}
    return {name: value for name, value in preset.items() if name not in lifted} | overrides
