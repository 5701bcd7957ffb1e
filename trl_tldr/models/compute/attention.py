"""The seam between transformers' attention layers and our kernels.

For the length of a pass, a model's layers call `attend`. The pass gives the model an `Attention` as a keyword argument,
which transformers hands down to it. That is a kernel over a packed row in training, and a KV cache in sampling.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

NAME, UNCAPPED = "trl_tldr", "trl_tldr_uncapped"
KEYWORD = "packed_attention"


class AttentionParams(NamedTuple):
    """What a layer asks of attention, beyond being causal."""

    scale: float
    window: int | None = None  # a token sees this many, itself included
    softcap: float | None = None


Attention = Callable[
    [Tensor, Tensor, Tensor, AttentionParams], Tensor
]  # queries, keys, values: each (tokens, heads, width)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """From (1, heads, tokens, width) inputs to a (1, tokens, heads, width) output, as transformers has them."""
    if KEYWORD not in others:
        raise NotImplementedError("the model does not pass keyword arguments on to its attention")
    extras = (attention_mask, others.get("position_bias"), others.get("s_aux"))
    if dropout or any(extra is not None for extra in extras):
        raise NotImplementedError("the model's attention has a mask, a bias, sinks or dropout of its own")
    device = query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else value.dtype
    parts = (part.squeeze(0).transpose(0, 1) for part in (query, key, value))
    query, key, value = (part.to(dtype, memory_format=torch.contiguous_format) for part in parts)
    params = AttentionParams(query.shape[2] ** -0.5 if scaling is None else scaling, sliding_window or None, softcap)
    return others[KEYWORD](query, key, value, params)[None], None


def attend_uncapped(*args: Any, softcap: float | None = None, **kwargs: Any) -> tuple[Tensor, None]:
    """Stands in for transformers' SDPA, which in its older releases ignores a model's soft cap."""
    return attend(*args, **kwargs)


AttentionInterface.register(NAME, attend)
AttentionInterface.register(UNCAPPED, attend_uncapped)


@contextmanager
def attending(backbone: Any) -> Iterator[None]:
    """Have a model's layers call `attend`. Its own setting comes back afterwards, so nothing else ever sees ours."""
    config = backbone.config.get_text_config()
    own = config._attn_implementation
    config._attn_implementation = UNCAPPED if own in ("sdpa", UNCAPPED) else NAME
    # Given no mask, GPT-2 and its kin would search the tokens for padding, which makes the host wait for the device.
    backbone.warn_if_padding_and_no_attention_mask = lambda *_: None
    try:
        yield
    finally:
        config._attn_implementation = own
        vars(backbone).pop("warn_if_padding_and_no_attention_mask", None)


@contextmanager
def without_cudnn() -> Iterator[None]:
    """cuDNN's attention plans anew for every shape, and no two passes have the same."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
