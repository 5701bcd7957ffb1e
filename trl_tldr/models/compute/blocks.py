"""Attention over a packed row on any device: PyTorch's SDPA, once for each block of tokens that see one another."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.weak import WeakIdKeyDictionary

from trl_tldr.models.compute.attention import AttentionParams
from trl_tldr.models.compute.layout import Packing, spans_before
from trl_tldr.models.devices import send

# A block's completions have about half as many tokens as their prompt, within these limits. More would waste attention
# on one another, and fewer would copy the prompt more often.
LEAST_BLOCK_TOKENS, MOST_BLOCK_TOKENS = 64, 192

_BLOCKS = WeakIdKeyDictionary()  # by a pass's spans, so that its layers share their masks


class Block(NamedTuple):
    """A span, or several short ones that follow the same prompt."""

    length: int
    prompt: list[int]  # the numbers of the blocks that hold it
    mask: Tensor | None  # (length, the prompt's length + length) additive. None is plain causal attention


def by_blocks(packing: Packing, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
    attend: Any = _opaque if torch.compiler.is_compiling() else _attend
    return attend(query, key, value, packing.spans, *params)


def by_matrices(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, params: AttentionParams
) -> tuple[Tensor, Tensor]:
    """Attention written out in fp32, for (..., tokens, width) inputs. Returns each query's log-sum-exp too."""
    with torch.autocast(query.device.type, enabled=False):
        logits = (query.float() * params.scale) @ key.float().mT
        if params.softcap is not None:
            logits = (logits / params.softcap).tanh() * params.softcap
        weights = logits.add_(mask).softmax(-1)
        return (weights @ value.float()).to(query.dtype), logits.amax(-1) - weights.amax(-1).log()


def after_cached(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, params: AttentionParams) -> Tensor:
    """For a text's last tokens, by `mask_after`. The keys and values are (key heads, all its tokens, width)."""
    with torch.autocast(query.device.type, enabled=False):
        if _needs_all_heads(query, params):
            key, value = (part.repeat_interleave(query.shape[1] // len(part), 0) for part in (key, value))
        q, k, v = (part[None].to(mask.dtype) for part in (query.transpose(0, 1), key, value))
        return _one_block(q, k, v, mask, params).to(query.dtype)


def mask_after(cached: int, query: Tensor, params: AttentionParams) -> Tensor:
    return additive(_visible(cached, [len(query)], params.window, query.device), _attends_in(query))


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, spans: Tensor, scale: float, window: int | None, softcap: float | None
) -> Tensor:
    params = AttentionParams(scale, window, softcap)
    return _attend_to_blocks(query, key, value, _cached_blocks(spans, params, query), params)


def _attends_in(query: Tensor) -> torch.dtype:
    """A CPU's kernel for half precision is the slower one, above all in the backward pass."""
    return torch.promote_types(query.dtype, torch.float32) if query.is_cpu else query.dtype


def _cached_blocks(spans: Tensor, params: AttentionParams, query: Tensor) -> list[Block]:
    made = _BLOCKS.setdefault(spans, {})
    if (kind := (params.window, params.softcap, query.device, query.dtype)) not in made:
        made[kind] = _blocks(spans.view(-1, 2).tolist(), params, query.device, _attends_in(query))
    return made[kind]


def _attend_to_blocks(
    query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], params: AttentionParams
) -> Tensor:
    with torch.autocast(query.device.type, enabled=False):
        dtype = _attends_in(query)
        return _by_sdpa(query.to(dtype), key.to(dtype), value.to(dtype), blocks, params).to(query.dtype)


