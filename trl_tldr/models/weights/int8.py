"""bitsandbytes' 8-bit layer, multiplied in the activations' own precision."""

from typing import Any

import torch
from bitsandbytes.nn import Linear8bitLt
from torch import Tensor, nn

DIGITS, BASE = 3, 254  # three int8 digits hold an activation to 23 bits of its row's largest
MOST_INTEGER_ROWS = 512  # more tokens share the cost of unpacking
CUDA_ROW_MULTIPLE = 32  # its integer product refuses some other heights


class WeightOnlyInt8(Linear8bitLt):
    """Its parent also rounds the activations, in a way that depends on the rest of the batch and on `training`, so PPO
    would sample from one distribution and train another. It also holds each input where checkpointing cannot free it.
    """

    # While sampling, one of these two spares each step the unpacking.
    multiplies_integers = False
    held: Tensor | None = None

    def forward(self, inputs: Tensor) -> Tensor:
        if self.multiplies_integers and inputs.numel() <= MOST_INTEGER_ROWS * self.in_features:
            return self.integer_product(inputs)
        return _FrozenProduct.apply(inputs, self)

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        return self.weight.data.to(dtype).mul_(self._steps[:, None]) if self.held is None else self.held.to(dtype)

    def integer_product(self, inputs: Tensor) -> Tensor:
        """The same product from the packed weight, with each activation written as int8 digits. It has no gradient."""
        rows = inputs.reshape(-1, self.in_features).float()
        unit = rows.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
        height = DIGITS * len(rows) + -DIGITS * len(rows) % (CUDA_ROW_MULTIPLE if rows.is_cuda else 1)
        digits, rest = rows.new_zeros(height, self.in_features, dtype=torch.int8), rows / unit
        for digit in digits[: DIGITS * len(rows)].chunk(DIGITS):
            digit.copy_(rest.round())
            rest = (rest - digit) * BASE
        first, second, third = torch._int_mm(digits, self.weight.data.T)[: DIGITS * len(rows)].float().chunk(DIGITS)
        outputs = first.add(second, alpha=1 / BASE).add_(third, alpha=1 / BASE**2).mul_(unit).mul_(self._steps)
        return (outputs if self.bias is None else outputs.add_(self.bias)).to(inputs.dtype).view(*inputs.shape[:-1], -1)

    @property
    def _steps(self) -> Tensor:
        """(outputs,) what one unit of each row of the packed weight stands for."""
        weight: Any = self.weight
        return (self.state.SCB if weight.SCB is None else weight.SCB) / 127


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
