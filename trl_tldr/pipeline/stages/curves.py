"""The evaluation's further samples, for gain against KL and pass@k: from the start, and from each checkpoint."""

import logging
from dataclasses import replace
from typing import Any

from accelerate import PartialState
from datasets import Dataset

from trl_tldr.audits import overoptimization
from trl_tldr.audits.evaluation import ByPolicy, counted_pool, with_gold
from trl_tldr.data.loading import PROMPT_ID
from trl_tldr.evaluation.generation import saved_row
from trl_tldr.evaluation.judges.settings import listed
from trl_tldr.models.devices import to_device
from trl_tldr.pipeline.context.context import Context, Location
from trl_tldr.pipeline.stages.judging import gold_scores
from trl_tldr.pipeline.stages.measures import Measures
from trl_tldr.records import Metrics, Row
from trl_tldr.rollouts.episode import Episode
from trl_tldr.trainers.checkpoints import complete_checkpoints

logger = logging.getLogger(__name__)

FOREIGN = "has_own_tokenizer"
Checkpoints = dict[tuple[str, int], Location]  # by policy and step


def pool_prompts(examples: Dataset, most: int) -> Dataset:
    """The first row of each of the first prompts. A repeat would be no further draw."""
    firsts: dict[str, int] = {}
    for number, example in enumerate(examples[PROMPT_ID]):
        firsts.setdefault(example, number)
    return examples.select(list(firsts.values())[:most])


def measure_optimization(measures: Measures, examples: Dataset, samples: ByPolicy) -> tuple[list[Row], Metrics]:
    """The pool's rows, and the figures. Saves the rows."""
    context, stage, config = measures.context, measures.stage, measures.stage.config
    checkpoints, sharded = _checkpoints(context)
    first = to_device(context.policy(str(context.baseline())), PartialState().device)
    rows, episodes = _draw(measures, examples, first, config.pool_size, None, "the pool", str(context.baseline()))
    for (name, step), location in checkpoints.items():
        more, further = _draw(
            measures, examples, context.policy_in(*location), 1, first, f"{name} at step {step}", name
        )
        rows, episodes = rows + [row | {"policy": name, "step": step} for row in more], episodes + further
    del first
    measures.add_to(rows, episodes, [*measures.weights, *filter(None, [config.gold_stage])])
    rows, unscored = counted_pool(rows, samples, measures.scoring)
    if not rows:
        return [], {}

    circular = measures.why_gold_is_circular
    if config.gold_stage and not circular:
        rows = [row | {"gold": row["rewards"][config.gold_stage]} for row in rows]
    elif config.gold and not circular:
        context.release_models()
        rows = with_gold(rows, gold_scores(context, stage, rows), measures.judge_needs_end(listed(config.gold)))

    pool, trained = [row for row in rows if "step" not in row], [row for row in rows if "step" in row]
    context.save_rows(stage, "pool", pool)
    if trained:
        context.save_rows(stage, "checkpoints", trained)
    counts = {"sharded_checkpoints": sharded, "unscored_posts": unscored}
    return pool, overoptimization(pool, trained) | {"gold": config.gold, "circular": circular} | counts


def draw_attempts(measures: Measures, examples: Dataset, pool: list[Row], rewards: list[str]) -> dict[str, list[Row]]:
    """Each policy's samples for pass@k, with these rewards. Saves them too."""
    context, attempts = measures.context, {}
    for policy in (name for name in context.models("policy") if not context.folder.finished()[name].get(FOREIGN)):
        rows = pool if policy == context.baseline() and pool and {*rewards} <= pool[0]["rewards"].keys() else []
        if not rows:
            rows, episodes = _draw(
                measures, examples, context.policy(policy), measures.stage.config.pool_size, None, policy, policy
            )
            measures.add_to(rows, episodes, rewards)
            rows = measures.scoring.counted(rows, measures.scoring.floors(rows))
        context.save_rows(measures.stage, f"attempts-{policy}", rows)
        attempts[policy] = rows
    return attempts


def _checkpoints(context: Context) -> tuple[Checkpoints, int]:
    """Those that were kept and the final models, and the number that only an engine can read."""
    found: Checkpoints = {}
    sharded = 0
    for name in context.models("policy"):
        metrics = context.folder.metrics(name) or {}
        if name == context.baseline() or metrics.get(FOREIGN):
            continue
        saved = dict(complete_checkpoints(context.folder.path / name, to_resume=False))
        whole: dict[int, Any] = {
            step: (str(path), None) for step, path in saved.items() if any(path.glob("*.safetensors"))
        }
        sharded += len(saved) - len(whole)
        whole[metrics.get("kept_step", metrics.get("steps", 0))] = context.location(name)
        found |= {(name, step): whole[step] for step in sorted(whole)}
    if sharded:
        logger.warning("%d checkpoints hold only an engine's shards, and are not evaluated.", sharded)
    return found, sharded


def _draw(
    measures: Measures, examples: Dataset, policy: Any, each: int, baseline: Any, title: str, stage: str
) -> tuple[list[Row], list[Episode]]:
    context, config = measures.context, measures.stage.config
    config = replace(config, temperature=config.kl_temperature)  # near-greedy samples would all be alike
    repeated = [example for example in examples for _ in range(each)]
    episodes, kls = context.answers(policy, repeated, config, baseline, title, stream=1, stage=stage)
    rows = [{"post": number // each} | saved_row(episode) for number, episode in enumerate(episodes)]
    if kls:
        rows = [row | {"kl": kl} for row, kl in zip(rows, kls, strict=True)]
    return rows, episodes
