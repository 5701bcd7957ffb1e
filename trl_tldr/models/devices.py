"""Getting a pass, or a model, onto its device."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trl_tldr.errors import UserError

PACK_VARIABLE = "TRL_TLDR_PACK"


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host. A blocking copy would first wait for all the work queued on a GPU."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def was_placed_on_loading(model: nn.Module) -> bool:
    return bool(getattr(model, "is_quantized", False) or getattr(model, "hf_device_map", None))


def placed(model: Any, device: torch.device | str) -> Any:
    return model if was_placed_on_loading(model) else model.to(device)


@contextmanager
def visiting(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Bring a frozen model to the device for a while. The host keeps its copy, so nothing travels back."""
    at_home = {tensor: tensor.data for tensor in (*model.parameters(), *model.buffers())}
    try:
        for tensor, data in at_home.items():
            tensor.data = send(data, device)
        yield
    finally:
        for tensor, data in at_home.items():
            tensor.data = data


def packs_on(device: torch.device) -> bool:
    """Whether a pass is one row without padding. That launches a kernel per prompt, which a GPU may not repay."""
    choice = os.environ.get(PACK_VARIABLE, "")
    if choice not in ("", "0", "1"):
        raise UserError(f"{PACK_VARIABLE} is {choice!r}, but must be 1, 0 or unset.")
    return choice == "1" if choice else device.type == "cpu"
