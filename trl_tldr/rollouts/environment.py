"""What answers the policy between its turns: tools, and the user's environments with an instance for each episode."""

import inspect
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from trl_tldr.data.chat.calls import CallParser, after_answer
from trl_tldr.data.chat.conversation import Chat, messages_in
from trl_tldr.data.chat.template import ChatEncoder
from trl_tldr.data.prompts import given_ids
from trl_tldr.errors import UserError
from trl_tldr.models.sequences import Tokens
from trl_tldr.rollouts.activity import TOOL_TIMEOUT
from trl_tldr.rollouts.episode import Example, asked_in, columns_of
from trl_tldr.rollouts.tools import Tool, as_text, by_name
from trl_tldr.rollouts.workers import Worker
from trl_tldr.waiting import waiting_for

Factory = Callable[[], Any]

NO_TOOLS = ("reset", "get_reward", "get_reply")  # among an environment's public methods
CHOICE = "environment"  # the column that chooses among several factories
EMPTY_PROMPT = [{"role": "user", "content": ""}]  # of a row whose environment gives the whole prompt


class Place:
    """Where one episode happens: every tool, any instance of the user's environment, and the thread that runs them."""

    def __init__(self, factory: Factory | None, tools: list[Tool]) -> None:
        self.worker, self.is_spoiled = Worker(), False
        self.instance: Any = None if factory is None else self.worker.call(factory)
        methods = inspect.getmembers(type(self.instance), _is_method)  # the instance would run its properties
        own = [Tool(getattr(self.instance, name)) for name, _ in methods if name not in NO_TOOLS and name[0] != "_"]
        self.tools = by_name(tools + own)
        self.schemas = [tool.schema for tool in self.tools.values()] or None

    @property
    def name(self) -> str:
        return type(self.instance).__name__

    def method(self, name: str) -> Any:
        return getattr(self.instance, name, None)

    def takes(self, column: str) -> bool:
        """Whether `reset` does. It may leave out those that it does not use."""
        parameters = inspect.signature(self.instance.reset).parameters
        return column in parameters or any(one.kind is one.VAR_KEYWORD for one in parameters.values())

    def reset(self, columns: dict[str, Any]) -> Future[Any]:
        """A plain method is waited for, so that it draws its random numbers alone. Async ones run together."""
        if self.instance is None:
            return self.worker.submit(str)
        columns = {name: value for name, value in columns.items() if self.takes(name)}
        try:
            inspect.signature(self.instance.reset).bind(**columns)
        except TypeError as error:
            raise UserError(f"`{self.name}.reset` is {error}. Give the prompts a column of that name.") from error
        future = self.worker.submit(partial(self.instance.reset, **columns))
        if not inspect.iscoroutinefunction(self.instance.reset):
            future.result()
        return future

    def text_from(self, method: str, returned: Any) -> str:
        if messages_in(returned) and not isinstance(returned, str):
            raise UserError(f"`{self.name}.{method}` returned messages, but must return the text of one.")
        if isinstance(returned, tuple):
            raise UserError(
                f"`{self.name}.{method}` returned a tuple, but must return only the text that the policy reads. A "
                "reward comes from `get_reward`, and `get_reply` ends an episode by returning None."
            )
        return as_text(returned)


def _is_method(member: Any) -> bool:
    """Also under a decorator such as `functools.cache`."""
    return callable(member) and not inspect.ismethod(member) and inspect.isfunction(inspect.unwrap(member))


