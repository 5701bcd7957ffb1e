"""A model with its KV cache, growing a batch of responses a token at a time."""

import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from trl_tldr.models.compute.attention import shared_prompt_mask
from trl_tldr.models.compute.forward import layout_for, logits_at, passes_for
from trl_tldr.models.compute.layout import Layout
from trl_tldr.models.devices import send
from trl_tldr.models.inspection import computes_in, first_position
from trl_tldr.models.sequences import Sequences, Tokens, pad_right


class Decoder:
    """Responses are numbered as their prompts were. `growing` lists those that the latest logits belong to."""

    growing: Tensor

    def __init__(self, model: Any) -> None:
        self.model, (self.device, self.dtype) = model, computes_in(model)
        self.accepted = inspect.signature(type(model).forward).parameters
        names = (name for name in ("cache", "cache_params") if name in self.accepted)
        self.cache_name = next(names, "past_key_values")
        self.cache: Any = None

    def prefill(self, prompts: list[Tokens]) -> Tensor:
        """(growing, vocabulary) logits of the first tokens."""
        raise NotImplementedError

    def extend(self, latest: Tensor) -> Tensor:
        """Append the (responses,) latest tokens, and give the (growing, vocabulary) logits of the next."""
        raise NotImplementedError

    def drop(self, ended: list[bool]) -> None:
        """Stop computing the responses that have ended."""
        raise NotImplementedError


class PlainDecoder(Decoder):
    """For any model: a left-padded row for each response, in whatever cache the model makes."""

    def prefill(self, prompts: list[Tokens]) -> Tensor:
        self.responses, self.growing = list(range(len(prompts))), torch.arange(len(prompts), device=self.device)
        self.mask = send(pad_right([[1] * len(prompt) for prompt in prompts]).flip(1), self.device)
        return self._forward(send(pad_right([prompt[::-1] for prompt in prompts]).flip(1), self.device), self.mask)

    def extend(self, latest: Tensor) -> Tensor:
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        # With no attention layer, a model reads the mask as covering its new tokens alone.
        is_recurrent = set(getattr(self.model.config, "layer_types", None) or ()) == {"linear_attention"}
        return self._forward(latest.to(self.device)[self.growing, None], None if is_recurrent else self.mask)

    def drop(self, ended: list[bool]) -> None:
        kept = [row for row, response in enumerate(self.responses) if not ended[response]]
        if len(kept) < len(self.responses):
            rows = send(torch.tensor(kept), self.device)
            self.cache.reorder_cache(rows)
            self.responses = [self.responses[row] for row in kept]
            self.growing, self.mask = self.growing[rows], self.mask[rows]

    def _forward(self, tokens: Tensor, mask: Tensor | None) -> Tensor:
        positions = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :] + first_position(self.model)
        optional = {"position_ids": positions, "logits_to_keep": 1, self.cache_name: self.cache}
        inputs = {name: value for name, value in optional.items() if name in self.accepted}
        output = self.model(input_ids=tokens, attention_mask=mask, use_cache=True, **inputs)
        self.cache = output[self.cache_name]
        return output.logits[:, -1]


