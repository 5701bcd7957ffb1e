"""Every key of a recipe with its default and meaning, read from the config classes."""

import dataclasses
import inspect
import json
import re
from typing import Any, Literal, NamedTuple, get_args, get_origin

from trl_tldr.data import DataConfig
from trl_tldr.kinds import KINDS
from trl_tldr.pipeline.recipe.fields import field_defaults, field_types
from trl_tldr.pipeline.recipe.lora import LoraSettings
from trl_tldr.pipeline.recipe.stage import class_of
from trl_tldr.pipeline.stages.trained import NOT_IN_RECIPES, STAGE_DEFAULTS

TOP_LEVEL = {
    "extends": "A shipped recipe, or a path from this file, whose keys this one changes.",
    "model": "The folder or Hub id that training starts from.",
    "revision": "Of `model`.",
    "output_dir": "The run folder. By default, `runs/` and the recipe's name.",
    "seed": "For every stage. By default 44413.",
    "stages": "Those to run, in order. By default `sft`, `reward`, `ppo`, `dpo` and `eval`.",
    "rewards": "Reward stages, models, classifiers, functions or judges, if a stage names none. By default `reward`.",
    "reward_weights": "One for each of `rewards`. By default 1.",
    "measures": "Entries like those of `rewards`, which only the evaluation reads. Each may say `better: lower`.",
    "tools": "Functions that a policy may call, each as `file.py:name`.",
    "environment": "A class, as `file.py:Name`, of which each episode gets an instance.",
    "max_turns": "With `tools` or an `environment`, the most turns that a policy takes.",
    "tool_timeout": "Seconds after which a tool or a `get_reply` is given up on. By default 60, and null is never.",
    "lora": "True, or a section of keys, to train adapters. Null turns LoRA and quantisation off.",
    "quantization": "`8bit` or `4bit`, for the frozen weights. It turns LoRA on.",
    "trainer": "A section whose keys go to every stage that trains.",
}
# Those that a stage reads itself, beside the fields of its config.
OF_STAGES = {
    "from": "Use this folder or Hub id, and train nothing.",
    "revision": "Of `from`.",
    "start": "The stage whose model this one begins from.",
    "max_train_rows": "Use a seeded random subset of the training rows, drawn prompt by prompt.",
    "max_eval_rows": "The same for the validation rows.",
    "max_center_rows": "The same for the responses on which it is centred. By default `max_train_rows`.",
    "keep_checkpoints": "Keep the `checkpoint-N` folders once the stage has finished.",
    "choose_on": "Where `load_best_model_at_end` finds its rows. By default `train`, of which it holds some out.",
    "labels": "The label stages whose pairs it also trains on. By default those before it, but for SFT none.",
    "revise": "A function that edits each response. A pair is then the revision and the response.",
    "demonstrate": "A function that writes the response to a row of `data.prompts`, in place of `data.completions`.",
    "tools": "In place of the recipe's, also for the stages that start from this one. Null is none.",
    "reference": "The stage whose policy KL is measured against.",
    "rewards": "In place of the recipe's.",
    "reward_weights": "One for each of `rewards`.",
}
SECTIONS = ("top", "data", "lora", *(name for name in KINDS if name != "original"))
_ARGUMENT = re.compile(r"^    (\w+): (.*(?:\n        .*)*)", re.M)


class Key(NamedTuple):
    name: str
    default: str  # in a recipe
    meaning: str
    in_python: str = ""  # the config's own default, where that is another


def keys_of(section: str, with_inherited: bool = False) -> list[Key]:
    """`with_inherited` adds the fields that a config has from TRL and transformers."""
    if section == "top":
        return [Key(name, "", meaning) for name, meaning in TOP_LEVEL.items()]
    if section in ("data", "lora"):
        return _fields(DataConfig if section == "data" else LoraSettings, {}, False)
    stage = class_of(section)
    preset = stage.CONFIG.PAPER | STAGE_DEFAULTS | stage.DEFAULTS if KINDS[section].trains else {}
    own = [name for name in stage.KEYS if name not in field_types(stage.CONFIG)]
    return [Key(name, "", OF_STAGES[name]) for name in own] + _fields(stage.CONFIG, preset, with_inherited)


def _fields(config: Any, preset: dict[str, Any], with_inherited: bool) -> list[Key]:
    own = [base for base in config.__mro__ if base.__module__.startswith("trl_tldr")]
    declared = {name for base in own for name in inspect.get_annotations(base)}
    meanings = {name: text for base in own[::-1] for name, text in _arguments(base).items()}
    defaults, types, keys = field_defaults(config), field_types(config), []
    for spec in dataclasses.fields(config):
        if spec.name in types and (with_inherited or spec.name in declared) and spec.name not in NOT_IN_RECIPES:
            meaning = meanings.get(spec.name) or spec.metadata["help"].replace("%%", "%")
            if get_origin(types[spec.name]) is Literal and spec.name in declared:
                meaning += f" One of {', '.join(f'`{word}`' for word in get_args(types[spec.name]) if word)}."
            usual, here = (_spelled(value) for value in (defaults[spec.name], (defaults | preset)[spec.name]))
            name = spec.name.replace("gradient_checkpointing", "activation_checkpointing")
            keys.append(Key(name, here, " ".join(meaning.split()), "" if usual == here else usual))
    return sorted({key.name: key for key in keys[::-1] if key.meaning[:10] != "Deprecated"}.values())


def _arguments(config: type) -> dict[str, str]:
    return dict(_ARGUMENT.findall(inspect.cleandoc(config.__doc__ or "")))


def _spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)