class Environment:
    """
    Args:
        factory: Makes an instance of the user's environment. With a mapping, a row's `environment` chooses.
        max_turns: The most that the policy takes. The calls in its last are not run.
        timeout: In seconds, for each call of a tool or of `get_reply`.
        scope: In which the user's code runs.
    """

    def __init__(
        self,
        tokenizer: Any,
        tools: Sequence[Callable[..., Any]] = (),
        factory: Factory | Mapping[str, Factory] | None = None,
        max_turns: int | None = None,
        timeout: float | None = TOOL_TIMEOUT,
        scope: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        if not isinstance(tools, list | tuple):
            raise UserError("`tools` must be a list of functions, also of one.")
        self.max_turns, self.timeout, self.scope = max_turns or math.inf, timeout, scope
        self._tools, self._is_chosen_by_row = [Tool(function) for function in tools], isinstance(factory, Mapping)
        self._factories: Mapping[Any, Factory | None] = factory if isinstance(factory, Mapping) else {None: factory}
        with scope():
            self._pool = {name: [self._new_place(name)] for name in self._factories}
        self._firsts = firsts = [places[0] for places in self._pool.values()]
        self.reward_names = list(dict.fromkeys(place.name for place in firsts if place.method("get_reward")))
        self.has_instances = factory is not None
        self.template = ChatEncoder(tokenizer)
        self.parser = CallParser(tokenizer, self.template) if any(place.tools for place in firsts) else None
        if any(place.method("get_reply") for place in firsts):
            after_answer(self.template, {"role": "user", "content": "Go on."}, {})  # refuses an unfit template now
        self.warnings: set[str] = set()  # the subjects of those that have been given

    def open(self, examples: Sequence[Example], seeds: Sequence[int]) -> list[tuple[Place, Chat]]:
        """A place and a prompt for each. Instances are used again, so those of the last call are then spent.

        Args:
            seeds: For the random numbers that each `reset` draws.
        """
        free = {name: self._places(name) for name in self._factories}
        places, resets = [], []
        with waiting_for("an environment's `reset`"):
            for example, seed in zip(examples, seeds, strict=True):
                columns = columns_of(example)
                places.append(next(free[self._choice_in(columns)]))
                with _seeded(seed):
                    resets.append(places[-1].reset(columns))
            observations = [reset.result() for reset in resets]
        return [
            (place, _with_observation(self.chat_in(example), place, observation))
            for example, place, observation in zip(examples, places, observations, strict=True)
        ]

    def takes(self, column: str) -> bool:
        return self.has_instances and any(place.takes(column) for place in self._firsts)

    @property
    def description_length(self) -> int:
        """The most tokens that describing the tools adds to a prompt."""
        lengths = [len(self.template.prompt(Chat(EMPTY_PROMPT, place.schemas))) for place in self._firsts]
        return max(lengths) - len(self.template.prompt(Chat(EMPTY_PROMPT)))

    def prompt_ids(self, place: Place, chat: Chat) -> Tokens:
        return tuple(self.template.prompt(Chat(chat.messages, place.schemas, chat.options)))

    def prompt_length(self, example: Example) -> float:
        """Infinite where a `reset` may add to the prompt."""
        return math.inf if self.has_instances else len(self.prompt_ids(self._firsts[0], self.chat_in(example)))

    def chat_in(self, example: Example) -> Chat:
        prompt = asked_in(example)
        if prompt is None and self.has_instances and given_ids(example) is None:
            return Chat(EMPTY_PROMPT)
        if not isinstance(prompt, Chat):
            raise UserError(
                "Tools and environments need prompts that are conversations. Give each as a list of messages, or in a "
                "recipe set `data.chat: true`."
            )
        return prompt

    def check(self, example: Example) -> None:
        """Refuse a row that `open` would. No code of the user's runs."""
        self.chat_in(example)
        self._choice_in(columns_of(example))

    def _choice_in(self, columns: dict[str, Any]) -> Any:
        """Takes it out of the columns."""
        name = columns.pop(CHOICE, None) if self._is_chosen_by_row else None
        if name not in self._factories:
            raise UserError(f"A row's `{CHOICE}` is {name!r}, but must be one of {', '.join(self._factories)}.")
        return name

    def _places(self, name: Any) -> Iterator[Place]:
        pool = self._pool[name] = [place for place in self._pool[name] if not place.is_spoiled]
        yield from list(pool)
        while True:
            pool.append(self._new_place(name))
            yield pool[-1]

    def _new_place(self, name: Any) -> Place:
        factory = self._factories[name]
        if factory is not None and not callable(factory):
            raise UserError(f"An environment is given as its class, or a function that makes one, not {factory!r:.80}.")
        place = Place(factory, self._tools)
        if factory is not None and not callable(place.method("reset")):
            raise UserError(f"The environment `{place.name}` needs a method `reset`, which starts an episode.")
        return place


def _with_observation(chat: Chat, place: Place, observation: Any) -> Chat:
    *earlier, last = chat.messages
    content = last["content"] + ("" if observation is None else place.text_from("reset", observation))
    if not content and not earlier:
        raise UserError(f"A row has no prompt, and `{place.name}.reset` returned none either.")
    return Chat([*earlier, last | {"content": content}], options=chat.options)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
