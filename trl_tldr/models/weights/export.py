"""Writing an adapter, or a reward model in the paper's format, as a plain transformers model."""

import os
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import yaml
from transformers.pytorch_utils import Conv1D

from trl_tldr.errors import UserError
from trl_tldr.kinds import RECIPE_FILE
from trl_tldr.models.weights import paper_format
from trl_tldr.models.weights.loading import (
    adapter_config,
    attach_adapter,
    explained,
    load_policy,
    load_reward_model,
    load_tokenizer,
    merged,
)
from trl_tldr.models.weights.quantization import QUANTIZATION_FILE, unpacked_weight


def export(source: str, destination: Path, revision: str | None = None, dtype: torch.dtype = torch.float32) -> None:
    if (Path(source) / RECIPE_FILE).is_file():
        raise UserError(f"{source} is a run folder. Name a model in it, such as {Path(source) / 'ppo'}.")
    if destination.is_file() or (destination.is_dir() and any(destination.iterdir())):
        raise UserError(f"{destination} is not empty. Choose another folder.")
    adapter = adapter_config(source, revision)
    with explained(source):
        config = paper_format.read_json(source, revision, "config.json") or {}
    is_classifier = "base_config" in config or "SequenceClassification" in str(config.get("architectures"))
    is_reward = adapter.task_type == "SEQ_CLS" if adapter else is_classifier
    if adapter is None:
        model = (load_reward_model if is_reward else load_policy)(source, revision, dtype=dtype)
    else:
        model = merged(attach_adapter(_as_trained_over(adapter, _rounding(source, revision)), source, revision))
    model.to(dtype)
    try:
        tokenizer = load_tokenizer(source, revision)
    except UserError:
        if adapter is None:
            raise
        tokenizer = load_tokenizer(adapter.base_model_name_or_path, adapter.revision)
    model.config.pad_token_id = tokenizer.pad_token_id

    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=destination.parent) as drafts:
            for part in (model, tokenizer):
                part.save_pretrained(Path(drafts, "model"))
            if destination.is_dir():
                destination.rmdir()
            os.replace(Path(drafts, "model"), destination)
    except OSError as error:
        raise UserError(f"Cannot write {destination}: {error.strerror}.") from error


def _rounding(source: str, revision: str | None) -> dict[str, Any]:
    """The options that load an adapter's base as it was in training. Earlier runs have them only in their recipe."""
    if saved := paper_format.read_json(source, revision, QUANTIZATION_FILE):
        return {"quantization": saved["settings"], "dtype": getattr(torch, saved["dtype"])}
    recipe = Path(source).resolve().parent / RECIPE_FILE
    return {"quantization": yaml.safe_load(recipe.read_bytes()).get("quantization") if recipe.is_file() else None}


def _as_trained_over(adapter: Any, options: dict[str, Any]) -> Any:
    """Its base, with the values that quantising gave the weights."""
    load = partial(load_reward_model, new_head=True) if adapter.task_type == "SEQ_CLS" else load_policy
    base = load(adapter.base_model_name_or_path, adapter.revision)
    if options["quantization"] is not None:
        rounded = load(adapter.base_model_name_or_path, adapter.revision, **options)
        for name, layer in rounded.named_modules():
            if (weight := unpacked_weight(layer)) is not None:
                own = base.get_submodule(name)
                own.weight.data.copy_(weight.T if isinstance(own, Conv1D) else weight)
    return base
