"""Training a model that was loaded in half precision, in which small updates would vanish."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trl_tldr.models.compute.layers import layers_of
from trl_tldr.models.inspection import COMPUTES_IN, backbone_of, unwrap_model
from trl_tldr.models.sharding import is_sharded
from trl_tldr.models.weights.quantization import quantization_of

HALVES = (torch.float16, torch.bfloat16)


def widen_trained(model: nn.Module) -> bool:
    """Make the weights that train fp32, in place. Returns whether the whole model has become so."""
    narrow = {weight for weight in model.parameters() if weight.requires_grad and weight.dtype in HALVES}
    if not narrow or is_sharded(model):
        return False
    if all(weight in narrow or weight.dtype not in HALVES for weight in model.parameters()):
        model.float()
        return True
    # The frozen weights stay narrow, and so do the activations, so these are rounded for each use.
    for module in model.modules():
        if not narrow.isdisjoint(module.parameters(recurse=False)):
            _Casting(module, [module], next(iter(narrow)).dtype if isinstance(module, nn.Embedding) else None)
    for weight in narrow:
        weight.data = weight.data.float()
    return False


def computing_in_fp32(frozen: Any) -> Any:
    """The frozen model, which stays narrow but is widened a layer at a time, so that it equals a widened policy."""
    backbone = backbone_of(frozen)
    is_narrow = any(weight.dtype in HALVES for weight in frozen.parameters())
    if not is_narrow or quantization_of(frozen) or is_sharded(frozen) or hasattr(backbone, COMPUTES_IN):
        return frozen
    setattr(backbone, COMPUTES_IN, torch.float32)
    inside = {module for layer in layers_of(backbone) for module in layer.modules()}
    for layer in layers_of(backbone):
        _Casting(layer, list(layer.modules()), torch.float32)
    for module in unwrap_model(frozen).modules():
        if module not in inside and module._parameters:
            _Casting(module, [module], torch.float32)
    return frozen


class _Casting:
    """While `module` runs, the weights of `owners` are of this type, or without one of its input's."""

    def __init__(self, module: nn.Module, owners: list[nn.Module], dtype: torch.dtype | None) -> None:
        self.owners, self.dtype, self.held = owners, dtype, list[tuple[nn.Module, str, Tensor]]()
        module.register_forward_pre_hook(self.cast)
        module.register_forward_hook(self.restore, always_call=True)

    def _weights(self) -> Iterator[tuple[nn.Module, str, Tensor]]:
        for owner in self.owners:
            yield from ((owner, name, weight) for name, weight in owner._parameters.items() if weight is not None)

    def cast(self, _: nn.Module, inputs: tuple[Any, ...]) -> None:
        given = (part.dtype for part in inputs if isinstance(part, Tensor) and part.is_floating_point())
        if (dtype := self.dtype or next(given, None)) is not None:
            self.held = [entry for entry in self._weights() if entry[2].is_floating_point()]
            for owner, name, weight in self.held:
                owner._parameters[name] = weight.to(dtype)  # type: ignore[assignment]

    def restore(self, *_: Any) -> None:
        for owner, name, weight in self.held:
            owner._parameters[name] = weight  # type: ignore[assignment]
        self.held = []
