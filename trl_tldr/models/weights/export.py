"""Writing an adapter, or a reward model in the paper's format, as a plain transformers model."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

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
    tokenizer_beside,
)
from trl_tldr.models.weights.merging import merged
from trl_tldr.models.weights.methods import require_mergeable
from trl_tldr.models.weights.older_names import add_older_names
from trl_tldr.models.weights.pretrained import saving_generation_config

ACTIVE_ADAPTER_FILE = "active_adapter.json"  # names the folder of a trained adapter that is not called "default"


@dataclass
class PlainModel:
    """A model without an adapter, and its tokenizer. `stop_tokens` are added to those of its generation config."""

    model: Any
    tokenizer: Any
    stop_tokens: frozenset[int] = frozenset()

    @classmethod
    def load(cls, source: str, revision: str | None = None, dtype: torch.dtype = torch.float32) -> "PlainModel":
        if (Path(source) / RECIPE_FILE).is_file():
            raise UserError(f"{source} is a run folder. Name a model in it, such as {Path(source) / 'ppo'}.")
        weights = source
        if Path(source, ACTIVE_ADAPTER_FILE).is_file():
            weights = str(Path(source, json.loads(Path(source, ACTIVE_ADAPTER_FILE).read_bytes())))
        adapter = adapter_config(weights, revision)
        load = load_reward_model if _is_reward_model(weights, revision) else load_policy
        model = load(weights, revision, dtype=dtype if adapter is None else torch.float32)
        require_mergeable(model)
        model = merged(model).to(dtype)
        if adapter is None:
            tokenizer = load_tokenizer(source, revision)
        else:
            beside = tokenizer_beside(source, revision)
            tokenizer = beside or load_tokenizer(adapter.base_model_name_or_path, adapter.revision)
        model.config.pad_token_id = tokenizer.pad_token_id
        return cls(model, tokenizer)

    def write(self, destination: Path, texts: Mapping[str, str] | None = None) -> None:
        """All of it or nothing. `texts` are further files, by name."""
        require_empty(destination)
        try:
            destination.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(dir=destination.parent) as drafts:
                draft = Path(drafts, "model")
                with saving_generation_config(self.model, draft, self.stop_tokens):
                    self.model.save_pretrained(draft)
                self.tokenizer.save_pretrained(draft)
                add_older_names(draft)
                for name, text in (texts or {}).items():
                    (draft / name).write_text(text, encoding="utf-8")
                if destination.is_dir():
                    destination.rmdir()
                os.replace(draft, destination)
        except OSError as error:
            raise UserError(f"Cannot write {destination}: {error.strerror}.") from error


def require_empty(destination: Path) -> None:
    if destination.is_file() or (destination.is_dir() and any(destination.iterdir())):
        raise UserError(f"{destination} is not empty. Choose another folder.")


def _is_reward_model(source: str, revision: str | None) -> bool:
    if (adapter := adapter_config(source, revision)) is not None:
        if adapter.task_type is not None:
            return adapter.task_type == "SEQ_CLS"
        source, revision = adapter.base_model_name_or_path, adapter.revision
    with explained(source):
        config = paper_format.read_json(source, revision, "config.json") or {}
    return "base_config" in config or "SequenceClassification" in str(config.get("architectures"))
