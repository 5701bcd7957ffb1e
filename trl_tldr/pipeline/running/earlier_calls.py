"""Saved calls of earlier releases name no server, but the recipe that their run saved does."""

from collections.abc import Iterator
from typing import Any

from trl_tldr.evaluation.judges.settings import listed
from trl_tldr.kinds import RECIPE_FILE
from trl_tldr.llm.ledger import Ledger
from trl_tldr.pipeline.recipe.rewards import RewardEntry
from trl_tldr.runs.folder import CALLS_FILE, RunFolder


def attribute_earlier_calls(folder: RunFolder) -> None:
    """Note each one's server in its file. Call this before the saved recipe is replaced."""
    if not (files := list(folder.path.glob(f"*/{CALLS_FILE}"))) or not (folder.path / RECIPE_FILE).is_file():
        return
    from trl_tldr.llm.server import plain_address

    recipe = folder.recipe()
    for file in files:
        ledger = Ledger(file)
        for name, base_url in _judges_of(file.parent.name, recipe):
            if name.startswith("openai:") and base_url:
                ledger.attribute_earlier_calls(name, plain_address(base_url))


def _judges_of(stage: str, recipe: dict[str, Any]) -> Iterator[tuple[str, str | None]]:
    """Its own, and then the rewards of the whole run, as an evaluation scores by all of them."""
    own = recipe.get(stage) or {}
    for key in ("judge", "gold", "judge_obfuscate_with"):
        yield from ((name, own.get("judge_base_url")) for name in listed(own.get(key)))
    for section in (own, recipe, *(keys for keys in recipe.values() if isinstance(keys, dict))):
        for entry in map(RewardEntry.read, section.get("rewards") or ()):
            yield entry.source, entry.args.get("base_url")
