"""Laying settings over a preset, as `Config.paper()` and recipes both do."""

from typing import Any

# Fields that only GAE and its critic read.
CRITIC_FIELDS = (
    *("gamma", "lam", "lam_length_factor", "critic_lam", "whiten_rewards", "cliprange_value", "vf_coef", "value_init"),
    *("critic_learning_rate", "critic_warmup_steps"),
)
# Fields that only the clipped loss reads.
CLIPPED_FIELDS = (
    *("advantage_estimator", "whiten_advantages", "kl_in", "loss_average", "cliprange", "cliprange_high"),
    "positive_loss_coef",
)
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
    if overrides.get("advantage_estimator", "gae") != "gae":
        lifted |= {*CRITIC_FIELDS, "whiten_advantages", "loss_average"}
    if overrides.get("loss_type") == "dpo":
        lifted |= {*CRITIC_FIELDS, *CLIPPED_FIELDS}
    return {name: value for name, value in preset.items() if name not in lifted} | overrides
