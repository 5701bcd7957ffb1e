"""What an evaluation keeps for people to look at: scores token by token, and tables for the trackers."""

import copy
from collections.abc import Iterator
from typing import Any

import pandas as pd
from accelerate import PartialState

from trl_tldr.audits.reward_model import padding_gap
from trl_tldr.evaluation.token_views import outputs_by_token, padding_gaps, token_texts
from trl_tldr.kinds import DEFAULT_START
from trl_tldr.models.devices import to_device
from trl_tldr.models.sequences import Sequences
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.context.progress import tracker_name
from trl_tldr.pipeline.stages.base import Stage
from trl_tldr.publish.trackers import log_evaluation
from trl_tldr.records import Metrics, Row
from trl_tldr.rewards.inputs import RewardInputs
from trl_tldr.rollouts.episode import Episode, sequences_of


def save_token_views(context: Context, stage: Stage, episodes: dict[str, list[Episode]], rows: list[int]) -> Metrics:
    """For these rows, the first reward model's and the last critic's output at each token."""
    reward = next(map(context.reward, context.models("reward model")), None)
    reward = reward if reward and reward.shares_tokens else None
    shown = {}
    for name, own in episodes.items():
        some = [own[row] for row in rows]
        shown[name] = reward.sequences(RewardInputs(some, context.tokenizer)) if reward else sequences_of(some)
    views: list[Row] = [
        {"post": post, "policy": name, "tokens": token_texts(context.tokenizer, tokens)}
        for name, part in shown.items()
        for post, tokens in enumerate(part.completions)
    ]
    metrics, joined = {}, sum(shown.values(), Sequences([], []))
    trained = (name for name in context.models("policy")[::-1] if context.stages[name].trains)
    for key, candidates in {"scores": [reward and reward.model], "values": map(context.critic, trained)}.items():
        if (scorer := next((model for model in candidates if model is not None), None)) is not None:
            scorer = to_device(scorer, PartialState().device)
            outputs = outputs_by_token(scorer, joined, stage.config.max_tokens_per_pass)
            views = [view | {key: own} for view, own in zip(views, outputs, strict=True)]
            if key == "scores":
                metrics["padding_gap"] = padding_gap(padding_gaps(scorer, next(iter(shown.values()))))
    context.save_rows(stage, "tokens", views)
    return metrics


def send_to_trackers(context: Context, stage: Stage, metrics: Metrics, samples: dict[str, list[Row]]) -> None:
    """To all that the run's trainers report to."""
    trainers = [context.stages[name] for name in (*context.models(), DEFAULT_START)]
    configs = [trainer.config for trainer in trainers if trainer.kind.trains and trainer.config.report_to]
    if not configs or not PartialState().is_main_process:
        return
    settings = copy.copy(configs[0])
    settings.run_name = tracker_name(stage.name, context.recipe)
    shown = {key: metrics.get(key, {}) for key in ("policies", "preferences")}
    shown["judge"] = metrics.get("judge", {}).get("policies", {})
    tables = {
        f"samples/{name}": pd.json_normalize([row | {"prompt": str(row["prompt"])} for row in rows], sep="/")
        for name, rows in samples.items()
    }
    report_to = sorted({tracker for config in configs for tracker in config.report_to})
    log_evaluation(report_to, settings, context.folder.path / stage.name, dict(_numbers(stage.name, shown)), tables)


def _numbers(path: str, tree: Any) -> Iterator[tuple[str, float]]:
    if isinstance(tree, dict):
        for key, branch in tree.items():
            yield from _numbers(f"{path}/{key}", branch)
    elif isinstance(tree, list):
        yield from ((f"{path}@{row['k']}", row["rate"]) for row in tree if isinstance(row, dict) and "k" in row)
    elif isinstance(tree, int | float):
        yield path, tree
