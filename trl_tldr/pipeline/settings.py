"""Each stage's checked settings."""

import dataclasses
import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from trl_tldr.errors import UserError, require_above_zero
from trl_tldr.evaluation.config import EvalConfig
from trl_tldr.models.devices import has_triton
from trl_tldr.pipeline.fields import checked, field_defaults, field_types
from trl_tldr.pipeline.preflight import preflight
from trl_tldr.pipeline.recipe import STAGES, Recipe
from trl_tldr.presets import overlay
from trl_tldr.trainers.dpo import DPOConfig
from trl_tldr.trainers.passes import why_layers_cannot_compile
from trl_tldr.trainers.ppo import PPOConfig
from trl_tldr.trainers.reward import RewardConfig
from trl_tldr.trainers.sft import SFTConfig

CONFIGS: dict[str, Any] = {"sft": SFTConfig, "reward": RewardConfig, "ppo": PPOConfig, "dpo": DPOConfig}
NEEDS = {"sft": (), "reward": ("sft",), "ppo": ("sft", "reward"), "dpo": ("sft",), "eval": ()}

# Keys of a stage's section that the pipeline reads, beside the fields of the stage's config.
STAGE_KEYS = {
    "from": str | None,
    "revision": str | None,
    "max_train_rows": int | None,
    "max_eval_rows": int | None,
    "keep_checkpoints": bool,
}
# A stage starts from the paper's settings, except for these.
STAGE_DEFAULTS: dict[str, Any] = {"bf16": False, "max_length": None, "save_steps": 0.1, "save_total_limit": 2}
STAGE_DEFAULTS |= {"guard": "warn", "record_margins": True}
OWN_REWARD = "reward"  # in `ppo.rewards`, the run's own reward model

# Off unless asked for, and of no effect on a model that `from` names.
CONTROLS = (
    *("length_penalty_limit", "reward_scaling", "omit_longer_than", "kl_target", "length_reward_target", "odin"),
    *("balance_lengths", "max_confidence", "min_confidence", "random_pair_share", "length_regularization"),
)

# Config fields that a recipe cannot set, each with what to do instead.
NOT_IN_RECIPES = {
    "output_dir": "set the top-level `output_dir`",
    "hub_token": "a recipe is saved with its run; set the HF_TOKEN environment variable",
    "resume_from_checkpoint": "a stage resumes by itself",
    "pad_token": "set `dedicated_pad_token`",
    "sft_model_path": "set `sft.from`",
    "reward_model_path": "set `reward.from`",
    **dict.fromkeys(("model_init_kwargs", "trust_remote_code"), "use the trainers from Python"),
    **dict.fromkeys(("do_train", "do_eval", "do_predict"), "set `stages`"),
    **dict.fromkeys(("chat_template_path", "dataset_text_field", "dataset_kwargs", "eos_token"), "use `data`"),
    **dict.fromkeys(("batch_size", "local_batch_size", "micro_batch_size", "world_size"), "set `global_batch_size`"),
    **dict.fromkeys(("mini_batch_size", "local_mini_batch_size"), "set `num_mini_batches`"),
    "num_total_batches": "set `total_episodes` or `max_steps`",
}


@dataclass(frozen=True)
class Stage:
    name: str
    values: dict[str, Any]  # every key that is set, in its field's type
    config: Any

    @property
    def source(self) -> str | None:
        """The model that `from` names, in place of training one."""
        source = self.values.get("from")
        return source and os.path.expanduser(source)

    @property
    def rewards(self) -> list[str]:
        return _rewards_in(self.values)

    @property
    def needs(self) -> tuple[str, ...]:
        return needs_of(self.name, self.values)

    @property
    def repository(self) -> str | None:
        """Where the recipe asks for the trained model to be pushed. `Trainer`'s default is its folder's name."""
        is_asked = self.values.get("push_to_hub") and not self.source
        return (self.values.get("hub_model_id") or self.name) if is_asked else None

    @property
    def datasets(self) -> tuple[str, ...]:
        """The `data` sources that training reads."""
        if self.name == "reward":
            centring = ("summaries",) if self.config.center_rewards else ()
            return centring if self.source else ("comparisons", *centring)
        return () if self.source or self.name == "eval" else ("comparisons" if self.name == "dpo" else "summaries",)


