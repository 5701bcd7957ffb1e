"""What scores a response: reward models and Python functions, each with a name and a weight."""

import asyncio
import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import Any, TypeGuard

import numpy as np
from torch import Tensor, nn

from trl_tldr.data.chat.conversation import Chat
from trl_tldr.data.chat.layouts import prompt_of
from trl_tldr.errors import UserError
from trl_tldr.models.compute.forward import SCORE_OFFSET, scores
from trl_tldr.models.inspection import unwrap_model
from trl_tldr.models.labels import label_probability
from trl_tldr.models.sequences import Sequences, Tokens
from trl_tldr.rewards.by_models import LogPerplexity
from trl_tldr.rewards.classifier import Reads
from trl_tldr.rewards.inputs import RewardInputs, RewardLog
from trl_tldr.rewards.reading import Reader
from trl_tldr.rollouts.episode import ASKED, Episode, Example, columns_of
from trl_tldr.waiting import event_loop, waiting_for

ALWAYS_OFFERED = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")
OFFERED_BY_NAME = ("starts_in_reasoning", "ended", "episodes")  # and not through `**kwargs`


@dataclass
class ModelReward:
    """A reward model or, with a `label`, a classifier."""

    name: str
    weight: float
    model: nn.Module
    reader: Reader
    shares_tokens: bool  # with the policy
    label: int | None = None  # the index of the one whose probability is the reward
    reads: Reads = "both"

    def scores(self, model: nn.Module, sequences: Sequences) -> Tensor:
        """(entries,) of one pass."""
        return scores(model, sequences) if self.label is None else label_probability(model, sequences, self.label)

    def sequences(self, inputs: RewardInputs) -> Sequences:
        """What the model reads."""
        rows = [self._as_sampled(inputs, number) for number in range(len(inputs.episodes))]
        if by_text := [number for number, row in enumerate(rows) if row is None]:
            is_alone = self.reads == "completion"
            prompts, responses = zip(*map(inputs.texts if is_alone else inputs.with_replies, by_text), strict=True)
            read, cut = self.reader.encode_alone(responses) if is_alone else self.reader.encode(prompts, responses)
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
    environment: str | None = None  # the class whose own reward it is

    def result(self, inputs: RewardInputs) -> Any:
        """Whatever the function returns."""
        return results_of([self], inputs)[self.name]

    def __call__(self, inputs: RewardInputs) -> list[float | None]:
        return self.scores_in(self.result(inputs), inputs)

    def scores_in(self, result: Any, inputs: RewardInputs) -> list[float | None]:
        try:
            if isinstance(result, Mapping | Set | str | bytes):  # which would give their keys, or no order
                raise TypeError
            values = [None if value is None else float(value) for value in result]
        except (TypeError, ValueError) as error:
            raise UserError(
                f"The reward `{self.name}` must return a list of numbers, one for each response, not {result!r:.80}."
            ) from error
        if len(values) != len(inputs.episodes):
            raise UserError(f"The reward `{self.name}` gave {len(values)} scores for {len(inputs.episodes)} responses.")
        return values

    def check_examples(self, examples: Iterable[Example]) -> None:
        """A function's `column_checks` has, for one argument or a tuple, what raises `UserError` on a bad value."""
        checks = getattr(self._plain_function, "column_checks", {})
        for example in examples if checks else ():
            columns = columns_of(example)
            for arguments, check in checks.items():
                names = [arguments] if isinstance(arguments, str) else arguments
                try:
                    check(*(self._bound.get(name, columns.get(self.renamed.get(name, name))) for name in names))
                except UserError as error:
                    prompt = prompt_of(example)
                    row = f"the row with the prompt {str(prompt)[-200:]!r}" if prompt else f"the row {example!r:.200}"
                    raise UserError(f"The reward `{self.name}` cannot use {row}. {error}") from error

    @property
    def _plain_function(self) -> Callable[..., Any]:
        return self.function.func if isinstance(self.function, partial) else self.function

    @property
    def _bound(self) -> dict[str, Any]:
        """Its `args`, which win over a column."""
        return self.function.keywords if isinstance(self.function, partial) else {}

    def arguments(self, inputs: RewardInputs) -> dict[str, Any]:
        episodes, is_trls = (
            inputs.episodes,
            str(getattr(self._plain_function, "__module__", "")).startswith("trl.rewards"),
        )
        rows = [columns_of(episode.example) for episode in episodes]
        columns = {name for row in rows for name in row} - {"prompt", "completion"}
        prompts = list(map(Chat.of, inputs.prompts)) if is_trls else inputs.prompts  # TRL's read only messages
        completions: list[Any] = []
        for prompt, episode in zip(prompts, episodes, strict=True):
            if isinstance(prompt, Chat):
                completions.append(episode.messages or [_reply_of(episode, inputs.tokenizer)])
            else:
                completions.append(episode.completion)
        offered: dict[str, Any] = {name: [row.get(name) for row in rows] for name in sorted(columns)}
        offered |= {
            "prompts": [prompt.messages if isinstance(prompt, Chat) else prompt for prompt in prompts],
            "completions": completions,
            "completion_ids": [list(episode.completion_ids) for episode in episodes],
            "trainer_state": inputs.trainer_state,
            "log_metric": lambda name, value: inputs.log.metrics[name].append(float(value)),
            "log_extra": self._column_logger(inputs.log),
        }
        if any(episode.environment is not None for episode in episodes):
            offered["environments"] = [episode.environment for episode in episodes]
        offered |= {name: offered[column] for name, column in self.renamed.items() if column in offered}
        if "starts_in_reasoning" in inspect.signature(self.function).parameters:
            offered["starts_in_reasoning"] = inputs.starts_in_reasoning()
        if "ended" in inspect.signature(self.function).parameters:
            offered.setdefault("ended", [episode.ended for episode in episodes])  # unless a column has that name
        if "episodes" in inspect.signature(self.function).parameters:
            offered.setdefault("episodes", list(episodes))
        if isinstance(self._plain_function, LogPerplexity):  # to which the space that a response opens with matters
            offered["completions"] = [inputs.texts(number)[1] for number in range(len(episodes))]
        if is_trls and "solution" in offered:
            offered["solution"] = [_as_text(solution) for solution in offered["solution"]]
        taken = self.names_taken(list(offered))
        return {name: offered[name] if name == "environments" else _copied(offered[name]) for name in taken}

    def _column_logger(self, log: RewardLog) -> Callable[[str, Iterable[Any]], None]:
        """Where another reward has logged a column of the same name, this one's starts with its own name."""
        own: dict[str, str] = {}

        def log_extra(name: str, values: Iterable[Any]) -> None:
            column = own.setdefault(name, f"{self.name}/{name}" if name in log.columns else name)
            log.columns[column].extend(values)

        return log_extra

    def names_taken(self, offered: list[str]) -> list[str]:
        signature = inspect.signature(self.function)
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        for name in self.renamed:
            if not takes_all and name not in signature.parameters:
                raise UserError(f"The reward `{self.name}` has no argument `{name}`, which its `columns` names.")
        taken = [name for name in offered if name not in self._bound and (takes_all or name in signature.parameters)]
        try:
            signature.bind(**dict.fromkeys(taken))
        except TypeError as error:
            raise UserError(f"The reward `{self.name}` is {error}. It can take {', '.join(offered)}.") from error
        return taken


