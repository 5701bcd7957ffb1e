"""Writing an adapter, or a reward model in the paper's format, as a plain transformers model."""

import os
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from trl_tldr.errors import UserError
from trl_tldr.kinds import RECIPE_FILE
from trl_tldr.models.weights import paper_format
from trl_tldr.models.weights.loading import (
    adapter_config,
    explained,
    load_policy,
    load_reward_model,
    load_tokenizer,
    merged,
)
from trl_tldr.models.weights.older_names import add_older_names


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
    load = load_reward_model if is_reward else load_policy
    model = merged(load(source, revision, dtype=dtype if adapter is None else torch.float32))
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
            add_older_names(Path(drafts, "model"))
            if destination.is_dir():
                destination.rmdir()
            os.replace(Path(drafts, "model"), destination)
    except OSError as error:
        raise UserError(f"Cannot write {destination}: {error.strerror}.") from error
