"""Laying settings over a preset, as `Config.paper()` and recipes both do."""

from typing import Any

from trl_tldr.errors import UserError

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
    "lam": "lam_length_factor",
    "lam_length_factor": "lam",
    "num_train_epochs": "total_episodes",
    "model": "revision",
    "from": "revision",
    "start": "value_init",
    "rewards": "reward_weights",
}


def overlay(preset: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    lifted = {REPLACES.get(name) for name, value in overrides.items() if value is not None}
    if overrides.get("from"):  # a model from elsewhere is read where it was trained
        lifted.add("score_at_eos")
    if "advantage_estimator" in overrides or "loss_type" in overrides:
        lifted.update(_unread_by_algorithm(preset | overrides))
    return {name: value for name, value in preset.items() if name not in lifted} | overrides


def _unread_by_algorithm(settings: dict[str, Any]) -> tuple[str, ...]:
    from trl_tldr.objectives.algorithms import algorithm_of  # loads torch, which reading most recipes can do without

    try:
        return algorithm_of(settings).unread
    except UserError:  # SFT and DPO have a `loss_type` too, and the online config reports a mistake itself
        return ()