def _by_sdpa(query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], params: AttentionParams) -> Tensor:
    if key.shape[1] < query.shape[1] and _needs_all_heads(query, params):
        key, value = (part.repeat_interleave(query.shape[1] // part.shape[1], 1) for part in (key, value))

    lengths = [block.length for block in blocks]
    queries, keys, values = (whole.split(lengths) for whole in (query, key, value))
    outputs = []
    for own, (_, prompt, mask) in enumerate(blocks):
        seen = (torch.cat([parts[at] for at in (*prompt, own)]) if prompt else parts[own] for parts in (keys, values))
        q, k, v = (part.transpose(0, 1)[None] for part in (queries[own], *seen))
        outputs.append(_one_block(q, k, v, mask, params))
    return torch.cat(outputs)


def _needs_all_heads(query: Tensor, params: AttentionParams) -> bool:
    """Whether the kernel takes no grouped heads."""
    return params.softcap is not None or not query.is_cpu


def _one_block(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, params: AttentionParams) -> Tensor:
    """From (1, heads, tokens, width) inputs to (tokens, heads, width)."""
    if params.softcap is None:
        grouped = k.shape[1] < q.shape[1]
        output = scaled_dot_product_attention(q, k, v, mask, 0.0, mask is None, scale=params.scale, enable_gqa=grouped)
    else:
        assert mask is not None  # `_blocks` gives every block one under a soft cap
        output = by_matrices(q, k, v, mask, params)[0]
    return output.squeeze(0).transpose(0, 1)


def _blocks(spans: list[list[int]], params: AttentionParams, device: torch.device, dtype: torch.dtype) -> list[Block]:
    parents, before = {parent for _, parent in spans}, spans_before(spans)
    seen = [sum(spans[earlier][0] for earlier in own) for own in before]
    runs: list[list[int]] = []  # of neighbouring spans, by their numbers
    for number, (length, parent) in enumerate(spans):
        most = min(max(seen[number] // 2, LEAST_BLOCK_TOKENS), MOST_BLOCK_TOKENS)
        may_join = parent >= 0 and spans[number - 1][1] == parent and parents.isdisjoint((number - 1, number))
        if may_join and sum(spans[span][0] for span in runs[-1]) + length <= most:
            runs[-1].append(number)
        else:
            runs.append([number])

    blocks, block_of = list[Block](), {run[0]: block for block, run in enumerate(runs)}
    for run in runs:
        first, lengths = run[0], [spans[span][0] for span in run]
        is_causal = not seen[first] and params.softcap is None and lengths[0] <= (params.window or lengths[0])
        mask = None if is_causal else additive(_visible(seen[first], lengths, params.window, device), dtype)
        blocks.append(Block(sum(lengths), [block_of[span] for span in before[first]], mask))
    return blocks


def _visible(prompt: int, lengths: list[int], window: int | None, device: torch.device) -> Tensor:
    """(completion tokens, all tokens) for a prompt of this length, followed by completions of these."""
    owners = [0] * prompt + [number for number, length in enumerate(lengths, 1) for _ in range(length)]
    positions = [*range(prompt), *(prompt + at for length in lengths for at in range(length))]
    owner, position = send(torch.tensor([owners, positions], dtype=torch.int32), device)
    visible = ((owner == 0) | (owner == owner[prompt:, None])).tril(prompt)
    return visible if window is None else visible & (position[prompt:, None] - position < window)


# A compiler would unroll the loop over blocks, and so compile every pass anew. To it, this is one operation.
_opaque = torch.library.custom_op("trl_tldr::attention_by_blocks", _attend, mutates_args=())


@torch.library.custom_op("trl_tldr::attention_by_blocks_backward", mutates_args=())
def _opaque_backward(
    upstream: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    params = AttentionParams(scale, window, softcap)
    blocks = _cached_blocks(spans, params, query)  # inside `vjp`, torch 2.6 cannot read a tensor's values
    attend = partial(_attend_to_blocks, blocks=blocks, params=params)
    of_query, of_key, of_value = torch.func.vjp(attend, query, key, value)[1](upstream)
    return of_query.contiguous(), of_key.contiguous(), of_value.contiguous()


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.params = inputs[4:]


_opaque.register_fake(lambda query, _, value, *__: query.new_empty(*query.shape[:2], value.shape[2]))
_opaque_backward.register_fake(lambda _, *inputs: tuple(part.new_empty(part.shape) for part in inputs[:3]))
_opaque.register_autograd(
    lambda ctx, upstream: (*_opaque_backward(upstream, *ctx.saved_tensors, *ctx.params), None, None, None, None),
    setup_context=_keep_inputs,
)
