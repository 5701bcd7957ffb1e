"""The eval stage's samples for over-optimisation: a pool from the SFT model, and some from each PPO checkpoint."""

import logging
from dataclasses import replace
from typing import Any

import torch
from accelerate import PartialState
from datasets import Dataset

from trl_tldr.audits import overoptimization
from trl_tldr.evaluation.config import EvalConfig
from trl_tldr.evaluation.figures import Row
from trl_tldr.evaluation.generation import generate_summaries, summary_rows
from trl_tldr.evaluation.likelihood import kl_to_reference
from trl_tldr.models.devices import placed
from trl_tldr.models.scoring import score_all
from trl_tldr.models.sequences import Sequences
from trl_tldr.objectives.advantages import treat_missing_eos
from trl_tldr.pipeline.context import Context
from trl_tldr.pipeline.judging import gold_scores
from trl_tldr.trainers.checkpoints import complete_checkpoints

logger = logging.getLogger(__name__)


def draws_pool(models: list[str]) -> bool:
    return {"sft", "reward"} <= set(models)


def measure_optimization(context: Context, config: EvalConfig, posts: Dataset) -> tuple[list[Row], dict[str, Any]]:
    """The pool's rows, and the figures. Saves the rows."""
    checkpoints, sharded = _checkpoints(context)
    rows, sequences = _sample(context, config, list(posts.take(min(config.pool_posts, len(posts)))), checkpoints)

    reward_model, ppo = placed(context.reward_model(), PartialState().device), context.stages["ppo"].config
    scores = score_all(reward_model, sequences, config.max_tokens_per_pass, "Scoring the pool")
    ended = torch.tensor([row["ended"] for row in rows])
    proxies = treat_missing_eos(torch.tensor(scores), ended, ppo.missing_eos_penalty, ppo.missing_eos_score)
    columns: dict[str, list[Any]] = {"score": scores, "proxy": proxies.tolist()}
    del reward_model
    if config.gold:
        context.release_models()
        columns["gold"] = gold_scores(context, config, rows)
    rows = [row | {name: values[number] for name, values in columns.items()} for number, row in enumerate(rows)]

    pool, trained = [row for row in rows if "step" not in row], [row for row in rows if "step" in row]
    context.save_rows("pool", pool)
    if trained:
        context.save_rows("checkpoints", trained)
    return pool, overoptimization(pool, trained) | {"gold": config.gold, "sharded_checkpoints": sharded}


def _checkpoints(context: Context) -> tuple[dict[int, str], int]:
    """The folders of this run's PPO policy by step, and the number that only an engine can read."""
    folder, figures = context.folder.path / "ppo", context.folder.figures("ppo") or {}
    if "steps" not in figures:
        return {}, 0
    saved = dict(complete_checkpoints(folder))
    whole = {step: str(path) for step, path in saved.items() if any(path.glob("*.safetensors"))}
    if sharded := len(saved) - len(whole):
        logger.warning("%d PPO checkpoints hold only an engine's shards, and are not evaluated.", sharded)
    return dict(sorted((whole | {figures.get("kept_step", figures["steps"]): str(folder)}).items())), sharded


def _sample(
    context: Context, config: EvalConfig, posts: list[Row], checkpoints: dict[int, str]
) -> tuple[list[Row], Sequences]:
    device, tokenizer = PartialState().device, context.tokenizer
    config = replace(config, temperature=config.kl_temperature)  # near-greedy samples would all be alike

    def draw(policy: Any, each: int, title: str) -> tuple[list[Row], Sequences]:
        numbers = [number for number in range(len(posts)) for _ in range(each)]
        prompts = [tuple(posts[number]["prompt_ids"]) for number in numbers]
        drawn = generate_summaries(policy, prompts, tokenizer.eos_token_id, config, context.recipe.seed + 1, title)
        rows = summary_rows([posts[number] for number in numbers], drawn, tokenizer)
        return [{"post": number} | row for number, row in zip(numbers, rows, strict=True)], drawn

    sft = placed(context.policy("sft"), device)
    rows, sequences = draw(sft, config.pool_size or 1, "Sampling the pool")
    for step, folder in checkpoints.items():
        policy = placed(context.policy_in(folder), device)
        more, drawn = draw(policy, 1, f"Sampling step {step}")
        kls = kl_to_reference(policy, sft, drawn, config.kl_temperature, config.max_tokens_per_pass, None)
        rows += [row | {"step": step, "kl": kl} for row, kl in zip(more, kls, strict=True)]
        sequences += drawn
        del policy
    return rows, sequences
