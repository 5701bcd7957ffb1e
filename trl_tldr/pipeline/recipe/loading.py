"""A recipe: its files and the command line's overrides, merged. Loads no torch."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from trl_tldr.data import DataConfig
from trl_tldr.data.loading import has_chats
from trl_tldr.errors import UserError, require_above_zero
from trl_tldr.kinds import DEFAULT_START, KINDS, RECIPE_FILE, STANDARD_STAGES, Kind
from trl_tldr.pipeline.recipe.environment import TOOLS, gives_reward, with_own_reward
from trl_tldr.pipeline.recipe.fields import Typed, checked, field_types, require_known
from trl_tldr.pipeline.recipe.files import find_recipe, mapping_layers, nested, read_layers
from trl_tldr.pipeline.recipe.lora import QUANTIZATION, LoraSettings, merged_lora, plain_quantization
from trl_tldr.pipeline.recipe.rewards import ENTRIES, with_functions_named
from trl_tldr.pipeline.recipe.sections import Sections
from trl_tldr.presets import overlay
from trl_tldr.rollouts.activity import TOOL_TIMEOUT

NO_MODEL = "`model` is not set. Name the model that training starts from."
CHAT_RESPONSE_LENGTH = 256  # tokens, where no stage sets one
SAMPLING = {"response_length": int, "stop_token_id": int | None, "stop_token_ids": list[int] | None}
OF_TURNS = ("tools", "environment", "max_turns")
TOP_LEVEL = {
    "model": str | None,
    "revision": str | None,
    "output_dir": str,
    "seed": int,
    "stages": list[str],
    "quantization": QUANTIZATION,
    "rewards": ENTRIES,
    "reward_weights": list[float] | None,
    "measures": ENTRIES,
    "tools": TOOLS,
    "environment": str | None,
    "max_turns": int | None,
    "tool_timeout": float | None,
}


@dataclass(frozen=True)
class Recipe:
    """Everything but the stage sections has been checked. Each kind checks its own."""

    model: str | None
    revision: str | None
    output_dir: str
    seed: int
    stages: list[str]
    data: DataConfig
    sections: dict[str, dict[str, Any]]  # of every stage that it defines, listed in `stages` or not
    lora: LoraSettings | None = None
    quantization: QUANTIZATION = None
    rewards: ENTRIES = None
    reward_weights: list[float] | None = None
    measures: ENTRIES = None
    tools: TOOLS = None
    environment: str | None = None
    max_turns: int | None = None
    tool_timeout: float | None = TOOL_TIMEOUT
    start: str = DEFAULT_START  # of the stages that name none
    functions: Mapping[str, Callable[..., Any]] = field(default_factory=dict)  # those that were given as objects

    def kind_of(self, stage: str) -> Kind:
        return KINDS[self.sections[stage].get("kind", stage)]

    def online_sections(self) -> list[dict[str, Any]]:
        """How long a response is and what ends it, in the online stages that are listed or, if none is, in all."""
        names = [name for name in self.sections if self.kind_of(name).is_online]
        return [
            checked({key: value for key, value in self.sections[name].items() if key in SAMPLING}, SAMPLING, name)
            for name in [name for name in names if name in self.stages] or names
        ]

    @property
    def stop_token_ids(self) -> list[int | None]:
        """Those that the online stages add to the model's own."""
        sections = self.online_sections()
        return [
            token for keys in sections for token in (keys.get("stop_token_id"), *(keys.get("stop_token_ids") or ()))
        ]

    @cached_property
    def response_length(self) -> int | None:
        """That of training, or one that suits chats. None leaves each stage with the paper's."""
        lengths = [keys["response_length"] for keys in self.online_sections() if "response_length" in keys]
        if lengths:
            return max(lengths)
        return CHAT_RESPONSE_LENGTH if has_chats(self.data) else None


