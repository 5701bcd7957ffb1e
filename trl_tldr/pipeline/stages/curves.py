"""The evaluation's samples for gain against KL: a pool from the SFT model, and some from each policy's checkpoints."""

import logging
from dataclasses import replace
from typing import Any

import torch
from accelerate import PartialState
from datasets import Dataset

from trl_tldr.audits import overoptimization
from trl_tldr.evaluation.figures import Row
from trl_tldr.evaluation.generation import summary_rows
from trl_tldr.models.devices import placed
from trl_tldr.models.sequences import Sequences
from trl_tldr.objectives.advantages import treat_missing_eos
from trl_tldr.pipeline.runs.context import Context, Location
from trl_tldr.pipeline.stages.base import Figures, Stage
from trl_tldr.pipeline.stages.judging import gold_scores
from trl_tldr.trainers.checkpoints import complete_checkpoints

logger = logging.getLogger(__name__)

Checkpoints = dict[tuple[str, int], Location]  # by policy and step


def measure_optimization(context: Context, stage: Stage, posts: Dataset) -> tuple[list[Row], Figures]:
    """The pool's rows, and the figures. Saves the rows."""
    config, (checkpoints, sharded) = stage.config, _checkpoints(context)
    rows, sequences = _sample(context, stage, posts.take(min(config.pool_posts, len(posts))), checkpoints)

    def scores_by(name: str) -> list[float]:
        model, cap = context.reward_model(name), config.max_tokens_per_pass
        return context.scores([model], None, rows, sequences, cap, f"Scoring the pool by {name}")

    scores = scores_by(context.models("reward model")[0])
    columns: dict[str, list[Any]] = {"score": scores, "proxy": _as_in_training(context, scores, rows)}
    if config.gold_stage:
        columns["gold"] = _as_in_training(context, scores_by(config.gold_stage), rows)
    elif config.gold:
        context.release_models()
        columns["gold"] = gold_scores(context, stage, rows)
    rows = [row | {name: values[number] for name, values in columns.items()} for number, row in enumerate(rows)]

    pool, trained = [row for row in rows if "step" not in row], [row for row in rows if "step" in row]
    context.save_rows(stage, "pool", pool)
    if trained:
        context.save_rows(stage, "checkpoints", trained)
    return pool, overoptimization(pool, trained) | {"gold": config.gold, "sharded_checkpoints": sharded}


def _as_in_training(context: Context, scores: list[float], rows: list[Row]) -> list[float]:
    """With a missing EOS treated as the run's first online stage treats it."""
    configs = (context.stages[name].config for name in (*context.models(), *context.stages))
    online = next(config for config in configs if hasattr(config, "missing_eos_score"))
    ended = torch.tensor([row["ended"] for row in rows])
    return treat_missing_eos(torch.tensor(scores), ended, online.missing_eos_penalty, online.missing_eos_score).tolist()


def _checkpoints(context: Context) -> tuple[Checkpoints, int]:
    """Those that were kept and the final models, and the number that only an engine can read."""
    found: Checkpoints = {}
    sharded = 0
    for name in context.models("policy"):
        figures = context.folder.figures(name) or {}
        if name == context.baseline() or figures.get("has_own_tokenizer"):
            continue
        saved = dict(complete_checkpoints(context.folder.path / name))
        whole: dict[int, Any] = {
            step: (str(path), None) for step, path in saved.items() if any(path.glob("*.safetensors"))
        }
        sharded += len(saved) - len(whole)
        whole[figures.get("kept_step", figures.get("steps", 0))] = context.location(name)
        found |= {(name, step): whole[step] for step in sorted(whole)}
    if sharded:
        logger.warning("%d checkpoints hold only an engine's shards, and are not evaluated.", sharded)
    return found, sharded


def _sample(context: Context, stage: Stage, posts: Dataset, checkpoints: Checkpoints) -> tuple[list[Row], Sequences]:
    config = replace(stage.config, temperature=stage.config.kl_temperature)  # near-greedy samples would all be alike
    first = placed(context.policy(str(context.baseline())), PartialState().device)

    def draw(policy: Any, each: int, baseline: Any, title: str) -> tuple[list[Row], Sequences]:
        numbers = [number for number in range(len(posts)) for _ in range(each)]
        drawn, kls = context.answers(policy, repeated := posts.select(numbers), config, baseline, title, stream=1)
        rows = summary_rows(list(repeated), drawn, context.tokenizer)
        return [{"post": numbers[at]} | row | ({"kl": kls[at]} if kls else {}) for at, row in enumerate(rows)], drawn

    rows, sequences = draw(first, config.pool_size or 1, None, "the pool")
    for (name, step), location in checkpoints.items():
        more, drawn = draw(context.policy_in(*location), 1, first, f"{name} at step {step}")
        rows += [row | {"policy": name, "step": step} for row in more]
        sequences += drawn
    return rows, sequences
