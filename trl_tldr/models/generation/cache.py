"""The KV cache of the slot decoder, and a decoding step's attention over it.

A prompt's keys lie once in a row of the prompt store, and each slot has its own response's. A step attends to the two
apart, a prompt's slots all at once, and merges the results by their log-sum-exps.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from trl_tldr.models.compute.attention import Attention, AttentionParams
from trl_tldr.models.compute.blocks import additive, after_cached, by_matrices, mask_after
from trl_tldr.models.compute.routes import AttentionSpec
from trl_tldr.models.devices import send
from trl_tldr.models.sequences import Tokens


class CacheShape(NamedTuple):
    """The sizes of a cache, or of the part of it that a step reads."""

    slots: int
    rows: int
    slots_per_prompt: int  # the most slots of one prompt
    response_length: int
    prompt_length: int

    @property
    def tokens(self) -> int:
        return self.slots * self.response_length + self.rows * self.prompt_length


class Store(NamedTuple):
    keys: Tensor  # (rows or slots, heads, time, width)
    values: Tensor

    def write(self, rows: Tensor, times: Tensor, key: Tensor, value: Tensor) -> None:
        self.keys[rows, :, times], self.values[rows, :, times] = key.to(self.keys), value.to(self.values)


class LayerCache(NamedTuple):
    prompts: Store
    responses: Store
    by_flash: bool


def cache_dtype(device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """A CPU attends in fp32, and to widen the cache in every step would take longer than the attention."""
    return torch.promote_types(dtype, torch.float32) if device.type == "cpu" else dtype


def new_cache(
    specs: list[AttentionSpec], shape: CacheShape, flash: bool, device: torch.device, dtype: torch.dtype
) -> list[LayerCache]:
    """It starts as zeros, because a mask does not hide a NaN."""

    def store(spec: AttentionSpec, rows: int, time: int, by_flash: bool) -> Store:
        sizes = (rows, time, spec.key_heads) if by_flash else (rows, spec.key_heads, time)  # as each kernel reads them
        parts = (torch.zeros(*sizes, width, device=device, dtype=dtype) for width in (spec.key_width, spec.value_width))
        return Store(*(part.transpose(1, 2) if by_flash else part for part in parts))

    layers = []
    for spec in specs:
        # A window starts at another place of the prompt for each slot, which only a mask can say.
        by_flash = flash and (spec.params.window or torch.inf) >= shape.prompt_length + shape.response_length
        sizes = (shape.rows, shape.prompt_length), (shape.slots, shape.response_length)
        layers.append(LayerCache(store(spec, *sizes[0], by_flash), store(spec, *sizes[1], by_flash), by_flash))
    return layers


def storing_prompts(attention: Attention, layers: Iterator[LayerCache], places: Tensor) -> Attention:
    """For one pass of prompts: also store their keys.

    Args:
        places: (3, all prompts' tokens) the row and the time of each, and its index in the pass.
    """
    rows, times, indices = places

    def attend(query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        next(layers).prompts.write(rows, times, key[indices], value[indices])
        return attention(query, key, value, params)

    return attend


class Continuation(NamedTuple):
    """Further tokens of the response in a slot."""

    slot: int
    row: int
    prompt_length: int
    start: int  # the place of the first in its response
    tokens: Tokens

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)


class ContinuationAttention:
    """For one pass of continuations, side by side. Each is stored in its slot, and reads what that holds already."""

    def __init__(self, layers: list[LayerCache], continuations: list[Continuation], device: torch.device) -> None:
        self.layers, self.continuations = iter(layers), continuations
        places = [
            (part.slot, time, part.prompt_length + time)
            for part in continuations
            for time in range(part.start, part.end)
        ]
        self.slots, self.times, self.positions = send(torch.tensor(places), device).unbind(1)
        self._masks: dict[tuple[int, int | None], Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        layer = next(self.layers)
        layer.responses.write(self.slots, self.times, key, value)
        outputs = []
        queries = query.split([len(part.tokens) for part in self.continuations])
        for part, own in zip(self.continuations, queries, strict=True):
            keys, values = (
                torch.cat([prompts[part.row, :, : part.prompt_length], responses[part.slot, :, : part.end]], 1)
                for prompts, responses in zip(layer.prompts, layer.responses, strict=True)
            )
            if (kind := (part.slot, params.window)) not in self._masks:
                self._masks[kind] = mask_after(part.prompt_length + part.start, own, params)
            outputs.append(after_cached(own, keys, values, self._masks[kind], params))
        return torch.cat(outputs)


class StepAttention:
    """For one step, of a token for each slot. Nothing here reads a value, so that the step can be captured.

    Args:
        rows: (slots,) the row of each slot's prompt. Idle slots come last, and may have any.
        prompt_lengths: (rows,)
        times: (slots,) the place of this token in its response.
    """

    def __init__(
        self, layers: list[LayerCache], shape: CacheShape, rows: Tensor, prompt_lengths: Tensor, times: Tensor
    ) -> None:
        self.layers, self.shape = iter(layers), shape
        self.rows, self.prompt_lengths, self.times = rows, prompt_lengths, times
        self.positions = prompt_lengths[rows] + times
        self.slots = self._count(shape.slots)
        sorted_rows, self.by_row = rows.sort(stable=True)
        self.row_starts = torch.searchsorted(sorted_rows, self._count(shape.rows + 1))
        self.ranks = torch.empty_like(rows).scatter_(0, self.by_row, self.slots)
        self._masks: dict[int | None, tuple[Tensor, Tensor]] = {}
        self._spans: dict[int, tuple[tuple[Tensor, ...], ...]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        layer = next(self.layers)
        layer.responses.write(self.slots, self.times, key, value)
        query = query.unflatten(1, (key.shape[1], -1))  # (slots, key heads, query heads for each, width)
        attend = self._by_flash if layer.by_flash else self._by_masks
        (own, own_weight), (shared, shared_weight) = attend(layer, query, params)
        prompt_share = (shared_weight - own_weight).sigmoid()[..., None]
        return own.float().lerp(shared.float(), prompt_share).to(query.dtype).flatten(1, 2)

    def _by_masks(self, layer: LayerCache, query: Tensor, params: AttentionParams) -> list[list[Tensor]]:
        slots, rows, slots_per_prompt, response_length, prompt_length = self.shape
        if params.window not in self._masks:
            self._masks[params.window] = self._masks_for(params.window, query.shape[2])
        own_mask, prompt_mask = self._masks[params.window]
        keys, values = (part[:slots, :, :response_length] for part in layer.responses)
        own = by_matrices(query, keys, values, own_mask, params)
        keys, values = (part[:rows, :, :prompt_length] for part in layer.prompts)
        shared = by_matrices(query[self._seated].transpose(1, 2).flatten(2, 3), keys, values, prompt_mask, params)
        return [list(own), [part.unflatten(2, (slots_per_prompt, -1))[self.rows, :, self._seats] for part in shared]]

    def _masks_for(self, window: int | None, heads_per_key: int) -> tuple[Tensor, Tensor]:
        ages = self.times[:, None] - self._count(self.shape.response_length)
        times = self._count(self.shape.prompt_length)
        own, shared = ages >= 0, (times < self.prompt_lengths[:, None])[:, None]
        if window is not None:
            positions = self.positions[self._seated].repeat_interleave(heads_per_key, 1)
            own, shared = own & (ages < window), shared & (positions[..., None] - times < window)
        return additive(own[:, None, None], torch.float32), additive(shared[:, None], torch.float32)

    @cached_property
    def _seated(self) -> Tensor:
        """(rows, seats) each row's slots, followed by others whose results are not read."""
        return self.by_row[
            (self.row_starts[:-1, None] + self._count(self.shape.slots_per_prompt)).clamp(max=len(self.rows) - 1)
        ]

    @cached_property
    def _seats(self) -> Tensor:
        return (self.ranks - self.row_starts[self.rows]).clamp(max=self.shape.slots_per_prompt - 1)

    def _by_flash(self, layer: LayerCache, query: Tensor, params: AttentionParams) -> list[list[Tensor]]:
        """A key head's query heads go in as further queries, so its keys are read once."""
        per_key = query.shape[2]
        if per_key not in self._spans:
            own_spans = self._spans_of(self._count(len(query) + 1) * per_key, layer.responses, self.times + 1)
            self._spans[per_key] = (
                own_spans,
                self._spans_of(self.row_starts * per_key, layer.prompts, self.prompt_lengths),
            )
        own_spans, prompt_spans = self._spans[per_key]
        own = _flash(query, layer.responses, own_spans, per_key, params)
        shared = _flash(query[self.by_row], layer.prompts, prompt_spans, len(query) * per_key, params)
        return [own, [part[self.ranks] for part in shared]]

    def _spans_of(self, query_starts: Tensor, store: Store, used: Tensor) -> tuple[Tensor, ...]:
        return query_starts.int(), (self._count(len(used) + 1) * store.keys.shape[2]).int(), used.int()

    def _count(self, size: int) -> Tensor:
        return torch.arange(size, device=self.rows.device)


def _flash(
    query: Tensor, store: Store, spans: tuple[Tensor, ...], most_queries: int, params: AttentionParams
) -> list[Tensor]:
    """`varlen_attn` takes the used lengths only in PyTorch's later releases. The operator under it does in all."""
    (query_starts, key_starts, used), (slots, _, per_key, _) = spans, query.shape
    keys, values = (part[: len(used)].transpose(1, 2).flatten(0, 1) for part in store)
    inputs = query.transpose(1, 2).flatten(0, 1), keys, values, query_starts, key_starts
    output, weights, *_ = torch.ops.aten._flash_attention_forward(
        *inputs, max(most_queries, 2), store.keys.shape[2], 0.0, False, False, scale=params.scale, seqused_k=used
    )
    return [part.unflatten(0, (slots, per_key)).transpose(1, 2) for part in (output, weights.T)]
