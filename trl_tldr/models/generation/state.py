"""Responses while they grow. They stay on the device, so that drawing a token does not make the host wait."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from trl_tldr.models.compute.head import rows_at_once
from trl_tldr.models.devices import send
from trl_tldr.models.generation.filters import UNFILTERED, Filters
from trl_tldr.models.generation.sampler import Response
from trl_tldr.models.sequences import Tokens


def pick_tokens(
    logits: Tensor, noise: Tensor, temperature: float, filters: Filters = UNFILTERED, seen: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Invert each row's cumulative distribution at its uniform number.

    From (rows, vocabulary) and (rows,), to the (rows,) tokens and their log-probabilities before any filter. A
    repetition penalty needs `seen`, each row's tokens so far.
    """
    if (rows := rows_at_once(logits)) < len(logits):
        blocks = [slice(start, start + rows) for start in range(0, len(logits), rows)]
        parts = [
            pick_tokens(logits[block], noise[block], temperature, filters, None if seen is None else seen[block])
            for block in blocks
        ]
        return torch.cat([tokens for tokens, _ in parts]), torch.cat([logprobs for _, logprobs in parts])
    scaled = logits.float() / max(temperature, 1e-7)
    probabilities = (scaled if seen is None else filters.penalised(scaled, seen)).softmax(1)
    cumulative = filters.narrowed(probabilities).cumsum(1)
    tokens = torch.searchsorted(cumulative, noise[:, None] * cumulative[:, -1:], right=True)
    tokens = tokens.clamp(max=cumulative.shape[1] - 1)
    if seen is not None:
        return tokens[:, 0], scaled.log_softmax(1).gather(1, tokens)[:, 0]
    return tokens[:, 0], probabilities.gather(1, tokens)[:, 0].log()


class GenerationState:
    """One row for each entry, and a last one that has always ended, for slots with nothing to do."""

    def __init__(
        self,
        noise: Tensor,
        temperature: float,
        stop_tokens: Collection[int],
        device: torch.device,
        vocabulary_size: int | None = None,
        filters: Filters = UNFILTERED,
        prompts: Sequence[Tokens] = (),
    ) -> None:
        """Only a repetition penalty reads the `prompts`."""
        self.vocabulary_size, self.filters = vocabulary_size, filters
        (self.idle, self.limit), self.temperature = noise.shape, temperature
        self.noise = send(torch.nn.functional.pad(noise, (0, 1, 0, 1)), device)
        self.stop_tokens = send(torch.tensor([*stop_tokens], dtype=torch.long), device)
        self.tokens, self.logprobs = torch.zeros_like(self.noise, dtype=torch.long), torch.zeros_like(self.noise)
        self.ended = torch.arange(len(self.noise), device=device) == self.idle
        self.lengths = self.ended.long()
        self.seen = None if filters.repetition_penalty == 1 else send(_seen_in(prompts, self.limit + 1), device)

    def latest(self, entries: Tensor) -> Tensor:
        return self.tokens[entries, self.lengths[entries] - 1]

    def draw(self, entries: Tensor, logits: Tensor) -> None:
        """Add a token to each of these responses. One that has ended writes past its end, where nothing reads."""
        at, had_ended = self.lengths[entries], self.ended[entries]
        logits = logits[:, : self.vocabulary_size].to(at.device)
        seen = None if self.seen is None else self.seen[entries].clamp(max=logits.shape[1] - 1)
        tokens, logprobs = pick_tokens(logits, self.noise[entries, at], self.temperature, self.filters, seen)
        if self.seen is not None:
            self.seen[entries, at] = tokens
        self.tokens[entries, at], self.logprobs[entries, at] = tokens, logprobs
        self.lengths[entries] = at + ~had_ended
        self.ended[entries] = had_ended | (tokens[:, None] == self.stop_tokens).any(1) | (at + 1 == self.limit)

    def append(self, entry: int, start: int, reply: Tokens) -> None:
        """Let a response of `start` tokens, which has ended, go on after tokens that were not drawn."""
        end, tokens = start + len(reply), send(torch.tensor(reply), self.tokens.device)
        self.tokens[entry, start:end], self.logprobs[entry, start:end] = tokens, 0.0
        self.lengths[entry], self.ended[entry] = end, False
        if self.seen is not None:
            self.seen[entry, start:end] = tokens

    def tokens_of(self, entry: int) -> Tokens:
        """This waits for the device."""
        return tuple(self.tokens[entry, : int(self.lengths[entry])].tolist())

    def growing_lengths(self, entries: Tensor) -> list[int]:
        """0 for a response that has ended. This waits for the device."""
        return torch.where(self.ended[entries], 0, self.lengths[entries]).tolist()

    def responses(self) -> list[Response]:
        rows = zip(*(part[: self.idle].tolist() for part in (self.tokens, self.logprobs, self.lengths)), strict=True)
        return [Response(tuple(tokens[:length]), tuple(logprobs[:length])) for tokens, logprobs, length in rows]


def _seen_in(prompts: Sequence[Tokens], room: int) -> Tensor:
    """For each row, room for its response and then its prompt's tokens. What is not filled repeats one of those."""
    distinct = [sorted(set(prompt)) for prompt in (*prompts, (0,))]
    width = room + max(map(len, distinct))
    return torch.tensor([tokens[:1] * (width - len(tokens)) + tokens for tokens in distinct])
