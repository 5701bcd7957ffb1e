"""Sampling from exactly the distribution that is scored: softmax(logits / temperature), and nothing else.

`generate` would add top-k and whatever the checkpoint's generation config holds.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from trl_tldr.models.inspection import bare
from trl_tldr.models.sequences import Tokens, pad_right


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


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    was_training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(was_training)


def _sample_batch(
    model: nn.Module, prompts: list[Tokens], noise: Tensor, temperature: float, stop_tokens: Collection[int]
) -> list[Tokens]:
    device = next(model.parameters()).device
    accepted = inspect.signature(type(model).forward).parameters
    cache_name = next(name for name in ("cache", "cache_params", "past_key_values") if name in accepted)
    # With no attention layer, a model reads the mask as covering its new tokens alone.
    only_recurrent = set(getattr(model.config, "layer_types", None) or ()) == {"linear_attention"}

    distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
    tokens = pad_right([prompt[::-1] for prompt in distinct]).flip(1).to(device)
    mask = pad_right([[1] * len(prompt) for prompt in distinct]).flip(1).to(device)
    # Which rows of the last forward pass go on: at first each prompt's row, once for each of its responses.
    rows = [distinct[prompt] for prompt in prompts]
    active = list(range(len(prompts)))
    responses: list[list[int]] = [[] for _ in prompts]
    cache, noise = None, noise.to(device)

    for step in range(noise.shape[1]):
        optional = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :], "logits_to_keep": 1}
        inputs: dict[str, object] = {name: value for name, value in optional.items() if name in accepted}
        inputs |= {cache_name: cache, "attention_mask": None if only_recurrent and step > 0 else mask}
        output = model(input_ids=tokens, use_cache=True, **inputs)
        cache, logits = output[cache_name], output.logits[:, -1]
        picked = pick_tokens(logits[rows] if step == 0 else logits, noise[active, step], temperature)
        for response, token in zip(active, picked.tolist(), strict=True):
            responses[response].append(token)

        going_on = [i for i, response in enumerate(active) if responses[response][-1] not in stop_tokens]
        if not going_on:
            break
        rows = [rows[i] for i in going_on] if step == 0 else going_on
        if rows != list(range(len(mask))):
            cache.reorder_cache(torch.tensor(rows, device=device))
        active, tokens = [active[i] for i in going_on], picked[going_on, None]
        mask = nn.functional.pad(mask[rows], (0, 1), value=1)
    return [tuple(response) for response in responses]
