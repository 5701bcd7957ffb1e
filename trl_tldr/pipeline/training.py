"""The four training stages. Each loads, trains, saves and returns its figures."""

import copy
import hashlib
import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from accelerate import PartialState
from transformers import ProgressCallback, set_seed

from trl_tldr.audits.cartography import FULL_EPOCHS, MARGINS_FILE, cartography
from trl_tldr.data.templates import field_of_prompt
from trl_tldr.errors import UserError
from trl_tldr.evaluation.likelihood import eos_loss, summary_loss
from trl_tldr.models.compute.forward import SCORE_OFFSET
from trl_tldr.models.devices import placed
from trl_tldr.models.scoring import center_scores, warn_if_scored_token_is_unknown
from trl_tldr.models.weights.loading import adapter_config
from trl_tldr.pipeline.context import Context
from trl_tldr.pipeline.dependencies import dependencies
from trl_tldr.pipeline.progress import StageProgress
from trl_tldr.pipeline.rewards import rewards_of
from trl_tldr.pipeline.settings import Stage
from trl_tldr.trainers.checkpoints import newest_checkpoint, remove_checkpoints, writing_to
from trl_tldr.trainers.dpo import DPOTrainer
from trl_tldr.trainers.ppo import PPOTrainer
from trl_tldr.trainers.ppo.guard import alarms_of, stopping_alarm
from trl_tldr.trainers.references import reference_sequences
from trl_tldr.trainers.reward import RewardTrainer
from trl_tldr.trainers.sft import SFTTrainer

logger = logging.getLogger(__name__)

Figures = dict[str, Any]

# Base models that learn to stop give EOS a loss of 6 to 19 nats; the deduplicated 70m and 160m Pythias, over 700.
FORBIDDEN_EOS_NATS = 100
# How the reward model that measures confidence differs from the one that is kept.
SCOUT: dict[str, Any] = {
    **{"num_train_epochs": FULL_EPOCHS, "max_steps": -1, "record_margins": True, "center_rewards": False},
    **{"max_confidence": None, "min_confidence": None, "push_to_hub": False, "report_to": []},
    **{"balance_lengths": False, "balance_bin_width": 10, "random_pair_share": 0.0},
}


def train_sft(context: Context, stage: Stage) -> Figures:
    model = placed(context.base_policy(), stage.config.device)
    inputs, data = _trainer_inputs(context, stage, "summaries")
    validation = reference_sequences(inputs["eval_dataset"], context.tokenizer)
    before = summary_loss(model, validation, "Summary loss before SFT")
    if (nats := eos_loss(model, validation, context.tokenizer.eos_token_id)) > FORBIDDEN_EOS_NATS:
        logger.warning(
            "%s all but forbids EOS (a loss of %.0f nats), and a short SFT will not teach it to stop. Among the small "
            "Pythias, use those without '-deduped'.",
            context.recipe.model,
            nats,
        )
    with _trainer(stage, SFTTrainer, model=model, **inputs) as trainer:
        trainer.allow_whole(model)
        figures = _fit(stage, trainer, inputs)
        with trainer.whole(model) as trained:
            after = summary_loss(trained, validation, "Summary loss after SFT")
    logger.info("Validation loss per summary token: %.3f before SFT, %.3f after.", before, after)
    return figures | {"summary_loss_before": before, "summary_loss_after": after, "data": data}


def train_reward(context: Context, stage: Stage) -> Figures:
    if stage.config.truncates_by_confidence and stage.config.confidence_from is None:
        stage = replace(stage, config=replace(stage.config, confidence_from=str(_scout(context, stage))))
    model = context.new_reward_model()
    inputs, data = _trainer_inputs(context, stage, "comparisons")
    if stage.config.center_rewards:
        inputs["reference_dataset"], data["references"] = context.rows(stage, "summaries", "train")
    with _trainer(stage, RewardTrainer, model=model, **inputs) as trainer:
        figures = _fit(stage, trainer, inputs) | _offset_of(model) | {"data": data}
    if stage.config.record_margins:
        figures["cartography"] = cartography(list(trainer.margins.rows.values()))
    return figures


def _scout(context: Context, stage: Stage) -> Path:
    """Train a first reward model on all pairs, only for their margins. Returns the folder that holds them."""
    settings = dependencies(stage.name, context.recipe, context.stages)
    settings = {key: value for key, value in settings.items() if key.removeprefix("reward.") not in SCOUT}
    name = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
    folder = Path(stage.config.output_dir, f"scout-{name}")
    if not (folder / MARGINS_FILE).is_file():
        logger.info("A first reward model trains for %d epochs, to find each pair's confidence.", FULL_EPOCHS)
        scout = replace(stage, config=replace(stage.config, **SCOUT, output_dir=str(folder)))
        inputs = _trainer_inputs(context, scout, "comparisons")[0]
        with _trainer(scout, RewardTrainer, model=context.new_reward_model(), **inputs) as trainer:
            _train(scout, trainer)
            if trainer.args.should_save:
                trainer.margins.write(folder)
                remove_checkpoints(folder)
        PartialState().wait_for_everyone()
        set_seed(stage.config.seed)  # the model that is kept starts the same, whether or not a scout just trained
    return folder


