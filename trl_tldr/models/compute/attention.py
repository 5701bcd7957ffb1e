"""The masks under which completions share a prompt, and attention that skips what they hide."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_map_only

METADATA = {"shape", "size", "ndim", "dim", "dtype", "device", "requires_grad", "grad", "is_floating_point"}


def shared_prompt_mask(segments: Tensor, dtype: torch.dtype, queries: int | None = None) -> Tensor:
    """Let a token see earlier tokens of the prompt and of its own segment.

    Args:
        segments: (rows, time) 0 on the prompt, 1, 2, ... on the completions and -1 on padding.
        dtype: Of the activations.
        queries: How many of the last tokens are new, if the others are in a KV cache.

    Returns:
        (rows, 1, queries, time) additive mask. Eager attention would misread a boolean one.
    """
    cached = segments.shape[1] - (queries or segments.shape[1])
    keys = segments[:, None, :]
    visible = ((keys == 0) | (keys == segments[:, cached:, None])).tril(cached)
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)[:, None]


class Block(NamedTuple):
    """Neighbouring tokens of a packed row. Without a prompt, they attend causally among themselves."""

    length: int
    prompt: int | None = None  # the number of the block that holds their prompt
    mask: Tensor | None = None  # (1, 1, length, the prompt's length + length)


class PackedMask(Tensor):
    """The (1, 1, time, time) additive mask of a row that holds many prompts, stored as its visible blocks.

    PyTorch's attention, given one, runs on each block alone. Any other use gets the whole mask, so a model that does
    something else with it is slow but right. As an input, the mask also reaches a layer that is being recomputed.
    """

    blocks: Sequence[Block]

    @classmethod
    def of(cls, blocks: Sequence[Block], device: torch.device, dtype: torch.dtype) -> "PackedMask":
        width = sum(block.length for block in blocks)
        mask = torch.full((), torch.nan, device=device, dtype=dtype).expand(1, 1, width, width).as_subclass(cls)
        mask.blocks = blocks
        return mask

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if function is scaled_dot_product_attention and len(args) == 3 and not kwargs.get("is_causal"):
                return kwargs["attn_mask"]._attend(*args, kwargs)
            if function is Tensor.detach:  # reentrant checkpointing
                return cls.of(args[0].blocks, args[0].device, args[0].dtype)
            if not _concerns_metadata(function):
                args, kwargs = tree_map_only(cls, cls._whole, (args, kwargs))
            return function(*args, **kwargs)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        # The kernel's results have time before heads in memory, and the model wants them that way too.
        lengths = [block.length for block in self.blocks]
        queries, keys, values = (whole.transpose(1, 2).split(lengths, 1) for whole in (query, key, value))
        outputs = []
        for own, block in enumerate(self.blocks):
            seen = (
                parts[own] if block.prompt is None else torch.cat([parts[block.prompt], parts[own]], 1)
                for parts in (keys, values)
            )
            inputs: list[Any] = [part.transpose(1, 2) for part in (queries[own], *seen)]
            visible: dict[str, Any] = {"attn_mask": block.mask, "is_causal": block.mask is None}
            outputs.append(scaled_dot_product_attention(*inputs, **options | visible).transpose(1, 2))
        return torch.cat(outputs, 1).transpose(1, 2)

    def _whole(self) -> Tensor:
        whole = torch.full(self.shape, torch.finfo(self.dtype).min, device=self.device, dtype=self.dtype)
        lengths = [block.length for block in self.blocks]
        for own, (block, queries) in enumerate(zip(self.blocks, whole.split(lengths, 2), strict=True)):
            keys = queries.split(lengths, 3)
            if block.prompt is None or block.mask is None:
                keys[own].triu_(1)
            else:
                keys[block.prompt].zero_()
                keys[own].copy_(block.mask[..., -block.length :])
        return whole


def _concerns_metadata(function: Any) -> bool:
    is_property = function.__name__ in ("__get__", "__set__")
    name = function.__self__.__name__ if is_property else function.__name__
    return name in METADATA
