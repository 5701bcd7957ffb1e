"""Responses of several turns, with a reply after each, from any sampler that can answer a prompt once."""

import math
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Any, Protocol

import torch
from torch import Tensor

from trl_tldr.models.generation.sampler import Response
from trl_tldr.models.sequences import Tokens
from trl_tldr.waiting import waiting_for

AWAITED = "a tool or an environment"


class Replier(Protocol):
    """Answers the policy's turns. An entry is the number of a prompt."""

    has_begun: bool  # whether it has been asked

    def ask(self, entry: int, response: Tokens) -> Future[Any] | None:
        """Take all that follows the prompt, once a turn has ended. None ends the response.

        Otherwise the reply is being worked out, and can be had when the future is done.
        """

    def reply(self, entry: int) -> Tokens:
        """What the policy reads before its next turn, for which it leaves room. Nothing ends the response."""


def turn_by_turn(
    sample: Callable[[Sequence[Tokens], Tensor], list[Response]],
    prompts: Sequence[Tokens],
    noise: Tensor,
    stop_tokens: Collection[int],
    replier: Replier,
    positions: float = math.inf,
    most_anywhere: Callable[[int], int] = int,
) -> list[Response]:
    """Each round takes the texts so far as its prompts, and waits for all of its replies.

    Args:
        sample: From prompts and their noise, to one turn of each.
        positions: The most tokens that the model can read.
        most_anywhere: Gives the largest of the processes' numbers, for a sampler that they must call alike.
    """
    limit = noise.shape[1]
    responses, growing = [Response((), ())] * len(prompts), list(range(len(prompts)))
    while count := most_anywhere(len(growing)):
        entries = growing + [0] * (count - len(growing))
        starts = [len(responses[entry].tokens) for entry in growing] + [0] * (count - len(growing))
        texts = [prompts[entry] + responses[entry].tokens[:start] for entry, start in zip(entries, starts, strict=True)]
        width = min(most_anywhere(limit - min(starts)), positions - most_anywhere(max(map(len, texts))))
        places = (torch.tensor(starts)[:, None] + torch.arange(max(int(width), 1))).clamp(max=limit - 1)
        turns = sample(texts, noise[entries].gather(1, places))

        unfinished, asked = [], {}
        for entry, turn in zip(growing, turns, strict=False):
            response = responses[entry] = _extended(responses[entry], turn, limit)
            if response.tokens[-1] not in stop_tokens and len(turn.tokens) == width and len(response.tokens) < limit:
                unfinished.append(entry)  # a longer text has narrowed this round
            elif (future := replier.ask(entry, response.tokens)) is not None:
                asked[entry] = future
        for entry, future in asked.items():
            if not future.done():
                with waiting_for(AWAITED):
                    future.exception()
            if reply := replier.reply(entry):
                responses[entry] = _extended(responses[entry], Response(reply, (0.0,) * len(reply)), limit)
                unfinished.append(entry)
        growing = sorted(unfinished)
    return [one if len(one.logprobs) == len(one.tokens) else Response(one.tokens, ()) for one in responses]


def _extended(response: Response, further: Response, limit: int) -> Response:
    return Response((response.tokens + further.tokens)[:limit], (response.logprobs + further.logprobs)[:limit])