def train_ppo(context: Context, stage: Stage) -> Figures:
    inputs, data = _trainer_inputs(context, stage, "summaries")
    models = {
        "model": context.policy("sft"),
        "ref_model": None,
        "reward_model": rewards_of(stage, partial(context.reward_model, beside_policy=True)),
    }
    with _trainer(stage, PPOTrainer, **models, **inputs) as trainer:
        figures = _fit(stage, trainer, inputs)
    best, was_stopped = trainer.state.best_model_checkpoint, stopping_alarm(trainer.state) is not None
    if best and (was_stopped or stage.config.load_best_model_at_end):
        figures["kept_step"] = int(best.rpartition("-")[2])
    if stage.config.guard is not None:
        kept = best if was_stopped else None
        figures["guard"] = {"alarms": alarms_of(trainer.state), "kept": kept and Path(kept).name}
    return figures | {"episodes": figures["steps"] * stage.config.batch_size, "data": data}


def train_dpo(context: Context, stage: Stage) -> Figures:
    inputs, data = _trainer_inputs(context, stage, "comparisons")
    reference = context.policy("sft") if context.recipe.lora is None else None  # else a frozen copy of the adapter
    with _trainer(stage, DPOTrainer, model=context.policy("sft"), ref_model=reference, **inputs) as trainer:
        figures = _fit(stage, trainer, inputs)
    if PartialState().is_main_process:
        shutil.rmtree(Path(stage.config.output_dir, "ref"), ignore_errors=True)  # that copy
    return figures | {"data": data}


def adopt_model(context: Context, stage: Stage) -> Figures:
    """Take the model that `from` names. A reward model without an offset is centred, as a trained one would be."""
    figures = {"from": stage.source}
    if stage.name != "reward":
        _require_recipes_adapter(context, stage)
        context.policy(stage.name)  # fails now, rather than after the stages in between
        return figures
    model = placed(context.reward_model(), stage.config.device)
    warn_if_scored_token_is_unknown(model, context.tokenizer.eos_token_id)
    if stage.config.center_rewards and not hasattr(model.config, SCORE_OFFSET):
        references = reference_sequences(context.rows(stage, "summaries", "train")[0], context.tokenizer)
        center_scores(model, references, stage.config.max_tokens_per_pass, "Centring")
    return figures | _offset_of(model)


def _require_recipes_adapter(context: Context, stage: Stage) -> None:
    """Later stages go on with the SFT adapter, whose shape they cannot change."""
    adapter, lora = adapter_config(*context.location(stage.name)), context.recipe.lora
    if stage.name == "sft" and adapter is not None and lora is not None:
        for key in ("r", "lora_alpha", "use_rslora"):
            if (saved := getattr(adapter, key, None)) != getattr(lora.peft_config(), key):
                raise UserError(f"The adapter in `sft.from` has `{key}` {saved}. Set `lora.{key}` to that.")


def _offset_of(model: Any) -> Figures:
    return {SCORE_OFFSET: getattr(model.config, SCORE_OFFSET)} if hasattr(model.config, SCORE_OFFSET) else {}


def _trainer_inputs(context: Context, stage: Stage, source: str) -> tuple[dict[str, Any], Figures]:
    (train, train_report), (validation, report) = (context.rows(stage, source, s) for s in ("train", "validation"))
    inputs = {
        "args": stage.config,
        "processing_class": copy.deepcopy(context.tokenizer),  # trainers set its pad token
        "train_dataset": train,
        "eval_dataset": validation,
    }
    return inputs, {"train": train_report, "validation": report}


@contextmanager
def _trainer(stage: Stage, trainer_class: Any, **arguments: Any) -> Iterator[Any]:
    try:
        trainer = trainer_class(**arguments)
    except ValueError as error:  # TRL's own checks of its options
        raise UserError(f"In `{stage.name}`: {error}") from error
    yield trainer
    trainer.accelerator.free_memory()  # an engine's hooks would keep its models alive


def _train(stage: Stage, trainer: Any) -> None:
    if len(trainer.get_train_dataloader()) == 0:
        raise UserError(f"`{stage.name}.dataloader_drop_last` leaves no batch. Turn it off, or lower the batch size.")
    if trainer.pop_callback(ProgressCallback) is not None:
        trainer.add_callback(StageProgress(stage.name))
    checkpoint = newest_checkpoint(stage.config.output_dir)
    if checkpoint is not None:
        logger.info("Resuming from %s.", checkpoint)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))


def _fit(stage: Stage, trainer: Any, inputs: dict[str, Any]) -> Figures:
    _train(stage, trainer)
    trainer.model.config.use_cache = True  # `Trainer` turns it off, which would slow down users of the model
    with writing_to(stage.config.output_dir):
        trainer.save_model(_internal_call=True)  # pushing comes last, where a failure costs nothing
        trainer.save_state()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry] or trainer.state.log_history
    prompt_field = field_of_prompt(inputs["train_dataset"][0]["prompt"])
    figures = {"steps": trainer.state.global_step, "last_log": logs[-1], "prompt_field": prompt_field}
    return figures | ({"pair_counts": counts} if (counts := getattr(trainer, "pair_counts", None)) else {})
