"""The recipe's `model` as it is. Policies start from it in a run without SFT."""

from trl_tldr.errors import UserError
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.recipe.loading import NO_MODEL, Recipe
from trl_tldr.pipeline.stages.base import Stage
from trl_tldr.pipeline.stages.policy import NoConfig
from trl_tldr.records import Metrics


class OriginalStage(Stage):
    CONFIG = NoConfig

    @classmethod
    def build(cls, name: str, recipe: Recipe) -> Stage:
        if recipe.model is None:
            raise UserError(NO_MODEL)
        return super().build(name, recipe)

    @property
    def source(self) -> str | None:
        return self.recipe.model

    @property
    def revision(self) -> str | None:
        return self.recipe.revision

    def run(self, context: Context) -> Metrics:
        return {"from": self.source}


STAGE = OriginalStage
