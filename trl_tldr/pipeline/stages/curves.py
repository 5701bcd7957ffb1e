"""The evaluation's further samples, for gain against KL and pass@k: from the start, and from each checkpoint."""

import logging
from dataclasses import replace
from typing import Any

import torch
from accelerate import PartialState
from datasets import Dataset

from trl_tldr.audits import overoptimization
from trl_tldr.audits.rewards import pass_at_k
from trl_tldr.data.chat.layouts import CHAT
from trl_tldr.evaluation.figures import Row
from trl_tldr.models.compute.forward import SCORE_OFFSET
from trl_tldr.models.devices import placed
from trl_tldr.objectives.advantages import treat_missing_eos
from trl_tldr.pipeline.runs.context import Context, Location
from trl_tldr.pipeline.stages.base import Figures
from trl_tldr.pipeline.stages.judging import gold_scores
from trl_tldr.pipeline.stages.measures import Measures
from trl_tldr.rewards.episodes import Episodes
from trl_tldr.trainers.checkpoints import complete_checkpoints

logger = logging.getLogger(__name__)

FOREIGN = "has_own_tokenizer"
Checkpoints = dict[tuple[str, int], Location]  # by policy and step


def measure_optimization(measures: Measures, posts: Dataset) -> tuple[list[Row], Figures]:
    """The pool's rows, and the figures. Saves the rows."""
    context, stage, config = measures.context, measures.stage, measures.stage.config
    checkpoints, sharded = _checkpoints(context)
    first = placed(context.policy(str(context.baseline())), PartialState().device)
    rows, parts = _draw(measures, posts, first, config.pool_size, None, "the pool")
    for (name, step), location in checkpoints.items():
        more, part = _draw(measures, posts, context.policy_in(*location), 1, first, f"{name} at step {step}")
        rows, parts = rows + [row | {"policy": name, "step": step} for row in more], parts + part
    del first
    measures.only([*measures.weights, *filter(None, [config.gold_stage])]).add_to(rows, parts)
    unscored = {row["post"] for row in rows if row["score"] is None}
    if not (rows := [row for row in rows if row["post"] not in unscored]):
        return [], {}

    sources, is_plain = {entry.name: entry.source for entry in measures.entries}, CHAT not in posts.column_names
    figures = [context.folder.finished().get(sources[name], {}) for name in measures.weights]
    is_centred = is_plain and [*measures.weights.values()] == [1] and SCORE_OFFSET in figures[0]
    columns: dict[str, list[Any]] = {"proxy": _as_in_training(context, [r["score"] for r in rows], rows, is_centred)}
    if config.gold_stage:
        gold = [row["rewards"][config.gold_stage] for row in rows]
        columns["gold"] = _as_in_training(context, gold, rows, is_plain)
    elif config.gold:
        context.release_models()
        columns["gold"] = gold_scores(context, stage, rows)
    rows = [row | {name: values[number] for name, values in columns.items()} for number, row in enumerate(rows)]

    pool, trained = [row for row in rows if "step" not in row], [row for row in rows if "step" in row]
    context.save_rows(stage, "pool", pool)
    if trained:
        context.save_rows(stage, "checkpoints", trained)
    counts = {"sharded_checkpoints": sharded, "unscored_posts": len(unscored)}
    return pool, overoptimization(pool, trained) | {"gold": config.gold} | counts


def measure_passes(measures: Measures, posts: Dataset, pool: list[Row]) -> dict[str, Figures]:
    """Each policy's pass@k by these rewards, which are right or wrong. Saves the rows."""
    context, names, figures = measures.context, [entry.name for entry in measures.entries], {}
    for policy in (name for name in context.models("policy") if not context.folder.finished()[name].get(FOREIGN)):
        rows = pool if policy == context.baseline() and pool and {*names} <= pool[0]["rewards"].keys() else []
        if not rows:
            rows, parts = _draw(measures, posts, context.policy(policy), measures.stage.config.pool_size, None, policy)
            measures.add_to(rows, parts)
        context.save_rows(measures.stage, f"attempts-{policy}", rows)
        figures[policy] = {name: pass_at_k(rows, name) for name in names}
    return figures


def _as_in_training(context: Context, scores: list[float], rows: list[Row], is_centred: bool) -> list[float]:
    """With a missing EOS treated as the run's first online stage treats it."""
    configs = (context.stages[name].config for name in (*context.models(), *context.stages))
    online = next(config for config in configs if hasattr(config, "missing_eos_score"))
    ended = torch.tensor([row["ended"] for row in rows])
    treatment = online.missing_eos_penalty, online.missing_eos_score, is_centred
    return treat_missing_eos(torch.tensor(scores), ended, *treatment).tolist()


def _checkpoints(context: Context) -> tuple[Checkpoints, int]:
    """Those that were kept and the final models, and the number that only an engine can read."""
    found: Checkpoints = {}
    sharded = 0
    for name in context.models("policy"):
        figures = context.folder.figures(name) or {}
        if name == context.baseline() or figures.get(FOREIGN):
            continue
        saved = dict(complete_checkpoints(context.folder.path / name, to_resume=False))
        whole: dict[int, Any] = {
            step: (str(path), None) for step, path in saved.items() if any(path.glob("*.safetensors"))
        }
        sharded += len(saved) - len(whole)
        whole[figures.get("kept_step", figures.get("steps", 0))] = context.location(name)
        found |= {(name, step): whole[step] for step in sorted(whole)}
    if sharded:
        logger.warning("%d checkpoints hold only an engine's shards, and are not evaluated.", sharded)
    return found, sharded


def _draw(
    measures: Measures, posts: Dataset, policy: Any, each: int, baseline: Any, title: str
) -> tuple[list[Row], list[Episodes]]:
    context, config = measures.context, measures.stage.config
    config = replace(config, temperature=config.kl_temperature)  # near-greedy samples would all be alike
    numbers = [number for number in range(min(config.pool_posts, len(posts))) for _ in range(each)]
    drawn, kls = context.answers(policy, repeated := posts.select(numbers), config, baseline, title, stream=1)
    rows = context.sample_rows(asked := list(repeated), drawn)
    rows = [{"post": numbers[at]} | row | ({"kl": kls[at]} if kls else {}) for at, row in enumerate(rows)]
    return rows, [Episodes(drawn, asked, context.tokenizer)]
