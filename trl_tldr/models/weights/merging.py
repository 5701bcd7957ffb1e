"""Adding an adapter into the weights under it."""

from typing import Any

import torch
from peft import PeftModel
from peft.utils import ModulesToSaveWrapper
from torch import nn


def merged(model: Any) -> Any:
    """A plain model in which every weight can train, with any adapter added into its weights."""
    if not isinstance(model, PeftModel):
        return model
    was_tied = _untie_head(model.get_base_model())
    plain = model.merge_and_unload()
    for name, layer in list(plain.named_modules()):
        if isinstance(layer, ModulesToSaveWrapper):  # LN tuning leaves these in
            plain.set_submodule(name, layer.modules_to_save[layer.active_adapters[0]])
    if was_tied:
        _tie_head_if_equal(plain)
    return plain.requires_grad_(True)


def _untie_head(model: Any) -> bool:
    """Give a tied head a weight of its own, or what is merged into it would change the embeddings too."""
    if (head := model.get_output_embeddings()) is None:
        return False
    tables = set(model.get_input_embeddings().parameters())
    tied = [layer for layer in head.modules() if layer._parameters.get("weight") in tables]
    for layer in tied:
        layer.weight = nn.Parameter(layer.weight.detach().clone())
    return bool(tied)


def _tie_head_if_equal(model: Any) -> None:
    head, table = model.get_output_embeddings(), model.get_input_embeddings()
    is_equal = torch.equal(head.weight, table.weight)
    if is_equal:
        head.weight = table.weight
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = is_equal
