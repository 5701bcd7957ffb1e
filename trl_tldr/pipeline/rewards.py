"""The rewards that a recipe names in `ppo.rewards`."""

import importlib.util
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from trl_tldr.errors import UserError
from trl_tldr.fingerprints import content_name, model_identity
from trl_tldr.models.loading import load_tokenizer
from trl_tldr.pipeline.settings import OWN_REWARD, Stage


def rewards_of(stage: Stage, own_model: Callable[[], Any]) -> list[Any]:
    """As `PPOTrainer` takes them."""
    return [own_model() if entry == OWN_REWARD else _function(entry) or entry for entry in stage.rewards]


def reward_identity(entry: str) -> str:
    if entry == OWN_REWARD:
        return entry
    place = _place_of_function(entry)
    return model_identity(entry) if place is None else f"{place[1]} in {content_name([place[0]], whole=True)}"


def check_named_files(stage: Stage) -> None:
    """Find a missing function or model now, and not after the stages before this one."""
    if stage.name != "ppo" or stage.source:
        return
    config = stage.config
    if config.length_reward_target is not None and stage.rewards:
        raise UserError("`ppo.length_reward_target` makes length the only reward. Leave `ppo.rewards` out.")
    if config.reward_weights and len(config.reward_weights) != max(len(stage.rewards), 1):
        raise UserError(f"`ppo.reward_weights` needs one entry for each of `ppo.rewards`: {', '.join(stage.rewards)}.")
    for entry in filter(None, [*stage.rewards, config.guard_reward_model]):
        if entry != OWN_REWARD and _function(entry) is None:
            load_tokenizer(str(Path(entry).expanduser()))


def _place_of_function(entry: str) -> tuple[Path, str] | None:
    file, _, name = entry.rpartition(":")
    if entry.endswith(".py"):
        raise UserError(f"`ppo.rewards` names the file '{entry}'. Add the function, as in '{entry}:my_reward'.")
    if not file.endswith(".py"):
        return None
    if not (path := Path(file).expanduser()).is_file():
        raise UserError(f"`ppo.rewards` names '{file}', and there is no such file in {Path.cwd()}.")
    return path.resolve(), name


def _function(entry: str) -> Callable[..., Any] | None:
    if (place := _place_of_function(entry)) is None:
        return None
    path, name = place
    if not callable(function := getattr(_module(path, content_name([path], whole=True)), name, None)):
        raise UserError(f"`ppo.rewards` names `{name}`, but {path} has no such function.")
    return function


@cache
def _module(path: Path, content: str) -> ModuleType:
    spec: Any = importlib.util.spec_from_file_location(f"trl_tldr_rewards_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
