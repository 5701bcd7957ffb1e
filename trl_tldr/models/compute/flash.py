"""Attention over a packed row in one call of FlashAttention, which PyTorch ships for half precision on CUDA."""

import inspect

import torch
from torch import Tensor

from trl_tldr.models.compute.attention import AttentionParams
from trl_tldr.models.compute.layout import Packing

try:
    from torch.nn.attention.varlen import varlen_attn

    ARGUMENTS = frozenset(inspect.signature(varlen_attn).parameters)  # they differ between releases
except ImportError:
    ARGUMENTS = frozenset()

WIDEST_HEAD = 256


def by_flash(packing: Packing, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
    """FlashAttention lines a span's last query up with its last key, so a completion sees the whole of its prompt."""
    if packing.key_index is not None:
        key, value = key.index_select(0, packing.key_index), value.index_select(0, packing.key_index)
    grouped = {"enable_gqa": True} if "enable_gqa" in ARGUMENTS else {}
    return varlen_attn(  # type: ignore[return-value]
        query.contiguous(),  # the output takes its layout, and the layer wants that one
        key,
        value,
        packing.query_offsets,
        packing.key_offsets,
        packing.longest_query,
        packing.longest_key,
        scale=params.scale,
        window_size=(-1 if params.window is None else params.window - 1, 0),
        **grouped,  # type: ignore[arg-type]
    )


def why_no_flash(
    device: torch.device, dtype: torch.dtype, key_width: int, value_width: int, params: AttentionParams
) -> str | None:
    if "window_size" not in ARGUMENTS:
        return f"PyTorch {torch.__version__} has no fitting `varlen_attn`, which came in 2.11"
    if not _has_flash(device):
        return "it needs an NVIDIA GPU, Ampere or later"
    if dtype not in (torch.float16, torch.bfloat16):
        return "it needs bf16 or fp16"
    if key_width != value_width or key_width % 8 or key_width > WIDEST_HEAD:
        return f"it needs heads of one width, a multiple of 8 up to {WIDEST_HEAD}"
    return None if params.softcap is None else "the model caps its attention logits"


def _has_flash(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)
    backend = torch._C._dispatch_key_for_device(device.type)  # type: ignore[attr-defined]
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::_flash_attention_forward", backend)