def needs_of(name: str, values: dict[str, Any]) -> tuple[str, ...]:
    """The stages whose models this one starts from."""
    return ("sft",) if name == "ppo" and OWN_REWARD not in _rewards_in(values) else NEEDS[name]


def _rewards_in(values: dict[str, Any]) -> list[str]:
    """What PPO trains on: the run's reward model, other models, and functions as `file.py:name`."""
    return values.get("rewards") or ([] if values.get("length_reward_target") else [OWN_REWARD])


def check_stages(recipe: Recipe) -> dict[str, Stage]:
    """Build every stage's config, so that a mistake in the last stage shows before the first has trained."""
    return {name: check_stage(name, recipe) for name in STAGES}


def trained_configs(stages: dict[str, Stage], names: Iterable[str]) -> dict[str, Any]:
    """The configs of those of these stages that train a model."""
    return {name: stages[name].config for name in names if name != "eval" and not stages[name].source}


def check_stage(name: str, recipe: Recipe) -> Stage:
    section = recipe.sections[name]
    if name == "eval":
        values = checked(section, field_types(EvalConfig), name)
        return Stage(name, values, _built(name, EvalConfig, values))

    types = field_types(CONFIGS[name]) | STAGE_KEYS | {"bf16": bool | Literal["auto"] | None}
    types |= {"torch_compile": bool | Literal["auto"]}
    types |= {"rewards": list[str] | None} if name == "ppo" else {}
    for key in section.keys() & types.keys() & NOT_IN_RECIPES.keys():
        raise UserError(f"A recipe cannot set `{name}.{key}`: {NOT_IN_RECIPES[key]}.")
    defaults = CONFIGS[name].PAPER | {key: value for key, value in STAGE_DEFAULTS.items() if key in types}
    values = overlay(defaults | {"seed": recipe.seed}, checked(section, types, name))
    for key in ("max_train_rows", "max_eval_rows"):
        require_above_zero(f"{name}.{key}", values.get(key))
    if values.get("revision") and not values.get("from"):
        raise UserError(f"`{name}.revision` picks a revision of `{name}.from`, which is not set.")
    for key in (key for key in CONTROLS if key in values and values.get("from")):
        if values[key] != field_defaults(CONFIGS[name])[key]:
            raise UserError(f"`{name}.{key}` acts in training, which `{name}.from` skips. Set only one of the two.")

    fields = {key: value for key, value in values.items() if key not in (*STAGE_KEYS, "rewards")}
    fields["bf16"] = None if fields["bf16"] == "auto" else fields["bf16"]
    compiles_if_it_can = fields.get("torch_compile") == "auto" and fields.pop("torch_compile")
    if (
        "gradient_checkpointing" in fields and "activation_checkpointing" in types
    ):  # its newer name, which does not warn
        fields["activation_checkpointing"] = fields.pop("gradient_checkpointing")
    if fields.get("hub_strategy", "end") == "end":  # the run pushes when it ends, and only what is fit to publish
        fields["push_to_hub"] = False
    config = _built(name, CONFIGS[name], fields | {"output_dir": str(Path(recipe.output_dir).expanduser() / name)})
    if compiles_if_it_can and has_triton(config.device) and not why_layers_cannot_compile(config):
        config.torch_compile, config.torch_compile_backend = True, config.torch_compile_backend or "inductor"
    _built(name, preflight, {"stage": name, "config": config})
    return Stage(name, values, config)


def _built(name: str, build: Any, fields: dict[str, Any]) -> Any:
    try:
        return build(**fields)
    except (ValueError, TypeError, ImportError) as error:
        raise UserError(f"In `{name}`: {error}") from error


def resolved_recipe(recipe: Recipe, stages: dict[str, Stage]) -> dict[str, Any]:
    """A recipe that extends nothing and gives this same run."""
    top = {name: getattr(recipe, name) for name in ("model", "revision", "output_dir", "seed", "stages")}
    if recipe.lora is not None:
        top |= {"lora": dataclasses.asdict(recipe.lora), "quantization": recipe.quantization}
    sections = {name: dict(stage.values) for name, stage in stages.items()}
    for values in sections.values():
        if values.get("seed") == recipe.seed:  # so that `--seed` on the saved recipe still reaches every stage
            del values["seed"]
    return json.loads(json.dumps(top | {"data": dataclasses.asdict(recipe.data)} | sections))
