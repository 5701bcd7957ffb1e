"""The four training stages. Each loads, trains, saves and returns its figures."""

import copy
import logging
from typing import Any

from transformers import ProgressCallback, set_seed

from trl_tldr.data.templates import field_of_prompt
from trl_tldr.errors import UserError
from trl_tldr.evaluation.likelihood import eos_loss, summary_loss
from trl_tldr.models.forward import SCORE_OFFSET
from trl_tldr.models.layout import DEFAULT_TOKENS_PER_PASS
from trl_tldr.models.loading import load_policy, load_reward_model
from trl_tldr.models.scoring import center_scores, warn_if_scored_token_is_unknown
from trl_tldr.pipeline.context import Context
from trl_tldr.pipeline.progress import StageProgress
from trl_tldr.pipeline.settings import Stage
from trl_tldr.trainers.common import newest_checkpoint
from trl_tldr.trainers.dpo import DPOTrainer
from trl_tldr.trainers.ppo import PPOTrainer
from trl_tldr.trainers.references import reference_sequences
from trl_tldr.trainers.reward import RewardTrainer
from trl_tldr.trainers.sft import SFTTrainer

logger = logging.getLogger(__name__)

Figures = dict[str, Any]

# Base models that learn to stop give EOS a loss of 6 to 19 nats; the deduplicated 70m and 160m Pythias, over 700.
FORBIDDEN_EOS_NATS = 100


def train_sft(context: Context, stage: Stage) -> Figures:
    assert context.recipe.model is not None
    model = load_policy(context.recipe.model, context.recipe.revision).to(stage.config.device)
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
    figures = _fit(stage, SFTTrainer, model=model, **inputs)
    after = summary_loss(model, validation, "Summary loss after SFT")
    logger.info("Validation loss per summary token: %.3f before SFT, %.3f after.", before, after)
    return figures | {"summary_loss_before": before, "summary_loss_after": after, "data": data}


def train_reward(context: Context, stage: Stage) -> Figures:
    set_seed(stage.config.seed)  # the new head is drawn on loading
    model = load_reward_model(*context.location("sft"), new_head=True)
    inputs, data = _trainer_inputs(context, stage, "comparisons")
    if stage.config.center_rewards:
        inputs["reference_dataset"], data["references"] = context.rows(stage, "summaries", "train")
    return _fit(stage, RewardTrainer, model=model, **inputs) | _offset_of(model) | {"data": data}


def train_ppo(context: Context, stage: Stage) -> Figures:
    inputs, data = _trainer_inputs(context, stage, "summaries")
    models = {"model": context.policy("sft"), "ref_model": None, "reward_model": context.reward_model()}
    figures = _fit(stage, PPOTrainer, **models, **inputs)
    return figures | {"episodes": figures["steps"] * stage.config.batch_size, "data": data}


def train_dpo(context: Context, stage: Stage) -> Figures:
    inputs, data = _trainer_inputs(context, stage, "comparisons")
    models = {"model": context.policy("sft"), "ref_model": context.policy("sft")}
    return _fit(stage, DPOTrainer, **models, **inputs) | {"data": data}


def adopt_model(context: Context, stage: Stage) -> Figures:
    """Take the model that `from` names. A reward model without an offset is centred, as a trained one would be."""
    figures = {"from": stage.source}
    if stage.name != "reward":
        context.policy(stage.name)  # fails now, rather than after the stages in between
        return figures
    model = context.reward_model().to(stage.config.device)
    warn_if_scored_token_is_unknown(model, context.tokenizer.eos_token_id)
    if stage.config.center_rewards and not hasattr(model.config, SCORE_OFFSET):
        references = reference_sequences(context.rows(stage, "summaries", "train")[0], context.tokenizer)
        center_scores(model, references, stage.config.max_tokens_per_pass or DEFAULT_TOKENS_PER_PASS, "Centring")
    return figures | _offset_of(model)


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


def _fit(stage: Stage, trainer_class: Any, **arguments: Any) -> Figures:
    try:
        trainer = trainer_class(**arguments)
    except ValueError as error:  # TRL's own checks of its options
        raise UserError(f"In `{stage.name}`: {error}") from error
    if len(trainer.get_train_dataloader()) == 0:
        raise UserError(f"`{stage.name}.dataloader_drop_last` leaves no batch. Turn it off, or lower the batch size.")
    if trainer.pop_callback(ProgressCallback) is not None:
        trainer.add_callback(StageProgress(stage.name))
    checkpoint = newest_checkpoint(stage.config.output_dir)
    if checkpoint is not None:
        logger.info("Resuming from %s.", checkpoint)
    trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
    arguments["model"].config.use_cache = True  # `Trainer` turns it off, which would slow down users of the model
    trainer.save_model()
    trainer.save_state()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry] or trainer.state.log_history
    prompt_field = field_of_prompt(arguments["train_dataset"][0]["prompt"])
    return {"steps": trainer.state.global_step, "last_log": logs[-1], "prompt_field": prompt_field}
