"""What a token costs a model, in arithmetic and in memory, and a count of the work that this process has done."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trl_tldr.models.compute.layers import layers_of
from trl_tldr.models.inspection import once_per_model, setting_of

ACTIVATIONS_PER_LINEAR_WIDTH = 1.7  # norms, rotations and gathered keys, beside the linear layers' inputs and outputs


@dataclass
class Work:
    """Operations are those that the result needs. What checkpointing repeats is not counted."""

    tokens: int = 0
    operations: float = 0.0


DONE = Work()


class Product(NamedTuple):
    layer: nn.Module
    weight_name: str
    inputs: int
    outputs: int


@once_per_model
def products_of(model: nn.Module) -> list[Product]:
    """Those that one token goes through. A quantised or sharded weight has another shape, so sizes are the layer's."""
    products = []
    for name, part in model.named_modules():
        if name and isinstance(part, nn.Linear):
            products.append(Product(part, "weight", part.in_features, part.out_features))
        elif name and isinstance(part, Conv1D):
            products.append(Product(part, "weight", part.nx, part.nf))
        elif name.endswith("experts"):  # each of their weights is a stack of matrices
            stacks = [(key, stack.shape[1:]) for key, stack in part.named_parameters(recurse=False) if stack.dim() == 3]
            products += [Product(part, key, *sizes) for key, sizes in stacks] * _size(part, "num_experts_per_tok")
    return products


def multiplying(weight: Tensor, size: int) -> int:
    """Operations for one token and a weight of this size, with those of the backward pass if there will be one."""
    return 2 * size * (2 + weight.requires_grad if torch.is_grad_enabled() else 1)


def operations_per_token(model: nn.Module) -> int:
    return sum(
        multiplying(getattr(layer, name), inputs * outputs) for layer, name, inputs, outputs in products_of(model)
    )


def operations_per_pair(body: Any) -> int:
    """Of attention, for a token and one that it sees."""
    width = _size(body, "head_dim") * _size(body, "num_attention_heads") or _size(body, "hidden_size")
    return 4 * width * len(layers_of(body)) * (3 if torch.is_grad_enabled() else 1)


def bytes_per_token(body: Any, dtype: torch.dtype) -> tuple[float, float]:
    """Of activations in a training pass, without and with checkpointing. A pass without gradients needs less."""
    widths = sum(inputs + outputs for *_, inputs, outputs in products_of(body))
    layers, width = max(len(layers_of(body)), 1), _size(body, "hidden_size") or 1
    whole = max(ACTIVATIONS_PER_LINEAR_WIDTH * widths, 16 * width * layers) * dtype.itemsize
    return whole + whole / layers, 4 * width * layers + 2 * whole / layers


def _size(body: Any, name: str) -> int:
    """0 where a model does not say: a reward model may be any module with a backbone and a `score`."""
    return size if isinstance(size := setting_of(body, name), int) else 0
