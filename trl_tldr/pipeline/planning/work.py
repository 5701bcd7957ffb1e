"""What each stage of a recipe asks of a device: its largest pass, and its arithmetic."""

import math
from typing import Any

from trl_tldr.errors import UserError
from trl_tldr.models.compute.passes import CPU_PASSES, GPU_PASSES
from trl_tldr.models.generation.native import CPU_CACHE_TOKENS
from trl_tldr.pipeline.planning.memory import Hardware, Load
from trl_tldr.pipeline.planning.shapes import Shape
from trl_tldr.pipeline.recipe import Recipe
from trl_tldr.pipeline.settings import Stage
from trl_tldr.trainers.passes import LEAST_GOOD_PASS

# The paper's datasets. A plan reads no data, so it takes these for any.
POSTS, PAIRS, VALIDATION_POSTS, VALIDATION_PAIRS = 116_722, 92_858, 6_447, 83_802
MEAN_PROMPT, MEAN_SUMMARY, GROUPED_PAIR = 353, 33, 135  # tokens
LONGEST_SUMMARY, LONGEST_COMPARED = 53, 169

LEAST_GOOD_CACHE = 2048  # tokens

# For each model that trains and each that does not, whether it has an LM head.
ROLES = {
    "sft": ((True,), ()),
    "reward": ((False,), ()),
    "ppo": ((True, False), (True, False)),
    "dpo": ((True,), (True,)),
    "eval": ((), (True, True)),
}


def load_of(
    name: str, recipe: Recipe, stages: dict[str, Stage], shape: Shape, separate: tuple[Shape, ...], hardware: Hardware
) -> Load:
    config, lora, (trained, frozen) = stages[name].config, recipe.lora, ROLES[name]
    precision = stages["sft" if name == "eval" else name].values
    half = precision["bf16"] is True or (precision["bf16"] is not False and hardware.has_bf16) or precision.get("fp16")
    optimizer = getattr(getattr(config, "optim", None), "value", "")
    adapter = 0 if lora is None else shape.adapter(lora.r, lora.target_modules)
    if lora is not None and not adapter:
        layers = ", ".join(sorted({name.rpartition(".")[2] for name in shape.linears}))
        raise UserError(f"`lora.target_modules` names none of the model's linear layers, which are {layers}.")
    return Load(
        shape,
        trained,
        frozen,
        *_tokens(name, config, recipe, hardware),
        adapter=adapter,
        quantization=recipe.quantization,
        separate=separate if name in ("ppo", "eval") else (),
        half=bool(half) and (name != "eval" or lora is not None),
        checkpointing=bool(getattr(config, "gradient_checkpointing", False)),
        optimizer_bytes=2 if "8bit" in optimizer or "bnb" in optimizer else 8,
        starts_whole=name == "sft",
        offloads=getattr(config, "offload_frozen_models", False) and hardware.device == "gpu",
    )


def _tokens(name: str, config: Any, recipe: Recipe, hardware: Hardware) -> tuple[int, int, int]:
    """In the largest pass, at its LM head, and in the KV cache, if every prompt is as long as it may be.

    Where the recipe sets no limit, a run takes what memory is free. The plan then counts the least that it needs.
    """
    prompt, on_cpu = recipe.data.max_query_length, hardware.device == "cpu"
    cache: float = 0
    if name in ("ppo", "eval"):
        responses = config.num_generations if name == "ppo" else 1
        at_once = (
            config.batch_size
            if name == "eval"
            else min(config.local_rollout_forward_batch_size, _step(config, hardware))
        )
        completions, row = responses * config.response_length, prompt + responses * config.response_length
        rows = at_once if name == "eval" else max(_step(config, hardware) // responses, 1)
        held = at_once if name == "eval" else min(rows, at_once, math.ceil(2 * at_once / responses))
        limit = config.max_cache_tokens or (CPU_CACHE_TOKENS if on_cpu else LEAST_GOOD_CACHE)
        cache = max(min(held * prompt + at_once * config.response_length, limit), prompt + config.response_length)
    else:
        summary = recipe.data.max_summary_length or LONGEST_SUMMARY
        completions = summary if name == "sft" else 2 * (recipe.data.max_comparison_length or LONGEST_COMPARED)
        row, rows = prompt + completions, _step(config, hardware)
    cap = config.max_tokens_per_pass or LEAST_GOOD_PASS
    tokens = min(rows * row, max(min(cap, (CPU_PASSES if on_cpu else GPU_PASSES).full), min(row, cap), prompt))
    reads_all = name == "sft" and config.completion_only_loss is False
    return tokens, 0 if name == "reward" else tokens if reads_all else tokens * completions // row, int(cache)


def _step(config: Any, hardware: Hardware) -> int:
    """One process's examples."""
    own = config.per_device_train_batch_size * config.gradient_accumulation_steps
    return max(config.global_batch_size // hardware.processes, 1) if config.global_batch_size else own


def operations_of(name: str, stage: Stage, load: Load, hardware: Hardware) -> float:
    """Floating-point operations in the linear layers, over all devices, for posts and summaries of mean length."""
    config, body, head = stage.config, 2 * load.shape.linear, 2 * load.shape.head
    backward = 1 if load.adapter else 2  # a frozen weight needs no gradient of its own
    train_body, train_head = (1 + backward + load.checkpointing) * body, (1 + backward) * head
    post, pair = MEAN_PROMPT + MEAN_SUMMARY, MEAN_PROMPT + 2 * MEAN_SUMMARY

    if name == "eval":  # three policies sample, two are compared with SFT, and three models read the pairs
        posts, pairs = (min(rows, config.max_eval_rows or rows) for rows in (VALIDATION_POSTS, VALIDATION_PAIRS))
        return posts * (8 * post * body + 7 * MEAN_SUMMARY * head) + pairs * (
            3 * GROUPED_PAIR * body + 4 * MEAN_SUMMARY * head
        )

    rows = min(POSTS if name in ("sft", "ppo") else PAIRS, stage.values.get("max_train_rows") or POSTS)
    examples = rows * config.num_train_epochs
    if name == "ppo":
        examples = config.total_episodes or examples * config.num_generations
    if config.max_steps > 0:
        examples = config.max_steps * _step(config, hardware) * hardware.processes

    if name == "sft":
        return examples * (
            post * train_body + (post if config.completion_only_loss is False else MEAN_SUMMARY) * train_head
        )
    if name == "ppo":  # sampling, three scoring passes, and two models in each epoch
        tokens, epochs = MEAN_PROMPT / config.num_generations + MEAN_SUMMARY, config.num_ppo_epochs
        return examples * (
            tokens * (4 * body + 2 * epochs * train_body) + MEAN_SUMMARY * (3 * head + epochs * train_head)
        )
    tokens = GROUPED_PAIR if config.group_by_prompt else pair
    if name == "dpo":
        return examples * (tokens * (body + train_body) + 2 * MEAN_SUMMARY * (head + train_head))
    centring = min(POSTS, stage.values.get("max_train_rows") or POSTS) * post * body * config.center_rewards
    return examples * tokens * train_body + centring
