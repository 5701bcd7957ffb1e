"""A recipe's `tools` and `environment`: the user's code that they name, and the environment's own reward."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from trl_tldr.errors import UserError
from trl_tldr.kinds import DEFAULT_REWARD
from trl_tldr.pipeline.recipe.fields import checked
from trl_tldr.pipeline.recipe.rewards import ENTRIES, GIVEN, RewardEntry
from trl_tldr.rewards.given import GivenFunction
from trl_tldr.rewards.named import NamedFunction, named_function

Functions = Mapping[str, Callable[..., Any]]  # those that were given as objects
Code = NamedFunction | GivenFunction
Keys = dict[str, Any]

TOOLS = list[str] | None
WEIGHTS = {"reward_weights": list[float] | None}


def given_function(source: str, subject: str, functions: Functions) -> GivenFunction | None:
    """None unless it was passed as an object."""
    if source in functions:
        return GivenFunction(source, functions[source])
    if source.startswith(GIVEN):
        raise UserError(
            f"{subject} is a function that was passed to `trl_tldr.run`. Go on from Python, and pass it again."
        )
    return None


def code_named(source: str, key: str, functions: Functions) -> Code:
    """`source` is the value of the recipe's `key`."""
    if (code := given_function(source, f"`{key}`", functions) or named_function(source, key)) is None:
        raise UserError(f"`{key}` has {source!r}, but must name code by its file or module, as in 'file.py:name'.")
    return code


def with_own_reward(top: Keys, sections: dict[str, Keys]) -> tuple[Keys, dict[str, Keys]]:
    """The environment joins every list of `rewards` that lacks it, with a weight of 1."""
    source = top["environment"]

    def joined(keys: Keys, section: str, listed: list[Any]) -> Keys:
        if source in (RewardEntry.read(entry).source for entry in listed):
            return keys
        weights = checked({"reward_weights": keys.get("reward_weights")}, WEIGHTS, section)["reward_weights"]
        keys = keys | ({"reward_weights": [*weights, 1.0]} if weights else {})
        return keys | ({"rewards": [*listed, source]} if keys.get("rewards") or not section else {})

    has_reward_stage = DEFAULT_REWARD in top["stages"] or sections[DEFAULT_REWARD].get("from")
    inherited = top.get("rewards") or ([DEFAULT_REWARD] if has_reward_stage else [])
    changed = {}
    for name, keys in sections.items():
        own = checked({"rewards": keys.get("rewards")}, {"rewards": ENTRIES}, name)["rewards"]
        changed[name] = joined(keys, name, own or inherited)
    return joined(top, "", inherited), changed


def gives_reward(source: str, functions: Functions) -> bool:
    code = code_named(source, "environment", functions)
    with code.scope():
        return hasattr(code.function if inspect.isclass(code.function) else code.function(), "get_reward")
