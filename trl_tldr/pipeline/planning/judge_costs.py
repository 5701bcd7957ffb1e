"""How many calls and tokens the judges among a run's rewards will take, from its data and before any is made."""

import logging
import math
import random
from pathlib import Path

from trl_tldr.errors import UserError
from trl_tldr.llm.ledger import DryLedger
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.context.rewarding import judge_reward
from trl_tldr.pipeline.planning.plan import dry_stages
from trl_tldr.pipeline.recipe.loading import Recipe
from trl_tldr.pipeline.sizing.memory import Hardware
from trl_tldr.pipeline.stages.base import Stage
from trl_tldr.pipeline.stages.scored import JudgeUse, ScoredStage
from trl_tldr.records import Metrics
from trl_tldr.rewards.grader import Case
from trl_tldr.rewards.judge_scorer import row_of
from trl_tldr.runs.folder import RunFolder

logger = logging.getLogger(__name__)

SAMPLED_ROWS = 200  # whose questions stand for all


def judge_costs(context: Context[Stage], processes: int) -> list[Metrics]:
    """For each pending stage and judge. It takes every response to be new, and as long as it may be."""
    stages, hardware = (context.stages[name] for name in context.pending), Hardware("cpu", processes, "ddp", False)
    return [
        {"stage": stage.name, "reward": use.entry.name, "judge": use.entry.source}
        | _cost(use, stage.config.response_length)
        for stage in stages
        if isinstance(stage, ScoredStage)
        for use in stage.judge_uses(context, hardware)
    ]


def planned_judge_costs(recipe: Recipe, processes: int) -> list[Metrics]:
    """Of the whole recipe. It reads the data only if a reward is a judge."""
    context = Context(recipe, dry_stages(recipe), RunFolder(Path(recipe.output_dir).expanduser()))
    context.pending = list(recipe.stages)
    try:
        return judge_costs(context, processes)
    except UserError as error:  # a plan may be made where the data is not
        logger.warning("The calls to the recipe's judges cannot be counted. %s", error)
        return []


def cost_text(cost: Metrics) -> str:
    return (
        "In {stage}, the reward `{reward}` makes about {calls:,} calls to {judge}, with about {input_tokens:,} tokens "
        "in and, apart from reasoning, at most {max_output_tokens:,} out.".format(**cost)
    )


def _cost(use: JudgeUse, response_length: int) -> Metrics:
    chosen = random.Random(0).sample(range(len(use.rows)), min(len(use.rows), SAMPLED_ROWS))
    rows, dry = (row_of(use.rows[at]) for at in chosen), DryLedger()
    # Each response is another, so that no question is taken for a repeat.
    cases = [Case(prompt, str(number), columns) for number, (prompt, columns) in enumerate(rows)]
    judge_reward(use.entry).grader.assess(dry, cases)
    counts = dry.counts()
    counts["input_tokens"] += counts["calls"] * response_length
    return {name: math.ceil(total * use.responses / len(cases)) for name, total in counts.items()}
