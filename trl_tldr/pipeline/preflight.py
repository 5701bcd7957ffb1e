"""Mistakes that TRL and `Trainer` would find only once a stage has started, perhaps hours into a run."""

import dataclasses
from typing import Any

import torch
from transformers import Trainer, get_scheduler
from transformers.integrations import get_available_reporting_integrations

from trl_tldr.errors import UserError
from trl_tldr.pipeline.fields import require_known
from trl_tldr.pipeline.recipe import Recipe
from trl_tldr.trainers.common import require_one_device_per_process
from trl_tldr.trainers.engines import engine_of
from trl_tldr.trainers.odin import require_fit_for_odin
from trl_tldr.trainers.ppo import Guard, GuardLimits
from trl_tldr.trainers.ppo.roles import require_room_for_adapters

CHOICES = {
    "sft": {"loss_type": ("nll", "chunked_nll", "dft"), "truncation_mode": ("keep_start", "keep_end")},
    "dpo": {
        "loss_type": (
            *("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard"),
            *("aot", "aot_unpaired", "apo_zero", "apo_down", "discopop", "sft", "udpo"),
        ),
        "f_divergence_type": ("reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"),
        "truncation_mode": ("keep_start", "keep_end"),
    },
}
METRICS = {
    "sft": ("loss", "entropy", "mean_token_accuracy"),
    "reward": ("loss", "accuracy", "margin"),
    "dpo": ("loss", "rewards/accuracies", "rewards/margins"),
    "ppo": ("loss", "objective/scores", "objective/rlhf_reward", "objective/kl", "response/eos_rate"),
}


def preflight(stage: str, config: Any) -> None:
    require_one_device_per_process(config)
    if config.max_steps == 0 or (config.max_steps < 0 and config.num_train_epochs == 0):
        raise UserError("it would train for no steps. To use a model as it is, name it with `from`.")
    for field, choices in CHOICES.get(stage, {}).items():
        value = getattr(config, field)
        require_known(value if isinstance(value, list) else [value], choices, f"{field}: ", _listed(choices))
    if config.metric_for_best_model is not None:
        metric = config.metric_for_best_model.removeprefix("eval_")
        require_known([metric], METRICS[stage], "metric_for_best_model: ", _listed(METRICS[stage]))
    if absent := set(config.report_to) - set(get_available_reporting_integrations() if config.report_to else ()):
        raise UserError(f"`report_to` names {', '.join(sorted(absent))}, which is not an installed tracker.")

    Trainer.get_optimizer_cls_and_kwargs(config)
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=config.learning_rate)
    get_scheduler(config.lr_scheduler_type, optimizer, 1, 10, scheduler_specific_kwargs=config.lr_scheduler_kwargs)

    if stage == "sft":
        _check_sft(config)
    elif stage == "ppo":
        dataclasses.replace(config).derive_sizes(prompts=1)
        if config.guard is not None:
            Guard(config.guard, GuardLimits.read(config.guard_limits)).require_fit(config)
    elif stage == "reward" and config.odin:
        require_fit_for_odin(config, None)
    elif stage == "dpo" and config.truncates_by_confidence and config.confidence_from is None:
        raise UserError("truncation by confidence needs `confidence_from`: the folder of a trained reward model.")
    elif stage == "dpo" and config.sync_ref_model and config.precompute_ref_log_probs:
        raise UserError("`sync_ref_model` changes the reference, so `precompute_ref_log_probs` must be false.")


def check_adapters(recipe: Recipe, configs: dict[str, Any]) -> None:
    """Refuse what the stages that are about to train cannot do with the recipe's LoRA."""
    if recipe.lora is None or not configs:
        return
    if recipe.lora.lora_dropout and all(config.disable_dropout for config in configs.values()):
        raise UserError(
            "`disable_dropout` would turn `lora.lora_dropout` off. Set it to 0, or `disable_dropout` to false."
        )
    for stage, config in configs.items():
        if recipe.quantization and (engine := engine_of(config)) and engine.shards_weights:
            raise UserError(f"{engine.name} cannot shard quantised weights. Use DDP or ZeRO-2.")
        if stage == "ppo":
            require_room_for_adapters(config)
        if stage == "dpo" and config.sync_ref_model:
            raise UserError("With `lora` the reference stays the SFT adapter. Turn `dpo.sync_ref_model` off.")


def _check_sft(config: Any) -> None:
    if config.assistant_only_loss:
        raise UserError("`assistant_only_loss` needs chat data, which recipes do not read. Use `completion_only_loss`.")
    if config.packing and config.max_length is None:
        raise UserError("`packing` needs a `max_length`.")
    trl_loss = config.packing or config.padding_free or config.label_smoothing_factor or config.loss_type == "dft"
    if trl_loss and config.loss_average == "sequence":
        raise UserError("packing, label smoothing and the dft loss average by token. Set `loss_average` to token.")


def _listed(choices: tuple[str, ...]) -> str:
    return f" Choose from {', '.join(choices)}."
