"""The overrides that fit a recipe into a device."""

from collections.abc import Sequence

from trl_tldr.errors import UserError
from trl_tldr.pipeline.planning.plan import PARTS, RESERVE_GIB, Plan, dry_stages, plan_recipe, trainers_in
from trl_tldr.pipeline.recipe.loading import Recipe, load_recipe
from trl_tldr.pipeline.sizing.memory import Hardware
from trl_tldr.pipeline.stages.base import Stage

LORA_RATE_FACTOR = 10


def fitting_overrides(name: str, overrides: Sequence[str], hardware: Hardware, gib: float) -> list[str] | None:
    """The least that makes a recipe fit: first what changes no result, then LoRA, then fewer bits."""
    recipe = load_recipe(name, overrides)
    lora = [] if recipe.lora else ["--lora", "true", *_lora_rates(recipe), "--trainer.adam_epsilon", "1e-8"]
    fewer_bits = {None: ("8bit", "4bit"), "8bit": ("4bit",), "4bit": ()}[recipe.quantization]
    modes: list[list[str]] = [[]]
    if not hardware.shards_weights:
        if lora:
            modes.append(lora)
        modes += [[*lora, "--quantization", bits] for bits in fewer_bits]
    for mode in modes:
        try:
            found = _bounded_passes(name, [*overrides, *mode], hardware, gib - RESERVE_GIB[hardware.device])
        except UserError:  # the recipe has a setting that LoRA does not allow
            continue
        if found is not None:
            return [*mode, *found]
    return None


def _lora_rates(recipe: Recipe) -> list[str]:
    stages = dry_stages(recipe)
    rates = {name: f"{LORA_RATE_FACTOR * stages[name].config.learning_rate:.3g}" for name in trainers_in(recipe)}
    if len(set(rates.values())) == 1:
        rates = {"trainer": next(iter(rates.values()))}
    return [word for name, rate in rates.items() for word in (f"--{name}.learning_rate", rate)]


def _bounded_passes(name: str, overrides: list[str], hardware: Hardware, gib: float) -> list[str] | None:
    """Try one setting after another on each stage that exceeds `gib`, and keep those that save memory."""
    chosen: dict[str, str] = {}

    def planned(changes: dict[str, str]) -> Plan:
        return plan_recipe(name, [*overrides, *_as_arguments(changes)], hardware)["stages"]

    rows, stages = planned({}), dry_stages(load_recipe(name, overrides))
    if any(row["weights_gib"] / 2 + row["optimizer_gib"] > gib for row in rows.values()):
        return None
    for stage in list(rows):
        for key, value in _memory_knobs(stages[stage]):
            if rows[stage]["peak_gib"] <= gib:
                break
            lower = planned(chosen | {f"--{stage}.{key}": value})
            if _total_gib(lower[stage]) < _total_gib(rows[stage]):
                chosen, rows = chosen | {f"--{stage}.{key}": value}, lower
        if rows[stage]["peak_gib"] > gib:
            return None
    return _as_arguments(chosen)


def _memory_knobs(stage: Stage) -> list[tuple[str, str]]:
    """Settings that save memory and change no result, the mildest first."""
    knobs: list[tuple[str, str]] = []
    for tokens in (8192, 4096, 2048, 1024):
        knobs += [("max_tokens_per_pass", str(tokens)), ("max_cache_tokens", str(2 * tokens))]
    if not stage.recipe.lora:
        knobs.append(("offload_frozen_models", "true"))
    checkpointing = [("activation_checkpointing", "true")] if stage.kind.trains else []
    return checkpointing + [(key, value) for key, value in knobs if hasattr(stage.config, key)]


def _total_gib(row: dict[str, float]) -> float:
    return sum(row[f"{part}_gib"] for part in PARTS)


def _as_arguments(changes: dict[str, str]) -> list[str]:
    return [word for change in changes.items() for word in change]
