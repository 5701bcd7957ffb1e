"""A recipe: its files and the command line's overrides, merged. Loads no torch."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trl_tldr.data import DataConfig
from trl_tldr.errors import UserError
from trl_tldr.pipeline.documents import find_recipe, read_layers
from trl_tldr.pipeline.fields import Typed, checked, field_types, require_known
from trl_tldr.pipeline.lora import QUANTIZATION, LoraSettings, merged_lora, plain_quantization
from trl_tldr.presets import overlay

RECIPE_FILE = "recipe.yaml"  # in a run folder
TRAINING_STAGES = ("sft", "reward", "ppo", "dpo")
STAGES = (*TRAINING_STAGES, "eval")
SECTIONS = ("data", *STAGES)
NO_MODEL = "`model` is not set. Name the base model that SFT starts from."
EVERY_TRAINER = "trainer"  # a section whose keys go to all four training stages
TOP_LEVEL = {
    "model": str | None,
    "revision": str | None,
    "output_dir": str,
    "seed": int,
    "stages": list[str],
    "quantization": QUANTIZATION,
}


@dataclass(frozen=True)
class Recipe:
    """Everything but the stage sections has been checked. `settings.py` checks those."""

    model: str | None
    revision: str | None
    output_dir: str
    seed: int
    stages: list[str]
    data: DataConfig
    sections: dict[str, dict[str, Any]]
    lora: LoraSettings | None = None
    quantization: QUANTIZATION = None


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """Read a shipped recipe or a file, then apply `--key value` and `--section.key value` overrides."""
    path = find_recipe(name)
    top: dict[str, Any] = {"model": None, "seed": 44413, "stages": list(STAGES), "lora": None, "quantization": None}
    sections: dict[str, dict[str, Any]] = {section: {} for section in SECTIONS}
    layers = read_layers(path)
    if path.name == RECIPE_FILE and any(path.parent.glob("*/stage.json")):  # a run's own, wherever that is by now
        layers[-1][1]["output_dir"] = os.path.relpath(path.parent)
    for origin, layer in [*layers, ("the command line", parse_overrides(overrides))]:
        try:
            top = _apply(layer, top, sections)
        except UserError as error:
            raise UserError(f"In {origin}: {error}") from error
    lora = top.pop("lora")
    top = checked({"revision": None, "output_dir": f"runs/{path.stem}"} | top, TOP_LEVEL)
    require_known(top["stages"], STAGES, "stages: ", f" The stages are {', '.join(STAGES)}.")
    if not top["stages"]:
        raise UserError(f"`stages` is empty. Choose from {', '.join(STAGES)}.")
    if not 0 <= top["seed"] < 2**32:
        raise UserError(f"`seed` is {top['seed']}, but must be from 0 to {2**32 - 1}.")
    top["model"] = top["model"] and os.path.expanduser(top["model"])
    top["stages"] = [stage for stage in STAGES if stage in top["stages"]]
    data = DataConfig(**checked(sections.pop("data"), field_types(DataConfig), "data"))
    has_lora = lora is not None or top["quantization"] is not None  # quantised weights train only through an adapter
    return Recipe(**top, data=data, sections=sections, lora=LoraSettings(**lora or {}) if has_lora else None)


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


def _apply(layer: dict[str, Any], top: dict[str, Any], sections: dict[str, dict[str, Any]]) -> dict[str, Any]:
    top = _with_lora(layer, top, sections)
    hint = " A stage's setting goes in its section, as in `sft.learning_rate`; `trainer` sets it for all four."
    require_known(layer, [*TOP_LEVEL, "lora", *SECTIONS, EVERY_TRAINER], hint=hint)
    for name in (EVERY_TRAINER, *SECTIONS):
        values = layer.get(name) or {}
        if not isinstance(values, dict):
            raise UserError(f"`{name}` is a section of keys, not {values!r}. Write `{name}.KEY`, or indent its keys.")
        for section in TRAINING_STAGES if name == EVERY_TRAINER else (name,):
            sections[section] = overlay(sections[section], _with_parts_kept(sections[section], values))
    return overlay(top, {name: layer[name] for name in TOP_LEVEL if name in layer})


def _with_lora(layer: dict[str, Any], top: dict[str, Any], sections: dict[str, dict[str, Any]]) -> dict[str, Any]:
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
        sections["ppo"].pop("offload_frozen_models", None)  # inherited, and of no use with one backbone
    return top


def _with_parts_kept(earlier: dict[str, Any], later: dict[str, Any]) -> dict[str, Any]:
    """Changing one entry of a mapping, such as `data.columns`, keeps the others."""
    both = [name for name in later if later[name] and all(isinstance(d.get(name), dict) for d in (earlier, later))]
    return later | {name: earlier[name] | later[name] for name in both}
