"""Sampling from exactly the distribution that is scored: softmax(logits / temperature), and nothing else.

`generate` would add top-k and whatever the checkpoint's generation config holds.
"""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trl_tldr.models.inspection import bare, computes_in, evaluation_mode, require_positions, shares_prompts
from trl_tldr.models.layout import arrange_rows, shared_prompt_mask
from trl_tldr.models.sequences import Sequences, Tokens, pad_right


def draw_noise(count: int, length: int, seed: Sequence[int]) -> Tensor:
    """(count, length) uniform numbers, one for every token that `sample` may draw.

    Drawing them beforehand makes a response independent of how prompts are batched or spread over devices.
    """
    return torch.from_numpy(np.random.default_rng(seed).random((count, length), dtype=np.float32))


@torch.no_grad()
def sample(
    model: nn.Module,
    prompts: Sequence[Tokens],
    noise: Tensor,
    temperature: float,
    stop_tokens: Collection[int],
    batch_size: int,
    progress: Callable[[int], object] | None = None,
) -> list[Tokens]:
    """One response per prompt, of at most `noise.shape[1]` tokens. A stop token ends a response and is part of it."""
    require_positions(model, max(map(len, prompts), default=0) + noise.shape[1])
    order = sorted(range(len(prompts)), key=lambda i: (len(prompts[i]), prompts[i]))
    responses: dict[int, Tokens] = {}
    with evaluation_mode(model):  # gradient checkpointing turns the KV cache off in training mode
        for start in range(0, len(order), batch_size):
            chunk = order[start : start + batch_size]
            sampled = _sample_batch(bare(model), [prompts[i] for i in chunk], noise[chunk], temperature, stop_tokens)
            responses.update(zip(chunk, sampled, strict=True))
            if progress is not None:
                progress(len(chunk))
    return [responses[i] for i in range(len(prompts))]


def pick_tokens(logits: Tensor, noise: Tensor, temperature: float) -> Tensor:
    """Invert each row's cumulative distribution at its uniform number: (rows, vocabulary), (rows,) -> (rows,)."""
    cumulative = (logits.float() / max(temperature, 1e-7)).softmax(1).cumsum(1)
    tokens = torch.searchsorted(cumulative, noise[:, None] * cumulative[:, -1:], right=True)[:, 0]
    return tokens.clamp(max=logits.shape[1] - 1)


def _sample_batch(
    model: nn.Module, prompts: list[Tokens], noise: Tensor, temperature: float, stop_tokens: Collection[int]
) -> list[Tokens]:
    """A prompt's responses grow in one row of the KV cache, a token of each per step, so its keys are stored once."""
    rows = [
        [*row.completions[()]] for row in arrange_rows(Sequences(prompts, [()] * len(prompts)), shares_prompts(model))
    ]
    decoder = _Decoder(model)
    logits = decoder.prefill([prompts[row[0]] for row in rows])[[n for n, row in enumerate(rows) for _ in row]]
    responses: list[list[int]] = [[] for _ in prompts]
    noise = noise.to(logits.device)

    for step in range(noise.shape[1]):
        active = [entry for row in rows for entry in row]
        for entry, token in zip(active, pick_tokens(logits, noise[active, step], temperature).tolist(), strict=True):
            responses[entry].append(token)
        rows = [[entry for entry in row if responses[entry][-1] not in stop_tokens] for row in rows]
        if not any(rows) or step + 1 == noise.shape[1]:
            break
        if not all(rows):
            decoder.keep_rows([number for number, row in enumerate(rows) if row])
            rows = [row for row in rows if row]
        logits = decoder.extend(rows, [[responses[entry][-1] for entry in row] for row in rows])
    return [tuple(response) for response in responses]


class _Decoder:
    """A model with its KV cache. `segments` says whose each cached token is, as in `shared_prompt_mask`."""

    def __init__(self, model: Any) -> None:
        self.model, (self.device, self.dtype) = model, computes_in(model)
        self.accepted = inspect.signature(type(model).forward).parameters
        self.cache_name = next(name for name in ("cache", "cache_params", "past_key_values") if name in self.accepted)
        self.cache: Any = None
        self.has_shared_rows = False

    def prefill(self, prompts: list[Tokens]) -> Tensor:
        """(prompts, vocabulary) logits of each prompt's next token."""
        tokens = pad_right([prompt[::-1] for prompt in prompts]).flip(1).to(self.device)
        self.segments = pad_right([[0] * len(prompt) for prompt in prompts], fill=-1).flip(1).to(self.device)
        mask = (self.segments == 0).long()
        self.positions = mask.sum(1, keepdim=True) - 1
        return self._forward(tokens, mask, (mask.cumsum(1) - 1).clamp(min=0), keep=1)[:, 0]

    def extend(self, entries: list[list[int]], tokens: list[list[int]]) -> Tensor:
        """Add a token to each of each row's responses. Returns their (responses, vocabulary) logits."""
        owners = pad_right([[entry + 1 for entry in row] for row in entries], fill=-1)
        width = owners.shape[1]
        self.segments = torch.cat([self.segments, owners.to(self.device)], dim=1)
        self.positions = self.positions + 1
        self.has_shared_rows |= width > 1
        if self.has_shared_rows:
            mask = shared_prompt_mask(self.segments, self.dtype, queries=width)
        elif set(getattr(self.model.config, "layer_types", None) or ()) == {"linear_attention"}:
            mask = None  # with no attention layer, a model reads the mask as covering its new tokens alone
        else:
            mask = (self.segments >= 0).long()
        logits = self._forward(pad_right(tokens).to(self.device), mask, self.positions.expand(-1, width), keep=width)
        return logits[owners > 0]

    def keep_rows(self, rows: list[int]) -> None:
        self.cache.reorder_cache(torch.tensor(rows, device=self.device))
        self.segments, self.positions = self.segments[rows], self.positions[rows]

    def _forward(self, tokens: Tensor, mask: Tensor | None, positions: Tensor, keep: int) -> Tensor:
        optional = {"position_ids": positions, "logits_to_keep": keep, self.cache_name: self.cache}
        inputs = {name: value for name, value in optional.items() if name in self.accepted}
        output = self.model(input_ids=tokens, attention_mask=mask, use_cache=True, **inputs)
        self.cache = output[self.cache_name]
        return output.logits[:, -keep:]
