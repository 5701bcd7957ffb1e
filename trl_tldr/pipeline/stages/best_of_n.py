"""Sampling several responses and keeping the best, which spends at evaluation what the others spend in training."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from accelerate import PartialState

from trl_tldr.audits import best_of_n_kl
from trl_tldr.errors import UserError, require_above_zero
from trl_tldr.evaluation.config import LARGEST_POOL, SamplingConfig
from trl_tldr.evaluation.generation import Answers
from trl_tldr.kinds import DEFAULT_EVALUATION
from trl_tldr.models.devices import to_device
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.recipe.rewards import ENTRIES
from trl_tldr.pipeline.sizing import work
from trl_tldr.pipeline.stages.base import Need, check_stage
from trl_tldr.pipeline.stages.scored import ScoredStage
from trl_tldr.records import Metrics
from trl_tldr.rollouts.episode import Example


@dataclass
class BestOfNConfig:
    """
    Args:
        n: Samples for each prompt.
        temperature: Its own, because near-greedy samples would all be alike.
    """

    n: int = 8
    temperature: float = 0.7

    def __post_init__(self) -> None:
        require_above_zero("temperature", self.temperature)
        if not 1 <= self.n <= LARGEST_POOL:
            raise UserError(f"`n` is {self.n}, but must be from 1 to {LARGEST_POOL:,}.")


class BestOfNStage(ScoredStage):
    CONFIG = BestOfNConfig
    KEYS: ClassVar = {"start": str | None, "rewards": ENTRIES, "reward_weights": list[float] | None}

    @property
    def needs(self) -> list[Need]:
        return [Need("start", self.start), *self.reward_needs()]

    def check(self, context: Context) -> None:
        super().check(context)
        self.check_rewards(context, context.data.prompts(self, "validation", 1)[0])

    def run(self, context: Context) -> Metrics:
        return vars(self.config) | {"description": f"best of {self.config.n} from {self.start}"}

    def answer(self, context: Context, examples: Sequence[Example], config: SamplingConfig, baseline: Any) -> Answers:
        """Its KL is the usual bound for choosing among n, plus that of the policy that it chooses from."""
        n, config = self.config.n, replace(config, temperature=self.config.temperature)
        repeated = [example for example in examples for _ in range(n)]
        policy = to_device(context.policy(self.start), PartialState().device)
        drawn = context.answers(policy, repeated, config, None, self.name, stage=self.start).episodes
        ranks = self.ranks(context, drawn, config.max_tokens_per_pass)
        best = [drawn[max(range(first, first + n), key=ranks.__getitem__)] for first in range(0, len(drawn), n)]
        kls = context.divergences(policy, baseline, best, config, self.name)
        return Answers(best, kls and [kl + best_of_n_kl(n) for kl in kls])

    def workload(self, hardware: work.Hardware) -> work.Workload:
        size, frozen = (
            (config := self._sampling).batch_size,
            (work.POLICY, work.POLICY, *[work.SCORER] * len(self.reward_needs())),
        )
        return work.Workload(
            (),
            frozen,
            size,
            config.response_length,
            sampled=(size, size),
            further_parameters=max(self.reward_sizes(), default=0),
            limits=config,
        )

    def operations(self, costs: work.Costs, hardware: work.Hardware) -> float:
        posts, tokens = (
            min(costs.data.held_posts, self._sampling.max_eval_rows or math.inf),
            self.config.n * costs.data.response,
        )
        return posts * ((costs.data.prompt + tokens) * (1 + len(self.rewards)) * costs.body + tokens * costs.head)

    @property
    def _sampling(self) -> Any:
        """It does its work in the evaluation, within that stage's limits."""
        return check_stage(DEFAULT_EVALUATION, self.recipe).config


STAGE = BestOfNStage
