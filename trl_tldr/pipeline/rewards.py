"""The rewards that a recipe names in `ppo.rewards`."""

import importlib.util
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from trl_tldr.errors import UserError
from trl_tldr.fingerprints import content_name, model_identity
from trl_tldr.models.weights.loading import load_reward_model, load_tokenizer
from trl_tldr.pipeline.settings import OWN_REWARD, Stage
from trl_tldr.trainers.ppo.rewards import ALWAYS_OFFERED, FunctionReward


def rewards_of(stage: Stage, own_model: Callable[[], Any]) -> list[Any]:
    """As `PPOTrainer` takes them."""
    return [own_model() if entry == OWN_REWARD else _function(entry) or entry for entry in stage.rewards]


def reward_identity(entry: str) -> str:
    if entry == OWN_REWARD:
        return entry
    if (place := _place_of_function(entry)) is None:
        return model_identity(entry)
    module, name = place
    return f"{name} in {content_name([Path(module.__file__)], whole=True) if module.__file__ else module.__name__}"


def check_named_files(stage: Stage, columns: list[str]) -> None:
    """Find an unfit function or model now, and not after the stages before this one. `columns` are the data's own."""
    if stage.name != "ppo" or stage.source:
        return
    config = stage.config
    if config.length_reward_target is not None and stage.rewards:
        raise UserError("`ppo.length_reward_target` makes length the only reward. Leave `ppo.rewards` out.")
    if config.reward_weights and len(config.reward_weights) != max(len(stage.rewards), 1):
        raise UserError(f"`ppo.reward_weights` needs one entry for each of `ppo.rewards`: {', '.join(stage.rewards)}.")
    for entry in (entry for entry in [*stage.rewards, config.guard_reward_model] if entry not in (None, OWN_REWARD)):
        if (function := _function(entry)) is None:
            load_tokenizer(source := os.path.expanduser(entry))
            load_reward_model(source)
            continue
        try:
            FunctionReward(entry, 1.0, function).names_taken([*ALWAYS_OFFERED, "prompt_ids", *columns])
        except UserError as error:
            raise UserError(f"{error} `data.reward_columns` adds columns of your posts.") from error


def _function(entry: str) -> Callable[..., Any] | None:
    if (place := _place_of_function(entry)) is None:
        return None
    module, name = place
    if not callable(function := getattr(module, name, None)):
        raise UserError(f"`ppo.rewards` names `{name}`, but {module.__file__} has no such function.")
    return function


def _place_of_function(entry: str) -> tuple[ModuleType, str] | None:
    """From `file.py:name` or `package.module:name`."""
    source, _, name = entry.rpartition(":")
    if entry.endswith(".py"):
        raise UserError(f"`ppo.rewards` names the file '{entry}'. Add the function, as in '{entry}:my_reward'.")
    if not source or not name.isidentifier():
        return None
    if source.endswith(".py") and not (path := Path(source).expanduser().resolve()).is_file():
        raise UserError(f"`ppo.rewards` names '{source}', and there is no such file in {Path.cwd()}.")
    try:
        is_file = source.endswith(".py")
        return _run_file(path, content_name([path], whole=True)) if is_file else importlib.import_module(source), name
    except Exception as error:  # the user's own code
        raise UserError(f"`ppo.rewards` cannot import '{source}'. {type(error).__name__}: {error}") from error


@cache
def _run_file(path: Path, content: str) -> ModuleType:
    sys.path.append(str(path.parent))  # for the files beside it
    spec: Any = importlib.util.spec_from_file_location(f"trl_tldr_rewards_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
