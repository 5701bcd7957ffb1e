"""What the kinds with a `rewards` key share."""

import os
from typing import Any

from trl_tldr.errors import UserError
from trl_tldr.fingerprints import model_identity
from trl_tldr.kinds import DEFAULT_REWARD
from trl_tldr.models.sequences import Sequences
from trl_tldr.models.weights.loading import load_reward_model, load_tokenizer
from trl_tldr.pipeline.runs.context import Context
from trl_tldr.pipeline.stages.base import Need, Stage
from trl_tldr.rewards.named import function_identity, named_function
from trl_tldr.rewards.scorers import ALWAYS_OFFERED, FunctionReward


class ScoredStage(Stage):
    """An entry of `rewards` is a stage's name, a model's folder or Hub id, or a function as `file.py:name`."""

    @property
    def rewards(self) -> list[str]:
        return self.values.get("rewards") or [DEFAULT_REWARD]

    def reward_needs(self) -> list[Need]:
        return [Need("rewards", entry, ("reward model",)) for entry in self.rewards if entry in self.recipe.sections]

    def identities(self) -> dict[str, Any]:
        entries = [
            entry if entry in self.recipe.sections else function_identity(entry) or model_identity(entry)
            for entry in self.values.get("rewards") or ()
        ]
        return super().identities() | ({f"{self.name}.rewards": entries} if entries else {})

    def check_rewards(self, *further: str | None) -> None:
        """Find an unfit function or model now, and not after the stages before this one."""
        weights = self.values.get("reward_weights")
        if weights and len(weights) != max(len(self.rewards), 1):
            raise UserError(
                f"`{self.name}.reward_weights` needs one entry for each of `{self.name}.rewards`: "
                f"{', '.join(self.rewards)}."
            )
        for entry in filter(None, [*(entry for entry in self.rewards if entry not in self.recipe.sections), *further]):
            if (function := named_function(entry)) is None:
                load_tokenizer(source := os.path.expanduser(entry))
                load_reward_model(source)
                continue
            offered = [*ALWAYS_OFFERED, "prompt_ids", *self.recipe.data.reward_keys]
            try:
                FunctionReward(entry, 1.0, function).names_taken(offered)
            except UserError as error:
                raise UserError(f"{error} `data.reward_columns` adds columns of your posts.") from error

    def reward_sources(self, context: Context) -> list[Any]:
        """As `PPOTrainer` and `read_rewards` take them."""
        return [
            context.reward_model(entry, beside_policy=True)
            if entry in self.recipe.sections
            else named_function(entry) or entry
            for entry in self.rewards
        ]

    def ranks(
        self, context: Context, rows: list[Any], sequences: Sequences, cap: int | None
    ) -> list[tuple[bool, float]]:
        """What sorts responses from worst to best. One that does not end, as no reward model has seen, is worst."""
        sources, weights = self.reward_sources(context), self.values.get("reward_weights")
        scores = context.scores(sources, weights, rows, sequences, cap, f"Scoring for {self.name}")
        ended = (response[-1] == context.tokenizer.eos_token_id for response in sequences.completions)
        return list(zip(ended, scores, strict=True))
