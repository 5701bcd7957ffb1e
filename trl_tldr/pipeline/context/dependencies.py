"""What a stage's result depends on, as saved in its folder and compared on the next run."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trl_tldr.data import DataConfig
from trl_tldr.data.config import JUDGED_SOURCES, PAPER_QUERY_LENGTH, SOURCES
from trl_tldr.data.sources import source_files
from trl_tldr.fingerprints import content_name, model_identity
from trl_tldr.pipeline.context.rows import augment_of
from trl_tldr.pipeline.recipe.fields import field_defaults
from trl_tldr.pipeline.recipe.stage import StageSpec

# Settings that change speed, memory or logs but no result, so they may differ between two commands on one folder.
# A judge's address is compared among the stage's inputs, as a hash, because the environment may give it too.
HARMLESS = (
    *("logging_", "log_", "save_", "hub_", "trackio_", "eval_", "per_device_eval_", "dataloader_num_", "push_to_hub"),
    *("disable_tqdm", "report_to", "run_name", "project", "keep_checkpoints", "num_sample_generations"),
    *("gradient_checkpointing", "activation_", "torch_compile", "dataset_num_proc"),
    *("local_rollout_forward_batch_size", "max_tokens_per_pass", "batch_size"),
    *("max_cache_tokens", "offload_frozen_models", "record_margins", "max_rollouts_mb", "guard"),
    *("judge_base_url", "judge_workers", "judge_retries", "judge_timeout", "min_votes"),
    "tools",  # which count by their content
    *("vllm_server_", "vllm_group_port", "vllm_gpu_memory_utilization", "vllm_enable_sleep_mode"),
)


def dependencies(name: str, stages: Mapping[str, StageSpec]) -> dict[str, Any]:
    """Every setting that a stage's result depends on, by its recipe key.

    Those at their field's default are left out, so that a later release can add fields and still open this folder.
    """
    stage, recipe = stages[name], stages[name].recipe
    if stage.source:
        values: dict[str, Any] = {
            key: stage.values.get(key)
            for key in ("center_rewards", "max_center_rows", "score_at_eos")
            if key in stage.values
        }
        values |= {"revision": stage.revision, "from": model_identity(stage.source)}
        settings = _off_default(name, values, stage.defaults())
    else:
        settings = _off_default(name, _decisive_values(stage), stage.defaults()) | {"seed": recipe.seed}
        if stage.values.get("seed", recipe.seed) != recipe.seed:
            settings[f"{name}.seed"] = stage.values["seed"]
        if (length := getattr(stage.config, "response_length", None)) != stage.defaults().get("response_length"):
            settings[f"{name}.response_length"] = length  # which may be that of training
        settings |= stage.identities()
    for need in stage.needs:
        settings |= dependencies(need.stage, stages)
    if recipe.quantization is not None:
        settings["quantization"] = recipe.quantization
    if recipe.lora is not None and stage.trains:
        settings |= {"lora": True} | _off_default("lora", vars(recipe.lora), field_defaults(type(recipe.lora)))
    # An evaluation takes only prompts from the feedback, and only if no other source has any.
    evaluated = [source for source in SOURCES if source != "feedback" or source == recipe.data.prompt_source]
    if sources := evaluated if stage.evaluates else stage.datasets:
        data = dataclasses.asdict(recipe.data)
        del data["reward_columns"]  # a function's own code says which it reads
        if data["max_query_length"] == PAPER_QUERY_LENGTH:  # once the default, so it is among the stage's inputs
            del data["max_query_length"]
        for source in SOURCES:
            names = [data_identity(one, source) for one in recipe.data.sources(source) if source in sources]
            data[source] = names if len(names) > 1 else next(iter(names), None)
        for limit, limited in (("max_completion_length", ("completions",)), ("max_comparison_length", JUDGED_SOURCES)):
            data[limit] = None if set(limited).isdisjoint(sources) else data[limit]
        if augment := augment_of(recipe.data):
            data["augment"] = augment.identity if "prompts" in sources else None
        if (template := recipe.data.chat_template) and Path(template).is_file():
            data["chat_template"] = content_name([Path(template)], whole=True)
        settings |= _off_default("data", data, field_defaults(DataConfig))
    return json.loads(json.dumps(settings))


def _decisive_values(stage: StageSpec) -> dict[str, Any]:
    values, harmless = stage.values, ["seed", *HARMLESS]
    if values.get("guard") == "stop":  # then it and the checkpoints decide which weights are kept
        harmless = [prefix for prefix in harmless if prefix not in ("guard", "save_")]
    if values.get("load_best_model_at_end"):  # then evaluation and its intervals decide which weights are kept
        harmless = [prefix for prefix in harmless if prefix not in ("save_", "eval_")]
    elif not stage.evaluates:
        harmless.append("max_eval_rows")
    if values.get("global_batch_size") and not stage.depends_on_micro_batch:
        harmless.append("per_device_train_batch_size")
    return {key: value for key, value in values.items() if not key.startswith(tuple(harmless))}


def _off_default(section: str, values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {f"{section}.{key}": value for key, value in values.items() if value != defaults.get(key)}


def data_identity(source: str, use: str) -> str:
    """A Hub id as it is; local files by their content, so that they can move but not change."""
    files = source_files(source, use)
    return source if files is None else content_name([path for paths in files.values() for path in paths], whole=True)
