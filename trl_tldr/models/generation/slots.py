"""The fast decoder: fixed slots over a fixed cache, where a waiting response takes a slot as soon as one ends."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import torch
from torch import Tensor

from trl_tldr.models.compute.attention import KEYWORD
from trl_tldr.models.compute.costs import DONE, operations_per_token
from trl_tldr.models.compute.forward import layout_for, logits_at
from trl_tldr.models.compute.layers import layer_options
from trl_tldr.models.compute.layout import Layout
from trl_tldr.models.compute.passes import passes_for
from trl_tldr.models.devices import send
from trl_tldr.models.generation.cache import (
    CacheShape,
    Continuation,
    ContinuationAttention,
    LayerCache,
    StepAttention,
    Store,
    storing_prompts,
)
from trl_tldr.models.generation.decoder import Decoder
from trl_tldr.models.generation.graphs import GraphCapture
from trl_tldr.models.generation.state import GenerationState
from trl_tldr.models.sequences import Sequences, Tokens, pad_right

Item = TypeVar("Item")


def cache_shape_for(prompts: Sequence[Tokens], response_length: int, most_slots: int, most_tokens: float) -> CacheShape:
    """The largest cache within these limits, or that of one response."""
    groups, longest = Counter(prompts), max(map(len, prompts))

    def with_slots(slots: int) -> CacheShape:
        # A prompt keeps its row until its last response ends, so to keep the slots full takes twice the rows.
        rows = min(len(groups), slots, -(-2 * slots * len(groups) // len(prompts)))
        return CacheShape(slots, rows, min(max(groups.values()), slots), response_length, longest)

    shapes = map(with_slots, range(min(most_slots, len(prompts)), 1, -1))
    return next((shape for shape in shapes if shape.tokens <= most_tokens), with_slots(1))


def _places_of(prompts: Sequence[Tokens], rows: Tensor, layout: Layout) -> Tensor:
    """For `storing_prompts`. An opening that the prompts share is in the pass once, and goes into each one's row."""
    lengths = torch.tensor([*map(len, prompts)])
    times = torch.cat([torch.arange(len(prompt)) for prompt in prompts])
    offsets = (layout.token_indices[:, 0] + 1 - lengths).repeat_interleave(lengths)
    return torch.stack([rows.repeat_interleave(lengths), times, times + offsets * (times >= layout.opening)])


