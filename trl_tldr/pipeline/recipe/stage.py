"""A stage as its recipe states it: its settings, what it needs, and what its result depends on."""

import dataclasses
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar, NamedTuple

from trl_tldr.fingerprints import Fingerprint
from trl_tldr.kinds import Kind, Product
from trl_tldr.pipeline.recipe.fields import field_defaults
from trl_tldr.pipeline.recipe.loading import OF_TURNS, Recipe


class Need(NamedTuple):
    key: str  # of the section, which names the stage
    stage: str
    products: tuple[Product, ...] = ("policy",)


@dataclass(frozen=True)
class StageSpec:
    """`stages/base.py` adds the work that it does."""

    name: str
    recipe: Recipe
    values: dict[str, Any]  # every key that is set, in its field's type
    config: Any = None

    CONFIG: ClassVar[Any]
    KEYS: ClassVar[dict[str, Any]] = {}  # that the stage reads itself, beside the fields of its config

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
        """Those of them whose prompts it makes unfit for validation."""
        return self.datasets

    @property
    def is_pushed(self) -> bool:
        return bool(self.values.get("push_to_hub")) and self.trains

    @property
    def depends_on_micro_batch(self) -> bool:
        """Whether `per_device_train_batch_size` changes its result even at a fixed `global_batch_size`."""
        return getattr(self.config, "loss_average", None) == "micro_batch"

    def reference(self, stages: Mapping[str, "StageSpec"]) -> str:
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


def class_of(kind: str) -> Any:
    """A kind plugs in by its name, so that nothing need list the kinds' modules. This loads torch."""
    return import_module(f"trl_tldr.pipeline.stages.{kind}").STAGE


def stages_without_configs(recipe: Recipe) -> dict[str, Any]:
    """For a saved recipe, whose configs only the machine that trained it may accept."""
    return {name: class_of(keys.get("kind", name))(name, recipe, keys) for name, keys in recipe.sections.items()}


def lineage(stages: Mapping[str, StageSpec], names: Iterable[str]) -> list[str]:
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


def resolved_recipe(recipe: Recipe, stages: Mapping[str, StageSpec]) -> dict[str, Any]:
    """A recipe that extends nothing and gives this same run."""
    top = {name: getattr(recipe, name) for name in ("model", "revision", "output_dir", "seed", "stages")}
    optional = ("rewards", "reward_weights", "measures", *OF_TURNS)
    top |= {name: value for name in optional if (value := getattr(recipe, name))}
    top |= {} if recipe.tool_timeout == Recipe.tool_timeout else {"tool_timeout": recipe.tool_timeout}
    if recipe.lora is not None:
        top |= {"lora": dataclasses.asdict(recipe.lora), "quantization": recipe.quantization}
    sections = {name: dict(stage.values) for name, stage in stages.items()}
    for values in sections.values():
        if values.get("seed") == recipe.seed:  # so that `--seed` on the saved recipe still reaches every stage
            del values["seed"]
    return json.loads(json.dumps(top | {"data": dataclasses.asdict(recipe.data)} | sections))
