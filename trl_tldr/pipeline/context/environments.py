"""From a recipe's `tools` and `environment` to what answers a stage's policy."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from trl_tldr.fingerprints import Fingerprint
from trl_tldr.kinds import DEFAULT_START, ORIGINAL
from trl_tldr.pipeline.recipe.environment import TOOLS, Code, code_named
from trl_tldr.pipeline.recipe.fields import checked
from trl_tldr.pipeline.recipe.loading import Recipe
from trl_tldr.rewards.given import GivenFunction
from trl_tldr.rollouts.environment import Environment


def tools_of(recipe: Recipe, stage: str | None) -> list[str]:
    """A stage's own, or else those of the stage that it starts from, or else the recipe's."""
    seen = set()
    while stage in recipe.sections and stage not in seen:
        seen.add(stage)
        keys = recipe.sections[str(stage)]
        if "tools" in keys:
            return checked({"tools": keys["tools"]}, {"tools": TOOLS}, str(stage))["tools"] or []
        begins_anew = keys.get("from") or keys.get("kind", stage) in (DEFAULT_START, ORIGINAL)
        stage = keys.get("start") or (None if begins_anew else recipe.start)
    return recipe.tools or []


def environment_for(recipe: Recipe, stage: str | None, tokenizer: Any) -> Environment | None:
    """None where a response is one turn. Each call gives new instances."""
    if not (code := _code_of(recipe, stage)):
        return None

    @contextmanager
    def scope() -> Iterator[None]:
        with ExitStack() as scopes:
            for own in dict.fromkeys(one.scope for one in code.values()):
                scopes.enter_context(own())
            yield

    tools = [one.function for key, one in code.items() if key != "environment"]
    factory = code["environment"].function if "environment" in code else None
    return Environment(tokenizer, tools, factory, recipe.max_turns, recipe.tool_timeout, scope)


def environment_settings(recipe: Recipe, stage: str) -> dict[str, Any]:
    """What the stage's episodes depend on. Files go by their content."""
    if not (code := _code_of(recipe, stage)):
        return {}
    settings: dict[str, Any] = {f"{stage}.{key}": one.identity for key, one in code.items()}
    return settings | ({"max_turns": recipe.max_turns} if recipe.max_turns else {})


def environment_inputs(recipe: Recipe, stage: str) -> dict[str, Fingerprint]:
    found = {}
    for key, code in _code_of(recipe, stage).items():
        found[f"{stage}.{key}"] = code.fingerprint()
        if isinstance(code, GivenFunction):
            found |= {f"{stage}.{key}.variables.{name}": {"value": own} for name, own in code.variables().items()}
    return found


def _code_of(recipe: Recipe, stage: str | None) -> dict[str, Code]:
    code = {f"tools.{at}": code_named(one, "tools", recipe.functions) for at, one in enumerate(tools_of(recipe, stage))}
    if recipe.environment is not None:
        code["environment"] = code_named(recipe.environment, "environment", recipe.functions)
    return code
