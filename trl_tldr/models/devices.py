"""Getting a pass onto its device."""

import os

import torch
from torch import Tensor

from trl_tldr.errors import UserError

PACK_VARIABLE = "TRL_TLDR_PACK"


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy from the host. A blocking copy would first wait for all the work queued on a GPU."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def packs_on(device: torch.device) -> bool:
    """Whether a pass is one row without padding. That launches a kernel per prompt, which a GPU may not repay."""
    choice = os.environ.get(PACK_VARIABLE, "")
    if choice not in ("", "0", "1"):
        raise UserError(f"{PACK_VARIABLE} is {choice!r}, but must be 1, 0 or unset.")
    return choice == "1" if choice else device.type == "cpu"
