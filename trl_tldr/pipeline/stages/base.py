"""What every kind of stage has, and building a recipe's stages."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

from trl_tldr.errors import UserError
from trl_tldr.evaluation.config import SamplingConfig
from trl_tldr.evaluation.generation import Answers
from trl_tldr.pipeline.context.context import Context
from trl_tldr.pipeline.recipe.fields import checked, field_types, leaves
from trl_tldr.pipeline.recipe.loading import Recipe
from trl_tldr.pipeline.recipe.stage import Need, StageSpec, class_of
from trl_tldr.pipeline.sizing.work import Costs, Hardware, Workload
from trl_tldr.records import Metrics
from trl_tldr.rewards.inputs import RewardInputs
from trl_tldr.rollouts.episode import Example
from trl_tldr.runs.folder import RunFolder

__all__ = ["Need", "Stage", "check_stage", "check_stages"]

SECRET_ARGUMENT = re.compile(
    r"(rewards|measures|guard_reward_model|revise)\.args\.(.*[._-])?"
    r"(api[_-]?key|secret([_-]?key)?|password|authorization|(access|api|auth|hf)[_-]?token)$",
    re.I,
)


@dataclass(frozen=True)
class Stage(StageSpec):
    """A subclass names its config, and overrides `run` and whatever else differs from the defaults."""

    @classmethod
    def build(cls, name: str, recipe: Recipe) -> "Stage":
        values = checked(recipe.sections[name], field_types(cls.CONFIG) | cls.KEYS | {"kind": str}, name)
        fields = cls.config_fields(values)
        if recipe.response_length and "response_length" in field_types(cls.CONFIG):  # that of training
            fields.setdefault("response_length", recipe.response_length)
        return cls(name, recipe, values, cls.CONFIG(**fields))

    @classmethod
    def config_fields(cls, values: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in values.items() if key not in (*cls.KEYS, "kind")}

    def has_new_input(self, folder: RunFolder) -> bool:
        """Whether it has more to go on than when it finished, such as further votes."""
        return False

    def shortfall(self, metrics: Metrics) -> str | None:
        """Why the command should fail, though the stage has finished with these figures."""
        return None

    def check(self, context: Context) -> None:
        """Find whatever would stop it, and read its data, before any stage has run."""
        for need in self.needs:
            if context.stages[need.stage].source and need.products != ("reward model",):  # which can read text instead
                context.require_runs_tokens(need.stage)

    def check_environment(self, context: Context, example: Example) -> None:
        """Refuse tools, a template or a prompt with which its policy could have no episode."""
        if (environment := context.environment(self.name)) is not None:
            environment.check(example)

    def longest_text(self, context: Context) -> int:
        """The most tokens that a prompt with its response can have in training."""
        return 0

    def run(self, context: Context) -> Metrics:
        raise NotImplementedError

    def answer(self, context: Context, examples: Sequence[Example], config: SamplingConfig, baseline: Any) -> Answers:
        """A policy's episode for each example, and its KL to the `baseline` model if there is one."""
        return context.answers(context.policy(self.name), examples, config, baseline, self.name)

    def rewards_for(self, context: Context, pairs: RewardInputs, cap: int | None) -> list[float] | None:
        """Its reward for each response, if its kind is a `predictor` and the run has the models for it."""
        return None

    def workload(self, hardware: Hardware) -> Workload | None:
        """What it holds on a device. None leaves it out of the plan."""
        return None

    def operations(self, costs: Costs, hardware: Hardware) -> float:
        """Floating-point operations in the linear layers, over all devices, on data like the paper's."""
        raise NotImplementedError


def check_stage(name: str, recipe: Recipe) -> Stage:
    try:
        return class_of(recipe.sections[name].get("kind", name)).build(name, recipe)
    except (ValueError, TypeError, ImportError) as error:
        if f"`{name}." in str(error):  # it names the stage already
            raise
        raise UserError(f"In `{name}`: {error}") from error


def check_stages(recipe: Recipe) -> dict[str, Stage]:
    """Build every stage's config, so that a mistake in the last stage shows before the first has trained."""
    _require_no_secrets(recipe.sections | {"rewards": recipe.rewards, "measures": recipe.measures})
    stages = {name: check_stage(name, recipe) for name in recipe.sections}
    _require_no_secrets({name: stage.values for name, stage in stages.items()})  # the command line's are parsed by now
    for name, stage in stages.items():
        for need in stage.needs:
            fitting = [other for other in stages if other != name and stages[other].kind.makes in need.products]
            if need.stage not in fitting:
                raise UserError(
                    f"`{name}.{need.key}` is {need.stage!r}, but must name another stage that makes a "
                    f"{' or '.join(need.products)}: {', '.join(fitting) or 'there is none'}. A model from elsewhere "
                    "becomes a stage through `from`."
                )
    try:
        TopologicalSorter({name: [need.stage for need in stage.needs] for name, stage in stages.items()}).prepare()
    except CycleError as error:
        raise UserError(f"These stages need each other in a circle: {' -> '.join(error.args[1])}.") from error
    return stages


def _require_no_secrets(sections: dict[str, Any]) -> None:
    """A recipe is saved with its run, also the sections of stages that do not run."""
    for key, value in leaves(sections):
        if not isinstance(value, str):
            continue
        if value and SECRET_ARGUMENT.search(key):
            raise UserError(
                f"`{key}` looks like a secret, and a recipe is saved with its run. Have the function read it from an "
                "environment variable."
            )
        if key.endswith(("base_url", "server_host")) and ("@" in value or "?" in value):
            raise UserError(
                f"`{key}` must be without a password or query, because a recipe is saved with its run. Put a judge's "
                "key in OPENAI_API_KEY, and a vLLM server's password in ~/.netrc."
            )
