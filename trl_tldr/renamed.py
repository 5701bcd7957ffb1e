"""The names that four keys have in the recipes and records that 0.2.0 stored."""

from collections.abc import Mapping
from typing import Any

from trl_tldr.errors import UserError

RENAMED = {
    "summaries": "completions",
    "max_summary_length": "max_completion_length",
    "pool_posts": "pool_prompts",
    "shown_posts": "shown_prompts",
}


def with_current_names(keys: Mapping[Any, Any]) -> dict[Any, Any]:
    """For a section of a recipe, or for a stage's saved settings, whose keys start with their section."""
    current = {}
    for key, value in keys.items():
        section, dot, name = str(key).rpartition(".")
        new = section + dot + RENAMED[name] if name in RENAMED and "." not in section else key
        if new != key and new in keys:
            raise UserError(f"`{key}` is the earlier name of `{new}`, and both are set. Keep only `{new}`.")
        current[new] = value
    return current