def load_recipe(
    recipe: str | os.PathLike[str] | Mapping[str, Any], overrides: Mapping[str, Any] | Sequence[str] = ()
) -> Recipe:
    """Read a shipped recipe, a file or a mapping. Then apply overrides: values by key, or words as in `--a.b 1`."""
    stem, layers = _layers_of(recipe)
    is_saved = isinstance(layers[-1][0], Path) and _is_of_a_run(layers[-1][0])
    saved_environment = layers[-1][1].get("environment") if is_saved else None
    if isinstance(overrides, Mapping):
        layers.append(("the overrides", nested(overrides)))
    else:
        layers.append(("the command line", parse_overrides(overrides or ())))
    functions: dict[str, Callable[..., Any]] = {}
    top: dict[str, Any] = {
        "model": None,
        "seed": 44413,
        "stages": [*STANDARD_STAGES],
        "lora": None,
        "quantization": None,
    }
    sections = Sections([*TOP_LEVEL, "lora"])
    for origin, layer in layers:
        try:
            layer = with_functions_named(layer, functions)
            top = _with_lora(layer, top, sections)
            sections.apply(layer)
            top = overlay(top, {name: layer[name] for name in TOP_LEVEL if name in layer})
        except UserError as error:
            raise UserError(f"In {origin}: {error}") from error
    lora = top.pop("lora")
    top = checked({"revision": None, "output_dir": f"runs/{stem}"} | top, TOP_LEVEL)
    names = ", ".join(sections.kinds)
    require_known(top["stages"], sections.kinds, "stages: ", f" The stages are {names}. A new one needs a `kind`.")
    if not top["stages"]:
        raise UserError(f"`stages` is empty. Choose from {names}.")
    if not 0 <= top["seed"] < 2**32:
        raise UserError(f"`seed` is {top['seed']}, but must be from 0 to {2**32 - 1}.")
    top["model"] = top["model"] and os.path.expanduser(top["model"])
    top["stages"] = list(dict.fromkeys(top["stages"]))
    data = DataConfig(**checked(_with_listed_files(sections.keys["data"]), field_types(DataConfig), "data"))
    has_lora = lora is not None or top["quantization"] is not None  # quantised weights train only through an adapter
    if top.get("reward_weights") and len(top["reward_weights"]) != len(top.get("rewards") or ()):
        raise UserError("`reward_weights` needs one entry for each of the top-level `rewards`.")
    if top["model"] is not None:
        top["start"] = sections.settle_start(top["stages"], Path(top["output_dir"]).expanduser())
    finished = sections.finished()
    _check_turns(top, finished)
    # A run's own recipe lists the environment among its rewards already, and opening it runs none of the user's code.
    if top.get("environment") != saved_environment:
        if saved_environment in (top.get("rewards") or ()):
            raise UserError(
                f"The run's environment, {saved_environment}, is also among its `rewards`. To change it, give "
                "`rewards` too, or start from the recipe that made the run."
            )
        if top.get("environment") and gives_reward(top["environment"], functions):
            top, finished = with_own_reward(top, finished)
    return Recipe(
        **top,
        functions=functions,
        data=data,
        sections=finished,
        lora=LoraSettings(**lora or {}) if has_lora else None,
    )


def _check_turns(top: dict[str, Any], sections: dict[str, dict[str, Any]]) -> None:
    has_turns = top.get("environment") or any(keys.get("tools") for keys in (top, *sections.values()))
    for key in ("max_turns", "tool_timeout"):
        require_above_zero(key, top.get(key))
        if top.get(key) is not None and not has_turns:
            raise UserError(f"`{key}` has no effect without `tools` or an `environment`. Set it to null.")


def _layers_of(recipe: str | os.PathLike[str] | Mapping[str, Any]) -> tuple[str, list[tuple[Any, dict[str, Any]]]]:
    """The name that its run gets by default, and its layers."""
    if isinstance(recipe, Mapping):
        return Path(str(recipe.get("extends") or "recipe")).stem, mapping_layers(recipe)
    if not isinstance(recipe, str | os.PathLike):
        raise UserError(f"A recipe is a shipped one's name, a file or a mapping, not {recipe!r:.80}.")
    path = find_recipe(os.fspath(recipe))
    layers = read_layers(path)
    if _is_of_a_run(path):  # wherever that is by now
        layers[-1][1]["output_dir"] = os.path.relpath(path.parent)
    return path.stem, layers


def _is_of_a_run(path: Path) -> bool:
    return path.name == RECIPE_FILE and any(path.parent.glob("*/stage.json"))


def parse_overrides(arguments: Sequence[str]) -> dict[str, Any]:
    """`--a.b 1`, `--a.b=1` or a bare `--a.flag`, as a nested mapping."""
    overrides: dict[str, Any] = {}
    pending = list(arguments)
    while pending:
        argument = pending.pop(0)
        if not argument.startswith("--"):
            raise UserError(f"Unexpected '{argument}'. Overrides look like `--ppo.kl_coef 0.1` or `--stages sft,dpo`.")
        key, equals, value = argument[2:].partition("=")
        if not equals:
            value = pending.pop(0) if pending and not pending[0].startswith("--") else "true"
        *parents, name = key.replace("-", "_").split(".")
        if key == "lora" and value.lower() == "true":  # LoRA is on, with whatever parts are set before or after
            overrides["lora"] = overrides["lora"] if isinstance(overrides.get("lora"), dict) else {}
            continue
        place = overrides
        for parent in parents:
            if not isinstance(place := place.setdefault(parent, {}), dict):
                raise UserError(f"`--{key}` sets a part of `{parent}`, which is also set as a whole.")
        if isinstance(place.get(name), dict) and place[name]:
            raise UserError(f"`--{key}` is set as a whole after its part `{next(iter(place[name]))}`. Give only one.")
        place[name] = Typed(value)
    return overrides


def _with_listed_files(data: dict[str, Any]) -> dict[str, Any]:
    """On the command line, commas separate several sources, unless they are in a file's name."""
    given = data.get("comparisons")
    is_list = isinstance(given, Typed) and "," in given and given[0] != "[" and not os.path.exists(given)
    return data | {"comparisons": [name.strip() for name in str(given).split(",")]} if is_list else data


def _with_lora(layer: dict[str, Any], top: dict[str, Any], sections: Sections) -> dict[str, Any]:
    if "quantization" in layer:
        layer["quantization"] = plain_quantization(layer["quantization"])
    if "lora" in layer:
        top = top | {"lora": merged_lora(top["lora"], layer["lora"])}
        if top["lora"] is None:
            if layer.get("quantization") and layer["lora"] is not None:
                raise UserError(
                    "`lora` is off, but quantised weights train only through an adapter. Drop one of the two."
                )
            top["quantization"] = None
    if layer.get("quantization") or ("lora" in layer and top["lora"] is not None):
        for keys in sections.keys.values():
            keys.pop("offload_frozen_models", None)  # inherited, and of no use with one backbone
    return top