Reward = ModelReward | FunctionReward


def environment_reward(name: str) -> FunctionReward:
    """What the `get_reward` of the environment with this class name gave. It does not apply to the others."""

    def read(episodes: list[Episode]) -> list[Any]:
        return [episode.environment_reward.get(name) for episode in episodes]

    return FunctionReward(name, 1.0, read, environment=name)


def results_of(functions: Sequence[FunctionReward], inputs: RewardInputs) -> dict[str, Any]:
    """What each returns, by name. The async ones run together, unless they must import from different folders."""
    results: dict[str, Any] = {}
    for scope in dict.fromkeys(function.scope for function in functions):
        with scope():
            results |= _call_together([function for function in functions if function.scope == scope], inputs)
    return results


def _call_together(functions: list[FunctionReward], inputs: RewardInputs) -> dict[str, Any]:
    results: dict[str, Any] = {}
    running: dict[str, Future[Any]] = {}
    try:
        for function in functions:
            arguments = function.arguments(inputs)
            with waiting_for(f"the reward `{function.name}`"):
                results[function.name] = _listed(function.function(**arguments))
        for name, result in results.items():
            if inspect.iscoroutine(result):
                running[name] = asyncio.run_coroutine_threadsafe(result, event_loop())
        for name, future in running.items():
            with waiting_for(f"the reward `{name}`"):
                results[name] = _listed(future.result())
    finally:
        for name, result in results.items():  # those that an error has left unfinished
            if name in running:
                running[name].cancel()
            elif inspect.iscoroutine(result):
                result.close()
    return results


def _listed(result: Any) -> Any:
    """A generator does its work only when it is read."""
    return list(result) if isinstance(result, Iterator) else result


def is_reward_model(reward: Reward) -> TypeGuard[ModelReward]:
    """Such a one has trained on whole responses, and its scores have no zero of their own."""
    return isinstance(reward, ModelReward) and reward.label is None


def _reply_of(episode: Episode, tokenizer: Any) -> dict[str, Any]:
    """A script for TRL expects reasoning and calls apart from the content, if its tokenizer knows how to part them."""
    can_parse = getattr(tokenizer, "response_template", None) or getattr(tokenizer, "response_schema", None)
    if not (can_parse and ASKED in episode.example):
        return {"role": "assistant", "content": episode.completion}
    from trl.chat_template_utils import parse_response

    return parse_response(tokenizer, list(episode.completion_ids), prefix=list(episode.prompt_ids))


def _copied(value: Any) -> Any:
    """So that a function may change its arguments, and neither the dataset nor the next reward sees that."""
    if type(value) is list:
        return [_copied(item) for item in value]
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return copy.deepcopy(value) if isinstance(value, list | dict | set | np.ndarray | Tensor) else value


def _as_text(solution: Any) -> str:
    """TRL's accuracy rewards grade nothing against a number, and misread 1e-05."""
    if solution is None or solution != solution:
        return ""
    return format(Decimal(str(solution)), "f") if type(solution) in (int, float) else str(solution)


def is_centred(rewards: list[Reward]) -> bool:
    """Whether the score is as the paper's: one model's, of plain text, on which the references average 0."""
    counted = [reward for reward in rewards if reward.weight]
    if [one.weight for one in counted] != [1] or not is_reward_model(only := counted[0]):
        return False
    return not only.reader.trained_on_chats and hasattr(getattr(unwrap_model(only.model), "config", None), SCORE_OFFSET)
