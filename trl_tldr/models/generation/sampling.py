"""Sampling from exactly the distribution that is scored: softmax(logits / temperature), and nothing else.

`generate` would add top-k and whatever the checkpoint's generation config holds.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from trl_tldr.models.compute.layout import DEFAULT_TOKENS_PER_PASS
from trl_tldr.models.devices import send
from trl_tldr.models.generation.decoding import Decoder, PlainDecoder, SharedDecoder
from trl_tldr.models.inspection import bare, computes_in, evaluation_mode, require_positions, shares_prompts
from trl_tldr.models.sequences import Tokens

# Finding out which responses have ended makes the host wait for a GPU. In between, they grow on and are cut later.
CPU_STEPS_PER_LOOK = 1
GPU_STEPS_PER_LOOK = 8
CPU_CACHE_TOKENS = 20_000  # about 35 posts with their responses; a larger cache would set PPO's peak memory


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
    max_tokens: int = DEFAULT_TOKENS_PER_PASS,
    max_cache_tokens: int | None = None,
) -> list[Tokens]:
    """One response per prompt, of at most `noise.shape[1]` tokens. A stop token ends a response and is part of it.

    Up to `batch_size` responses grow at once, in a KV cache of at most `max_cache_tokens` or one response. A model that
    shares prompts reads them in passes of at most `max_tokens`.
    """
    require_positions(model, max(map(len, prompts), default=0) + noise.shape[1])
    order = sorted(range(len(prompts)), key=lambda i: (len(prompts[i]), prompts[i]))
    responses: dict[int, Tokens] = {}
    cache_tokens = max_cache_tokens or (CPU_CACHE_TOKENS if computes_in(model)[0].type == "cpu" else math.inf)
    with evaluation_mode(model):  # gradient checkpointing turns the KV cache off in training mode
        inner, share = bare(model), shares_prompts(model)
        for chunk in _chunks(order, prompts, noise.shape[1], batch_size, cache_tokens, share):
            decoder = SharedDecoder(inner, noise.shape[1], max_tokens) if share else PlainDecoder(inner)
            sampled = _sample_batch(decoder, [prompts[i] for i in chunk], noise[chunk], temperature, stop_tokens)
            responses.update(zip(chunk, sampled, strict=True))
            if progress is not None:
                progress(len(chunk))
    return [responses[i] for i in range(len(prompts))]


def pick_tokens(logits: Tensor, noise: Tensor, temperature: float) -> Tensor:
    """Invert each row's cumulative distribution at its uniform number: (rows, vocabulary), (rows,) -> (rows,)."""
    cumulative = (logits.float() / max(temperature, 1e-7)).softmax(1).cumsum(1)
    tokens = torch.searchsorted(cumulative, noise[:, None] * cumulative[:, -1:], right=True)[:, 0]
    return tokens.clamp(max=logits.shape[1] - 1)


def _chunks(
    shortest_first: list[int], prompts: Sequence[Tokens], length: int, size: int, cache_tokens: float, share: bool
) -> list[list[int]]:
    """Runs of at most `size` entries, whose cache fits in `cache_tokens`. Each row has the room that any needs."""
    chunks, rows = list[list[int]](), Counter[Tokens | int]()
    for entry in shortest_first:
        row = prompts[entry] if share else entry
        rows[row] += 1
        needed = len(rows) * (len(prompts[entry]) + length * max(rows.values()))
        if not chunks or len(chunks[-1]) == size or needed > cache_tokens:
            chunks.append([])
            rows = Counter([row])
        chunks[-1].append(entry)
    return chunks


def _sample_batch(
    decoder: Decoder, prompts: list[Tokens], noise: Tensor, temperature: float, stop_tokens: Collection[int]
) -> list[Tokens]:
    logits = decoder.prefill(prompts)
    noise, stops = (send(on_host, logits.device) for on_host in (noise, torch.tensor([*stop_tokens], dtype=torch.long)))
    tokens = torch.full(noise.shape, -1, device=logits.device)
    steps_per_look = CPU_STEPS_PER_LOOK if logits.is_cpu else GPU_STEPS_PER_LOOK

    for step in range(noise.shape[1]):
        if step > 0:
            if stop_tokens and step % steps_per_look == 0:
                ended = (tokens[..., None] == stops).flatten(1).any(1).tolist()
                if all(ended):
                    break
                decoder.drop(ended)
            logits = decoder.extend(tokens[:, step - 1])
        growing = decoder.growing.to(logits.device)
        tokens[growing, step] = pick_tokens(logits, noise[growing, step], temperature)
    return [_until_stop(response, stop_tokens) for response in tokens.tolist()]


def _until_stop(tokens: list[int], stop_tokens: Collection[int]) -> Tokens:
    return tuple(tokens[: next((at + 1 for at, token in enumerate(tokens) if token in stop_tokens), None)])