class SlotDecoder(Decoder):
    """Growing responses fill the first slots, and their prompts the first rows.

    Args:
        pass_tokens: The most that are read at once when prompts come in.
        capture: With it, every step covers the whole cache and is a replay of the first. Without it, the same step
            covers only the part in use.
    """

    def __init__(
        self,
        model: Any,
        prompts: Sequence[Tokens],
        state: GenerationState,
        shape: CacheShape,
        cache: list[LayerCache],
        pass_tokens: int,
        capture: GraphCapture | None = None,
    ) -> None:
        super().__init__(model, prompts, state, shape.slots)
        self.shape, self.cache, self.pass_tokens, self.capture = shape, cache, pass_tokens, capture
        self.replay: Callable[[], None] | None = None
        self.groups = defaultdict(list)
        for entry, prompt in enumerate(prompts):
            self.groups[prompt].append(entry)
        self.held: list[Tokens] = []  # the prompt of each row
        self.rows = torch.zeros_like(self.entries)
        self.prompt_lengths = torch.ones(shape.rows, dtype=torch.long, device=self.device)

    def admit(self) -> None:
        growing, held, first_new = list(self.growing), set(self.held), len(self.held)
        while self.waiting and len(growing) < self.size:
            if (prompt := self.prompts[self.waiting[0]]) not in held:
                if len(held) == self.shape.rows:
                    break
                held.add(prompt)
                self.held.append(prompt)
            growing.append(self.waiting.popleft())
        if growing != self.growing:
            self._read_prompts(first_new)
            self._seat(growing)

    def keep(self, kept: list[bool]) -> None:
        growing = self._close_gaps(self.growing, kept, (layer.responses for layer in self.cache))
        needed = {self.prompts[entry] for entry in (*growing, *islice(self.waiting, 1))}
        is_needed = [prompt in needed for prompt in self.held]
        self.held = self._close_gaps(self.held, is_needed, (layer.prompts for layer in self.cache))
        self._seat(growing)

    def step(self, longest: int) -> None:
        if self.capture is None:
            self._step(self.in_use._replace(response_length=longest))
        elif self.replay is None:
            self.replay = self.capture(partial(self._step, self.shape))
        else:
            self.replay()
            DONE.tokens += len(self.growing)
            DONE.operations += len(self.growing) * operations_per_token(self.model)

    def read_replies(self, replies: Mapping[int, Tokens]) -> None:
        """Append each to its entry's response, which has ended, and draw the next token."""
        passes: list[list[Continuation]] = []
        room = 0
        for entry, reply in replies.items():
            prompt, so_far = self.prompts[entry], self.state.tokens_of(entry)
            self.state.append(entry, len(so_far), reply)
            unread = (so_far[-1], *reply)  # the model has yet to read the token that ended the turn
            if len(unread) > room:
                passes.append([])
                room = self.pass_tokens
            room -= len(unread)
            slot, row = self.growing.index(entry), self.held.index(prompt)
            passes[-1].append(Continuation(slot, row, len(prompt), len(so_far) - 1, unread))
        for continuations in passes:
            self._read_continuations(continuations)

    def close(self) -> None:
        if self.capture is not None:
            self.logits, self.replay = torch.empty(0), None  # the latest logits lie in the graph's memory
            self.capture.release()

    def _step(self, shape: CacheShape) -> None:
        entries, rows = self.entries[: shape.slots], self.rows[: shape.slots]
        times = self.state.lengths[entries] - 1
        attention = StepAttention(self.cache, shape, rows, self.prompt_lengths[: shape.rows], times)
        inputs = {"input_ids": self.state.latest(entries)[None], "position_ids": attention.positions[None]}
        self.logits = self._logits(Layout(inputs | {"use_cache": False, KEYWORD: attention}, entries), None)
        self.state.draw(entries, self.logits)

    def _read_prompts(self, first_row: int) -> None:
        """Fill the rows from this one on, and draw the first token of all their responses, the waiting ones too."""
        new = Sequences(self.held[first_row:], [()] * (len(self.held) - first_row))
        for numbers in passes_for([self.model], new, self.pass_tokens):
            part = new.select(numbers)
            layout = layout_for(self.model, part)
            places = _places_of(part.prompts, torch.tensor(numbers) + first_row, layout)
            attention = storing_prompts(layout.inputs[KEYWORD], iter(self.cache), send(places, self.device))
            logits = self._logits(
                replace(layout, inputs=layout.inputs | {KEYWORD: attention}), layout.token_indices[:, 0]
            )
            pairs = [(entry, line) for line, prompt in enumerate(part.prompts) for entry in self.groups[prompt]]
            for some in send(torch.tensor(pairs), self.device).split(self.size):
                self.state.draw(some[:, 0], logits[some[:, 1]])

    def _read_continuations(self, continuations: list[Continuation]) -> None:
        attention = ContinuationAttention(self.cache, continuations, self.device)
        tokens = send(torch.tensor([[token for part in continuations for token in part.tokens]]), self.device)
        inputs = {
            "input_ids": tokens,
            "position_ids": attention.positions[None],
            "use_cache": False,
            KEYWORD: attention,
        }
        lasts = torch.tensor([len(part.tokens) for part in continuations]).cumsum(0) - 1
        logits = self._logits(Layout(inputs, lasts), lasts)
        self.state.draw(send(torch.tensor([self.growing[part.slot] for part in continuations]), self.device), logits)

    def _logits(self, layout: Layout, token_indices: Tensor | None) -> Tensor:
        with layer_options([self.model], compiler=None):  # this attention writes to the cache, a layer at a time
            return logits_at(self.model, layout, token_indices)

    def _seat(self, growing: list[int]) -> None:
        super()._seat(growing)
        row_of = {prompt: row for row, prompt in enumerate(self.held)}
        rows, lengths = [row_of[self.prompts[entry]] for entry in growing], [*map(len, self.held)]
        self.rows.copy_(send(pad_right([rows], self.size)[0], self.device))
        self.prompt_lengths.copy_(send(pad_right([lengths], self.shape.rows, fill=1)[0], self.device))
        slots_per_prompt = max(Counter(rows).values(), default=0)
        self.in_use = CacheShape(
            len(rows), len(lengths), slots_per_prompt, self.shape.response_length, max(lengths, default=0)
        )

    def _close_gaps(self, items: list[Item], kept: list[bool], stores: Iterable[Store]) -> list[Item]:
        """Those from the end move into the gaps, so that the rest of the cache stays where it is."""
        count = sum(kept)
        gaps = [at for at in range(count) if not kept[at]]
        moves = dict(zip(gaps, (at for at in range(count, len(items)) if kept[at]), strict=True))
        if moves:
            targets, sources = send(torch.tensor([[*moves], [*moves.values()]]), self.device)
            for store in stores:
                for part in store:
                    part[targets] = part[sources]
        return [items[moves.get(at, at)] for at in range(count)]
