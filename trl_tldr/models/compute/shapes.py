"""The sizes in a model that decide its arithmetic and its memory. They need no weights, so a plan can read them too."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from trl_tldr.models.compute.layers import layers_of
from trl_tldr.models.inspection import once_per_model, setting_of


class Product(NamedTuple):
    """A matrix that a token is multiplied by."""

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
            for _ in range(size_of(part, "num_experts_per_tok")):
                products += [Product(part, key, *sizes) for key, sizes in stacks]
    return products


@dataclass(frozen=True)
class BackboneShape:
    width: int
    layers: int
    multiplied_weights: int  # that one token is multiplied by, in all layers
    product_widths: int  # the inputs and outputs of those products

    @classmethod
    def of(cls, backbone: nn.Module) -> "BackboneShape":
        products = products_of(backbone)
        return cls(
            width=size_of(backbone, "hidden_size") or 1,
            layers=max(len(layers_of(backbone)), 1),
            multiplied_weights=sum(product.inputs * product.outputs for product in products),
            product_widths=sum(product.inputs + product.outputs for product in products),
        )


def size_of(model: nn.Module, name: str) -> int:
    """0 where a model does not say: a reward model may be any module with a backbone and a `score`."""
    size = setting_of(model, name)
    return size if isinstance(size, int) else 0
