"""The reward models that the N+ paper released, read as plain sequence classifiers."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig
from transformers.utils import cached_file

from trl_tldr.models.compute.forward import SCORE_OFFSET, SCORE_SKIPS
from trl_tldr.models.scoring import READS_CHATS

BODY, HEAD = "lm_backbone.", "scalar_head."


def read_json(source: str, revision: str | None, name: str) -> dict[str, Any] | None:
    """A file of a model's folder or Hub repository, if it has one."""
    path = _find(source, revision, name)
    return None if path is None else json.loads(Path(path).read_text(encoding="utf-8"))


def classifier_config(source: str, revision: str | None) -> Any:
    """The config of a reward model in the paper's format, or None for any other model."""
    saved = read_json(source, revision, "config.json") or {}
    if not isinstance(saved.get("base_config"), dict):
        return None
    # `base_model` is a path on the machine that trained it. The model was read at EOS, and gave head − `bias`.
    ours = {
        "architectures": None,
        "_name_or_path": source,
        SCORE_OFFSET: float(saved.get("bias", 0)),
        SCORE_SKIPS: None,
        READS_CHATS: False,
    }
    config = AutoConfig.for_model(**saved["base_config"] | ours)
    config.num_labels = 1
    return config


def classifier_weights(source: str, revision: str | None, body_name: str) -> tuple[dict[str, Tensor], float]:
    """The weights under a sequence classifier's names, and the head's bias, for which a classifier has no place."""
    saved = {name: tensor for path in _weight_files(source, revision) for name, tensor in _tensors(path).items()}
    bias = float(saved.pop(f"{HEAD}bias", 0))
    return {name.replace(BODY, f"{body_name}.").replace(HEAD, "score."): saved[name] for name in saved}, bias


def _weight_files(source: str, revision: str | None) -> list[str]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (index := read_json(source, revision, f"{name}.index.json")) is not None:
            return [cached_file(source, shard, revision=revision) for shard in sorted({*index["weight_map"].values()})]
        if (path := _find(source, revision, name)) is not None:
            return [path]
    raise OSError("it holds neither pytorch_model.bin nor model.safetensors")


def _tensors(path: str) -> dict[str, Tensor]:
    if path.endswith(".safetensors"):
        return load_file(path)
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def _find(source: str, revision: str | None, name: str) -> str | None:
    lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
    return cached_file(source, name, revision=revision, **lenient)
