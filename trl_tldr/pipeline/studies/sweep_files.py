"""Which runs a sweep consists of. Loads no torch."""

import hashlib
import json
import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Literal

from trl_tldr.errors import UserError
from trl_tldr.kinds import AS_IT_IS
from trl_tldr.pipeline.recipe.fields import checked
from trl_tldr.pipeline.recipe.files import find_recipe, read_layers, shipped_sweeps
from trl_tldr.pipeline.recipe.loading import Recipe, load_recipe

logger = logging.getLogger(__name__)

SWEEP_KEYS: dict[str, Any] = {"recipes": list[str], "seeds": list[int], "vary": dict[str, Any], "each": dict[str, Any]}
SWEEP_KEYS |= {"set": dict[str, Any], "variants": dict[str, dict[str, Any] | None], "table": Literal["length"]}
MAX_RUNS = 1000


@dataclass(frozen=True)
class Run:
    recipe_name: str
    variant: str
    recipe: Recipe


def read_sweep(name: str) -> tuple[Path, dict[str, Any]]:
    """A shipped sweep, a file that lists `recipes`, or one recipe by itself."""
    path = shipped_sweeps()[name] if name in shipped_sweeps() and not Path(name).is_file() else find_recipe(name)
    document = read_layers(path)[-1][1]
    if document.keys().isdisjoint(SWEEP_KEYS):
        return path, {"recipes": [str(path)]}
    try:
        sweep = checked(document, SWEEP_KEYS)
    except UserError as error:
        raise UserError(f"In {path}: {error}") from error
    return path, sweep | {"recipes": [str(find_recipe(name, path.parent, path)) for name in sweep.get("recipes", ())]}


def list_runs(sweep: dict[str, Any], folder: Path, overrides: Sequence[str] = ()) -> list[Run]:
    """Every recipe, variant, seed and combination of `vary`, as it is and then with each one change of `each`."""
    vary, each = (_choices(sweep.get(section) or {}, section) for section in ("vary", "each"))
    recipes, seeds = sweep.get("recipes") or (), sweep.get("seeds") or [None]
    if not recipes:
        raise UserError("The sweep names no `recipes`.")
    singles = [(), *((change,) for changes in each for change in changes)]
    common = _changes(sweep.get("set") or {}, "set")
    named = {
        name: _changes(keys or {}, f"variants.{name}") for name, keys in (sweep.get("variants") or {"": {}}).items()
    }
    count = len(recipes) * len(named) * len(seeds) * len(singles) * math.prod(map(len, vary))
    if count > MAX_RUNS:
        raise UserError(f"The sweep has {count:,} runs, and the limit is {MAX_RUNS:,}. Vary fewer keys at once.")

    typed = {word[2:].partition("=")[0].replace("-", "_") for word in overrides if word.startswith("--")}
    for label, keys in named.items():
        for key in keys:
            if key in typed:
                logger.warning("`--%s` replaces the value that the variant %s gives it.", key, label)

    runs = []
    for name, label, combination, single, seed in product(recipes, named, product(*vary), singles, seeds):
        changes = dict([*combination, *single])
        variant = ", ".join(filter(None, [label, *(f"{key}={value}" for key, value in changes.items())])) or AS_IT_IS
        arguments = [*_flags(common | named[label]), *overrides, *_flags(changes)]
        seed = load_recipe(name, arguments).seed if seed is None else seed
        place = folder / Path(name).stem / _folder_name(variant) / f"seed-{seed}"
        runs.append(
            Run(Path(name).stem, variant, load_recipe(name, [*arguments, f"--seed={seed}", f"--output_dir={place}"]))
        )
    if len({run.recipe.output_dir for run in runs}) < len(runs):
        raise UserError("The sweep lists a recipe's name, a seed or a value twice. List each once.")
    return runs


def _flags(changes: dict[str, str]) -> list[str]:
    return [f"--{key}={value}" for key, value in changes.items()]


def _changes(section: dict[str, Any], title: str) -> dict[str, str]:
    """From keys that have one value each."""
    return dict(only for [only] in _choices({key: [value] for key, value in section.items()}, title))


def _choices(section: dict[str, Any], title: str) -> list[list[tuple[str, str]]]:
    """For each key, its values as they would be typed."""
    choices = []
    for key, values in section.items():
        values = values if isinstance(values, list) else [values]
        if key in ("seed", "output_dir"):
            raise UserError(f"`{title}` cannot change `{key}`. Use {'`seeds`' if key == 'seed' else '`--output_dir`'}.")
        if not values or any(isinstance(value, dict) and "." not in key and key != "lora" for value in values):
            raise UserError(
                f"`{title}.{key}` needs a list of values or, in `set` and `variants`, one. Write a key in full, as in "
                "`ppo.kl_coef: [0.05, 0.1]`."
            )
        choices.append([(key, value if isinstance(value, str) else json.dumps(value)) for value in values])
    return choices


def _folder_name(variant: str) -> str:
    """Readable where it can be. A value may be a path, or long."""
    plain = re.sub(r"[^\w.=,+-]", "_", variant.replace(", ", ","))
    if plain == variant.replace(", ", ",") and len(plain) <= 120:
        return plain
    return f"{plain[:100]}-{hashlib.sha256(variant.encode()).hexdigest()[:8]}"
