"""What scores a response: reward models and Python functions, each with a name and a weight."""

import asyncio
import inspect
import logging
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from torch import nn

from trl_tldr.data.chat.conversation import Chat
from trl_tldr.errors import UserError
from trl_tldr.models.compute.forward import SCORE_OFFSET
from trl_tldr.models.inspection import unwrap_model
from trl_tldr.models.sequences import Sequences, Tokens
from trl_tldr.rewards.checks import require_known_tokens
from trl_tldr.rewards.episodes import Episodes, columns_of
from trl_tldr.rewards.reading import Reader
from trl_tldr.waiting import waiting_for

logger = logging.getLogger(__name__)

ALWAYS_OFFERED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass
class ModelReward:
    name: str
    weight: float
    model: nn.Module
    reader: Reader
    shares_tokens: bool  # with the policy
    _has_cut: bool = False

    def inputs(self, episodes: Episodes) -> Sequences:
        rows = [self._as_sampled(episodes, entry) for entry in range(len(episodes.rows))]
        if by_text := [entry for entry, row in enumerate(rows) if row is None]:
            read = self._encode(episodes, by_text)
            for entry, prompt, response in zip(by_text, read.prompts, read.completions, strict=True):
                rows[entry] = prompt, response
        return Sequences.of(*zip(*filter(None, rows), strict=True))

    def _as_sampled(self, episodes: Episodes, entry: int) -> tuple[Tokens, Tokens] | None:
        """The policy's own ids, if the model's training rows were like them."""
        prompt, response = episodes.sequences.prompts[entry], episodes.sequences.completions[entry]
        if not self.shares_tokens:
            return None
        template, is_chat = self.reader.template, isinstance(episodes.prompts[entry], Chat)
        if episodes.written is not None and is_chat:  # the data's ids are whole conversations
            return (prompt, response) if template and template.is_that_of(episodes.tokenizer) else None
        if template and not is_chat and template.is_prompt(prompt):
            return prompt, template.closed(response)
        return None if is_chat or self.reader.trained_on_chats else (prompt, response)

    def _encode(self, episodes: Episodes, entries: list[int]) -> Sequences:
        sequences, cut = self.reader.encode(*zip(*map(episodes.texts, entries), strict=True))
        episodes.log.metrics[f"rewards/{self.name}/cut_rate"] += cut
        if any(cut) and not self._has_cut:
            self._has_cut = True
            logger.warning(
                "The reward `%s` reads %d tokens at most, so %d of %d texts lost their start. See its `cut_rate`.",
                *(self.name, self.reader.limit, sum(cut), len(cut)),
            )
        return sequences


@dataclass
class FunctionReward:
    """A function such as TRL's `GRPOTrainer` takes. It may leave out arguments that it does not use."""

    name: str
    weight: float
    function: Callable[..., Any]
    renamed: dict[str, str] = field(default_factory=dict)  # the column that an argument reads, if not its own
    scope: Callable[[], AbstractContextManager[Any]] = nullcontext  # in which it is called

    def __call__(self, episodes: Episodes) -> list[float | None]:
        arguments = self._arguments(episodes)
        with waiting_for(f"the reward `{self.name}`"), self.scope():
            result = self.function(**arguments)
            if inspect.iscoroutine(result):
                result = asyncio.run_coroutine_threadsafe(result, _event_loop()).result()
            if isinstance(result, Iterator):  # which does its work only now
                result = list(result)
        try:
            values = [None if value is None else float(value) for value in result]
        except (TypeError, ValueError) as error:
            raise UserError(f"The reward `{self.name}` must return a list of numbers, not {result!r:.80}.") from error
        if len(values) != len(episodes.rows):
            raise UserError(f"The reward `{self.name}` gave {len(values)} scores for {len(episodes.rows)} responses.")
        return values

    def _arguments(self, episodes: Episodes) -> dict[str, Any]:
        log, rows = episodes.log, list(map(columns_of, episodes.rows))
        columns = {name for row in rows for name in row} - {"prompt", "completion"}
        # TRL's own rewards read only messages.
        module = getattr(getattr(self.function, "func", self.function), "__module__", None) or ""
        prompts = list(map(Chat.of, episodes.prompts)) if module.startswith("trl.rewards") else episodes.prompts
        offered = {name: [row.get(name) for row in rows] for name in sorted(columns)} | {
            "prompts": [prompt.messages if isinstance(prompt, Chat) else prompt for prompt in prompts],
            "completions": [
                [{"role": "assistant", "content": text}] if isinstance(prompt, Chat) else text
                for prompt, text in zip(prompts, episodes.responses, strict=True)
            ],
            "completion_ids": [list(tokens) for tokens in episodes.sequences.completions],
            "trainer_state": episodes.trainer_state,
            "log_metric": lambda name, value: log.metrics[name].append(float(value)),
            "log_extra": lambda name, values: log.columns[name].extend(values),
        }
        offered |= {name: offered[column] for name, column in self.renamed.items() if column in offered}
        return {name: offered[name] for name in self.names_taken(list(offered))}

    def names_taken(self, offered: list[str]) -> list[str]:
        signature = inspect.signature(self.function)
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        taken = [name for name in offered if takes_all or name in signature.parameters]
        try:
            signature.bind(**dict.fromkeys(taken))
        except TypeError as error:
            raise UserError(f"The reward `{self.name}` is {error}. It can take {', '.join(offered)}.") from error
        return taken


Reward = ModelReward | FunctionReward


def is_centred(rewards: list[Reward]) -> bool:
    """Whether the score is as the paper's: one model's, of plain text, on which the references average 0."""
    counted = [reward for reward in rewards if reward.weight]
    if [one.weight for one in counted] != [1] or not isinstance(only := counted[0], ModelReward):
        return False
    return not only.reader.trained_on_chats and hasattr(getattr(unwrap_model(only.model), "config", None), SCORE_OFFSET)


def score_episodes(
    rewards: list[Reward], episodes: Episodes, model_scores: Callable[[nn.Module, Sequences], list[float]]
) -> None:
    """Call each reward.

    Args:
        episodes: Their `log` receives each reward's own scores.
        model_scores: Runs a reward model, in the caller's precision and passes.
    """
    for reward in rewards:
        if isinstance(reward, FunctionReward):
            _record(reward.name, reward(episodes), episodes)
        else:
            require_known_tokens(reward.model, f"The reward `{reward.name}`", inputs := reward.inputs(episodes))
            _record(reward.name, model_scores(reward.model, inputs), episodes)


def _record(name: str, values: list[Any], episodes: Episodes) -> None:
    for value, completion in zip(values, episodes.sequences.completions, strict=True):
        if value is not None and not math.isfinite(value):
            response = episodes.tokenizer.decode(list(completion))
            raise FloatingPointError(
                f"The reward `{name}` is {value} for the response {response!r:.300}. Nothing was learned from it, "
                "and earlier checkpoints are intact. A function returns None where it does not apply; a model may "
                "need fp32."
            )
    episodes.log.scores[name] = [math.nan if value is None else value for value in values]


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, so that a function can keep a client open, and apart from a notebook's own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
