"""What every kind of stage has, and building a recipe's stages."""

import dataclasses
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from trl_tldr.errors import UserError
from trl_tldr.fingerprints import Fingerprint
from trl_tldr.kinds import Kind, Product
from trl_tldr.pipeline.recipe.fields import checked, field_defaults, field_types
from trl_tldr.pipeline.recipe.loading import Recipe

if TYPE_CHECKING:
    from trl_tldr.evaluation.config import SamplingConfig
    from trl_tldr.evaluation.generation import Answers
    from trl_tldr.pipeline.planning.work import Costs, Hardware, Workload
    from trl_tldr.pipeline.running.context import Context
    from trl_tldr.rewards.episodes import Episodes
    from trl_tldr.runs.folder import RunFolder

Figures = dict[str, Any]


class Need(NamedTuple):
    key: str  # of the section, which names the stage
    stage: str
    products: tuple[Product, ...] = ("policy",)


@dataclass(frozen=True)
class Stage:
    """A subclass names its config, and overrides `run` and whatever else differs from the defaults here."""

    name: str
    recipe: Recipe
    values: dict[str, Any]  # every key that is set, in its field's type
    config: Any = None

    CONFIG: ClassVar[Any]
    KEYS: ClassVar[dict[str, Any]] = {}  # that the stage reads itself, beside the fields of its config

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

    @property
    def kind(self) -> Kind:
        return self.recipe.kind_of(self.name)

    @property
    def kind_name(self) -> str:
        return self.values.get("kind", self.name)

    @property
    def evaluates(self) -> bool:
        return self.kind.makes == "figures"

    @property
    def source(self) -> str | None:
        """The model that `from` names, in place of training one."""
        source = self.values.get("from")
        return source and os.path.expanduser(source)

    @property
    def revision(self) -> str | None:
        return self.values.get("revision")

    @property
    def trains(self) -> bool:
        return self.kind.trains and not self.source

    @property
    def start(self) -> str:
        return self.values.get("start") or self.recipe.start

    @property
    def needs(self) -> list[Need]:
        """The stages whose results it reads."""
        return []

    @property
    def datasets(self) -> tuple[str, ...]:
        """The `data` sources whose training split it reads."""
        return ()

    @property
    def learns_from(self) -> tuple[str, ...]:
        """Those of them whose posts it makes unfit for validation."""
        return self.datasets

    @property
    def is_pushed(self) -> bool:
        return bool(self.values.get("push_to_hub")) and self.trains

    def reference(self, stages: dict[str, "Stage"]) -> str:
        """The policy that this one was held close to, and so the KL reference of a further round."""
        return self.name

    def defaults(self) -> dict[str, Any]:
        return field_defaults(self.CONFIG)

    def identities(self) -> dict[str, Any]:
        """What else its result depends on, by recipe key. Files go by their content."""
        return {}

    def inputs(self) -> dict[str, Fingerprint]:
        """Of the files and servers that its keys name, by recipe key. Those of its `needs` are added for it."""
        return {}

    def has_new_input(self, folder: "RunFolder") -> bool:
        """Whether it has more to go on than when it finished, such as further votes."""
        return False

    def shortfall(self, figures: Figures) -> str | None:
        """Why the command should fail, though the stage has finished with these figures."""
        return None

    def check(self, context: "Context") -> None:
        """Find whatever would stop it, and read its data, before any stage has run."""
        for name in (need.stage for need in self.needs if need.key != "rewards" and context.stages[need.stage].source):
            context.require_runs_tokens(name)

    def longest_text(self, context: "Context") -> int:
        """The most tokens that a prompt with its response can have in training."""
        return 0

    def run(self, context: "Context") -> Figures:
        raise NotImplementedError

    def answer(self, context: "Context", posts: Any, config: "SamplingConfig", baseline: Any) -> "Answers":
        """A policy's response to each post, and its KL to the `baseline` model if there is one."""
        return context.answers(context.policy(self.name), posts, config, baseline, self.name)

    def rewards_for(self, context: "Context", pairs: "Episodes", cap: int | None) -> list[float] | None:
        """Its reward for each response, if its kind is a `predictor` and the run has the models for it."""
        return None

    def demand(self, hardware: "Hardware") -> "Workload | None":
        """What it holds on a device. None leaves it out of the plan."""
        return None

    def operations(self, costs: "Costs", hardware: "Hardware") -> float:
        """Floating-point operations in the linear layers, over all devices, on data like the paper's."""
        raise NotImplementedError


def class_of(name: str, recipe: Recipe) -> type[Stage]:
    return import_module(f"trl_tldr.pipeline.stages.{recipe.sections[name].get('kind', name)}").STAGE


def check_stage(name: str, recipe: Recipe) -> Stage:
    try:
        return class_of(name, recipe).build(name, recipe)
    except (ValueError, TypeError, ImportError) as error:
        if f"`{name}." in str(error):  # it names the stage already
            raise
        raise UserError(f"In `{name}`: {error}") from error


def check_stages(recipe: Recipe) -> dict[str, Stage]:
    """Build every stage's config, so that a mistake in the last stage shows before the first has trained."""
    _require_plain_addresses(recipe.sections | {"rewards": recipe.rewards})
    stages = {name: check_stage(name, recipe) for name in recipe.sections}
    for name, need in ((name, need) for name, stage in stages.items() for need in stage.needs):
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


def _require_plain_addresses(keys: Any, path: str = "") -> None:
    """A recipe is saved with its run, also the sections of stages that do not run."""
    if isinstance(keys, dict):
        for key, value in keys.items():
            _require_plain_addresses(value, f"{path}.{key}" if path else key)
    elif isinstance(keys, list):
        for value in keys:
            _require_plain_addresses(value, path)
    elif isinstance(keys, str) and path.endswith(("base_url", "server_host")) and ("@" in keys or "?" in keys):
        raise UserError(
            f"`{path}` must be without a password or query, because a recipe is saved with its run. Put a judge's key "
            "in OPENAI_API_KEY, and a vLLM server's password in ~/.netrc."
        )


def lineage(stages: dict[str, Stage], names: Iterable[str]) -> list[str]:
    """These stages and all that they build on, each after what it needs."""
    ordered: dict[str, None] = {}

    def add(name: str) -> None:
        if name not in ordered:
            for need in stages[name].needs:
                add(need.stage)
            ordered[name] = None

    for name in names:
        add(name)
    return list(ordered)


def resolved_recipe(recipe: Recipe, stages: dict[str, Stage]) -> dict[str, Any]:
    """A recipe that extends nothing and gives this same run."""
    top = {name: getattr(recipe, name) for name in ("model", "revision", "output_dir", "seed", "stages")}
    top |= {name: value for name in ("rewards", "reward_weights") if (value := getattr(recipe, name))}
    if recipe.lora is not None:
        top |= {"lora": dataclasses.asdict(recipe.lora), "quantization": recipe.quantization}
    sections = {name: dict(stage.values) for name, stage in stages.items()}
    for values in sections.values():
        if values.get("seed") == recipe.seed:  # so that `--seed` on the saved recipe still reaches every stage
            del values["seed"]
    return json.loads(json.dumps(top | {"data": dataclasses.asdict(recipe.data)} | sections))