class SharedDecoder(Decoder):
    """For a model that shares prompts: a prompt's responses grow in one row of the cache, a token of each per step.

    `segments` says whose each cached token is, as in `shared_prompt_mask`.
    """

    def __init__(self, model: Any, response_length: int, max_tokens: int) -> None:
        super().__init__(model)
        self.response_length, self.max_tokens = response_length, max_tokens

    def prefill(self, prompts: list[Tokens]) -> Tensor:
        groups = defaultdict(list)
        for response, prompt in enumerate(prompts):
            groups[prompt].append(response)
        self._arrange(list(groups.values()))
        distinct, longest = Sequences(list(groups), [()] * len(groups)), max(map(len, groups))
        room = longest + self.response_length * max(map(len, self.rows))
        self.segments = send(pad_right([[0] * len(prompt) for prompt in groups], fill=-1), self.device)
        self.positions = send(torch.tensor([[len(prompt)] for prompt in groups]), self.device)

        layers: dict[int, _RoomyLayer] = {}
        logits: dict[int, Tensor] = {}
        for rows in passes_for([self.model], distinct, self.max_tokens):
            layout = layout_for(self.model, distinct.select(rows))
            ends = (divmod(last, layout.inputs["input_ids"].shape[1]) for last in layout.places[:, 0].tolist())
            spans = {
                row: (line, slice(at + 1 - len(distinct.prompts[row]), at + 1))
                for row, (line, at) in zip(rows, ends, strict=True)
            }
            layout.inputs.update(
                {self.cache_name: _Filler(layers, (len(groups), longest, room), spans), "use_cache": True}
            )
            logits.update(zip(rows, logits_at(self.model, layout, layout.places[:, 0]), strict=True))
        self.layers = [layers[number] for number in sorted(layers)]
        self.cache = Cache(layers=[*self.layers])
        return torch.stack([logits[row] for row, responses in enumerate(self.rows) for _ in responses])

    def extend(self, latest: Tensor) -> Tensor:
        width = self.owners.shape[1]
        self.segments = torch.cat([self.segments, torch.where(self.owners < 0, -1, self.owners + 1)], dim=1)
        inputs = {
            "input_ids": latest.to(self.device)[self.owners].clamp(min=0),
            "position_ids": self.positions.expand(-1, width),
            "attention_mask": shared_prompt_mask(self.segments, self.dtype, queries=width),
            self.cache_name: self.cache,
            "use_cache": True,
        }
        self.positions = self.positions + 1
        return logits_at(self.model, Layout(inputs, self.places, share=False), self.places)

    def drop(self, ended: list[bool]) -> None:
        rows = [[response for response in row if not ended[response]] for row in self.rows]
        if rows == self.rows:
            return
        # Rows from the end fill the gaps, so that the rest of the cache stays where it is.
        count = sum(map(bool, rows))
        fillers = (number for number in range(count, len(rows)) if rows[number])
        sources = [number if rows[number] else next(fillers) for number in range(count)]
        for layer in self.layers:
            layer.keep_rows(sources)
        kept = send(torch.tensor(sources), self.device)
        self.segments, self.positions = self.segments[kept], self.positions[kept]
        self._arrange([rows[number] for number in sources])

    def _arrange(self, rows: list[list[int]]) -> None:
        owners = pad_right(rows, fill=-1)
        places = (owners.flatten() >= 0).nonzero()[:, 0]
        self.rows, self.owners, self.places = rows, send(owners, self.device), send(places, self.device)
        self.growing = self.owners.flatten()[self.places]


class _Filler(DynamicCache):
    """Takes a cache's place in a pass of prompts. It keeps nothing, and copies each prompt to its row of `targets`."""

    def __init__(
        self, targets: dict[int, "_RoomyLayer"], sizes: tuple[int, int, int], spans: dict[int, tuple[int, slice]]
    ) -> None:
        super().__init__()
        self.targets, self.sizes, self.spans = targets, sizes, spans

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        computed = key_states, value_states
        if layer_idx not in self.targets:
            self.targets[layer_idx] = _RoomyLayer(computed, *self.sizes)
        for row, (line, span) in self.spans.items():
            for store, part in zip(self.targets[layer_idx].stores, computed, strict=True):
                store[row, :, : span.stop - span.start] = part[line, :, span]
        return computed


class _RoomyLayer(DynamicLayer):
    """One layer's (rows, heads, time, width) keys and values, with room to grow. Its parent copies all on each step."""

    def __init__(self, like: tuple[Tensor, Tensor], rows: int, length: int, room: int) -> None:
        super().__init__()
        self.stores = [part.new_empty(rows, part.shape[1], room, part.shape[3]) for part in like]
        self.length, self.is_initialized = length, True
        for part in self._expose():
            part.zero_()  # a mask does not hide a NaN

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        start, self.length = self.length, self.length + key_states.shape[2]
        for store, part in zip(self.stores, (key_states, value_states), strict=True):
            store[:, :, start : self.length] = part
        return self._expose()

    def keep_rows(self, sources: list[int]) -> None:
        for part in self._expose():
            for row in (row for row, source in enumerate(sources) if source != row):
                part[row] = part[sources[row]]
        self.stores = [store[: len(sources)] for store in self.stores]
        self._expose()

    def _expose(self) -> tuple[Tensor, Tensor]:
        self.keys, self.values = (store[:, :, : self.length] for store in self.stores)
        return self.keys, self.values
