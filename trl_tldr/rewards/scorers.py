"""What scores a response: reward models and Python functions, each with a name and a weight."""

import asyncio
import inspect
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
from trl_tldr.rewards.inputs import RewardInputs, columns_of
from trl_tldr.rewards.reading import Reader
from trl_tldr.waiting import waiting_for

ALWAYS_OFFERED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


@dataclass
class ModelReward:
    name: str
    weight: float
    model: nn.Module
    reader: Reader
    shares_tokens: bool  # with the policy

    def sequences(self, inputs: RewardInputs) -> Sequences:
        """What the model reads."""
        rows = [self._as_sampled(inputs, number) for number in range(len(inputs.episodes))]
        if by_text := [number for number, row in enumerate(rows) if row is None]:
            read, cut = self.reader.encode(*zip(*map(inputs.texts, by_text), strict=True))
            inputs.log.metrics[f"rewards/{self.name}/cut_rate"] += cut
            self.reader.report(cut, f"The reward `{self.name}`")
            for number, prompt, response in zip(by_text, read.prompts, read.completions, strict=True):
                rows[number] = prompt, response
        return Sequences.of(*zip(*filter(None, rows), strict=True))

    def _as_sampled(self, inputs: RewardInputs, number: int) -> tuple[Tokens, Tokens] | None:
        """The policy's own ids, if the model's training rows were like them."""
        if not self.shares_tokens:
            return None
        episode, template = inputs.episodes[number], self.reader.template
        prompt, response, is_chat = episode.prompt_ids, episode.completion_ids, isinstance(inputs.prompts[number], Chat)
        if episode.is_from_data and is_chat:  # the data's ids are whole conversations
            return (prompt, response) if template and template.is_that_of(inputs.tokenizer) else None
        if template and not is_chat and template.is_prompt(prompt):
            return prompt, template.closed(response)
        return None if is_chat or self.reader.trained_on_chats else (prompt, response)


@dataclass
class FunctionReward:
    """A function such as TRL's `GRPOTrainer` takes. It may leave out arguments that it does not use."""

    name: str
    weight: float
    function: Callable[..., Any]
    renamed: dict[str, str] = field(default_factory=dict)  # the column that an argument reads, if not its own
    scope: Callable[[], AbstractContextManager[Any]] = nullcontext  # in which it is called

    def __call__(self, inputs: RewardInputs) -> list[float | None]:
        arguments = self._arguments(inputs)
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
        if len(values) != len(inputs.episodes):
            raise UserError(f"The reward `{self.name}` gave {len(values)} scores for {len(inputs.episodes)} responses.")
        return values

    def _arguments(self, inputs: RewardInputs) -> dict[str, Any]:
        log, episodes = inputs.log, inputs.episodes
        rows = [columns_of(episode.example) for episode in episodes]
        columns = {name for row in rows for name in row} - {"prompt", "completion"}
        # TRL's own rewards read only messages.
        module = getattr(getattr(self.function, "func", self.function), "__module__", None) or ""
        prompts = list(map(Chat.of, inputs.prompts)) if module.startswith("trl.rewards") else inputs.prompts
        offered = {name: [row.get(name) for row in rows] for name in sorted(columns)} | {
            "prompts": [prompt.messages if isinstance(prompt, Chat) else prompt for prompt in prompts],
            "completions": [
                [{"role": "assistant", "content": episode.completion}]
                if isinstance(prompt, Chat)
                else episode.completion
                for prompt, episode in zip(prompts, episodes, strict=True)
            ],
            "completion_ids": [list(episode.completion_ids) for episode in episodes],
            "trainer_state": inputs.trainer_state,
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


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for all calls, so that a function can keep a client open, and apart from a notebook's own."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
