"""What a policy is asked to do: how prompts are encoded, where a response ends, and how it is rewarded."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from trl_tldr.data.chat.template import ChatEncoder
from trl_tldr.data.chat.turns import TurnFrame
from trl_tldr.errors import UserError
from trl_tldr.models.sequences import Tokens
from trl_tldr.rollouts.environment import Environment
from trl_tldr.rollouts.episode import Episode, Example


class Scorer(Protocol):
    def score(self, episodes: Sequence[Episode]) -> list[Episode]:
        """The same episodes, with their `rewards`."""


@dataclass(frozen=True)
class Task:
    """
    Args:
        encode: Gives an example's prompt.
        stop_token_ids: From `stop_tokens`.
        rewards: None leaves the episodes to be scored later, as when the policy must leave the device first.
        environment: Answers the policy's turns. It then makes the prompts too, which describe its tools.
    """

    tokenizer: Any
    encode: Callable[[Example], Tokens]
    stop_token_ids: frozenset[int]
    max_new_tokens: int
    rewards: Scorer | None = None
    environment: Environment | None = None

    def episode(
        self, example: Example, prompt_ids: Tokens, completion_ids: Tokens, logprobs: tuple[float, ...] = ()
    ) -> Episode:
        """Of a response that the policy wrote in one turn."""
        return Episode(
            prompt_ids=prompt_ids,
            completion_ids=completion_ids,
            completion=self.response_text(completion_ids),
            loss_mask=(True,) * len(completion_ids),
            sampler_logprobs=logprobs,
            stop_reason="stop" if self.has_ended(completion_ids) else "length",
            example=example,
        )

    def has_ended(self, completion_ids: Tokens) -> bool:
        """EOS ends a response even where sampling goes on past it, as in TRL 1.12."""
        return not self.stop_token_ids.isdisjoint(completion_ids) or self.tokenizer.eos_token_id in completion_ids

    def text_of(self, ids: Tokens) -> str:
        return self.tokenizer.decode(list(self._unclosed(ids)), skip_special_tokens=True)

    def response_text(self, ids: Tokens) -> str:
        return self.text_of(ids) if self._turns is None else self._turns.readable(self._unclosed(ids))

    def _unclosed(self, ids: Tokens) -> Tokens:
        return ids[:-1] if ids and ids[-1] in self._end_markers else ids

    @cached_property
    def _turns(self) -> TurnFrame | None:
        return None if self.tokenizer.chat_template is None else ChatEncoder(self.tokenizer).turns

    @cached_property
    def _end_markers(self) -> frozenset[int]:
        """The stop tokens that are no text, as a full stop would be. Some templates do not call theirs special."""
        return self.stop_token_ids & frozenset(self.tokenizer.added_tokens_decoder)


def stop_tokens(
    tokenizer: Any,
    models_eos: int | Sequence[int] | None,
    stated: Iterable[int | None] = (),
    at_eos: bool = True,
    is_chat: bool = False,
) -> frozenset[int]:
    """The tokens that end a response.

    Args:
        models_eos: The `eos_token_id` of the model's generation config.
        stated: Those that the user names.
        at_eos: Add the model's own. Without them, a chat's turn still ends where its template says.
    """
    tokens = {token for token in stated if token is not None}
    for token in tokens:
        if not 0 <= token < len(tokenizer):
            raise UserError(f"A stop token is {token}, but the tokenizer has {len(tokenizer)} ids.")
    own: list[int | None] = []
    if at_eos or (is_chat and not tokens):
        listed = models_eos if isinstance(models_eos, Sequence) else [models_eos]
        own = [tokenizer.eos_token_id, *_ends_of_turns(tokenizer), *listed]
    elif is_chat:
        own = [*_ends_of_turns(tokenizer)]
    return frozenset(tokens | {token for token in own if token is not None})


def _ends_of_turns(tokenizer: Any) -> frozenset[int]:
    return frozenset() if tokenizer.chat_template is None else ChatEncoder(tokenizer).turns.ends
