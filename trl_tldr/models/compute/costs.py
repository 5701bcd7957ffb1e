"""What a token costs a model, in arithmetic and in memory. Training sizes its passes by it, and a plan its stages."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trl_tldr.models.compute.head import BLOCK_ELEMENTS, GPU_BLOCK_ELEMENTS, KEPT_ELEMENTS
from trl_tldr.models.compute.layers import layers_of
from trl_tldr.models.compute.shapes import BackboneShape, products_of, size_of

LEAST_STATES_PER_WIDTH = 16  # for layers that do much of their work outside matrix products
LAYERS_WITHOUT_GRADIENT = 0.9  # what such a pass holds at once


@dataclass
class Work:
    """Operations are those that the result needs. What checkpointing repeats is not counted."""

    tokens: int = 0
    operations: float = 0.0


DONE = Work()  # by this process


# Arithmetic


def product_operations(weights: int, backward: bool = False, trained: bool = False) -> int:
    """For one token and this many weights. The backward pass takes a product for the input, and one if they train."""
    products = 1
    if backward:
        products += 2 if trained else 1
    return 2 * weights * products


def multiplying(weight: Tensor, size: int) -> int:
    """`product_operations` in the pass that is running, for a weight that has this size when it is whole."""
    return product_operations(size, torch.is_grad_enabled(), weight.requires_grad)


def operations_per_token(model: nn.Module) -> int:
    return sum(
        multiplying(getattr(layer, name), inputs * outputs) for layer, name, inputs, outputs in products_of(model)
    )


def operations_per_pair(backbone: nn.Module) -> int:
    """Of attention, for a token and one that it sees: a product with the key and one with the value, in each layer."""
    width = size_of(backbone, "head_dim") * size_of(backbone, "num_attention_heads") or size_of(backbone, "hidden_size")
    return product_operations(2 * width * len(layers_of(backbone)), torch.is_grad_enabled(), trained=True)


# Memory


class Factors(NamedTuple):
    """What a model's sizes do not tell, because it depends on the architecture and the kernels.

    Args:
        states_per_width: Numbers that a layer keeps for each one that enters or leaves its matrix products. The
            excess is that of norms, rotations and gathered keys.
        layers_in_backward: The layer that the backward pass is in, with its gradients.
        saved_in_last_layer: Its MLP may run only where the output is read.
        cpu_logit_bytes: For each logit in the block that the LM head is working on.
    """

    states_per_width: float
    layers_in_backward: float
    saved_in_last_layer: float
    cpu_logit_bytes: int
    gpu_logit_bytes: int


# A plan says what a run is likely to need. A pass is sized by the most, because a host that runs out has no second try.
LIKELY = Factors(1.125, layers_in_backward=1.6, saved_in_last_layer=0.5, cpu_logit_bytes=4, gpu_logit_bytes=10)
AT_MOST = Factors(1.7, layers_in_backward=2.0, saved_in_last_layer=0.0, cpu_logit_bytes=16, gpu_logit_bytes=16)


class Activations(NamedTuple):
    """Bytes for each token of a training pass."""

    kept: float  # from the forward pass to the backward pass
    in_backward: float  # beside those, while a layer's gradient is computed

    @property
    def total(self) -> float:
        return self.kept + self.in_backward


def layer_bytes(shape: BackboneShape, itemsize: int, factors: Factors) -> float:
    """One layer's activations for one token, if a number takes `itemsize` bytes."""
    states = factors.states_per_width * shape.product_widths / shape.layers
    return max(states, LEAST_STATES_PER_WIDTH * shape.width) * itemsize


def activation_bytes(
    shape: BackboneShape, itemsize: int, factors: Factors, checkpointing: bool, residual_itemsize: int = 4
) -> Activations:
    """With checkpointing, a layer keeps only its input, which is the residual stream."""
    layer = layer_bytes(shape, itemsize, factors)
    if checkpointing:
        inputs = shape.layers * shape.width * residual_itemsize
        return Activations(inputs + layer / 2, (factors.layers_in_backward - 0.5) * layer)
    return Activations((shape.layers - factors.saved_in_last_layer) * layer, (factors.layers_in_backward - 1) * layer)


def logit_bytes(factors: Factors, on_cpu: bool) -> int:
    return factors.cpu_logit_bytes if on_cpu else factors.gpu_logit_bytes


def head_bytes(logits: float, itemsize: int, factors: Factors, on_cpu: bool) -> float:
    """Of the LM head by blocks, which holds one block, and some logits for the backward pass."""
    block = min(logits, BLOCK_ELEMENTS if on_cpu else GPU_BLOCK_ELEMENTS)
    return logit_bytes(factors, on_cpu) * block + itemsize * min(logits, KEPT_ELEMENTS)
