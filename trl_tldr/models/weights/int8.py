"""bitsandbytes' 8-bit layer, multiplied in the activations' own precision."""

from typing import Any

import torch
from bitsandbytes.nn import Linear8bitLt
from torch import Tensor, nn


class WeightOnlyInt8(Linear8bitLt):
    """Its parent also rounds the activations, in a way that depends on the rest of the batch and on `training`, so PPO
    would sample from one distribution and train another. It also holds each input where checkpointing cannot free it.
    """

    def forward(self, inputs: Tensor) -> Tensor:
        return _FrozenProduct.apply(inputs, self)

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        weight: Any = self.weight
        row_maxima: Any = self.state.SCB if weight.SCB is None else weight.SCB
        return weight.data.to(dtype).mul_(row_maxima[:, None] / 127)


class _FrozenProduct(torch.autograd.Function):
    """Unpacks the weight again in the backward pass, so that nothing is kept in between."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, layer: WeightOnlyInt8) -> Tensor:
        ctx.layer = layer
        bias = None if layer.bias is None else layer.bias.to(inputs.dtype)
        return nn.functional.linear(inputs, layer.unpacked(inputs.dtype), bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream @ ctx.layer.unpacked(upstream.dtype), None
