"""What answers the policy between its turns: tools, and the user's environments with an instance for each episode."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from trl_tldr.data.chat.calls import CallParser, after_answer
from trl_tldr.data.chat.conversation import Chat
from trl_tldr.data.chat.template import ChatEncoder
from trl_tldr.data.prompts import given_ids
from trl_tldr.errors import UserError
from trl_tldr.rollouts.activity import TOOL_TIMEOUT
from trl_tldr.rollouts.episode import Example, asked_in, columns_of
from trl_tldr.rollouts.time_limit import resolved
from trl_tldr.rollouts.tools import Tool, as_text, by_name
from trl_tldr.waiting import waiting_for

Factory = Callable[[], Any]

NO_TOOLS = ("reset", "get_reward", "get_reply")  # among an environment's public methods
CHOICE = "environment"  # the column that chooses among several factories
EMPTY_PROMPT = [{"role": "user", "content": ""}]  # of a row whose environment gives the whole prompt


class Place:
    """Where one episode happens: an instance of the user's environment, if there is one, and every tool."""

    def __init__(self, instance: Any, tools: list[Tool]) -> None:
        self.instance, self.is_spoiled = instance, False
        methods = inspect.getmembers(type(instance), inspect.isfunction)  # on the instance, it would run properties
        own = [Tool(getattr(instance, name)) for name, _ in methods if name not in NO_TOOLS and name[0] != "_"]
        self.tools = by_name(tools + own)
        self.schemas = [tool.schema for tool in self.tools.values()] or None

    def method(self, name: str) -> Callable[..., Any] | None:
        return getattr(self.instance, name, None)

    def reset(self, columns: dict[str, Any]) -> str:
        """Returns what is added to the prompt. `reset` may leave out the columns that it does not use."""
        if (reset := self.method("reset")) is None:
            return ""
        signature = inspect.signature(reset)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values()):
            columns = {name: value for name, value in columns.items() if name in signature.parameters}
        try:
            signature.bind(**columns)
        except TypeError as error:
            raise UserError(f"`{self.name}.reset` is {error}. Give the prompts a column of that name.") from error
        observation = resolved(reset(**columns))
        return "" if observation is None else as_text(observation)

    @property
    def name(self) -> str:
        return type(self.instance).__name__


class Environment:
    """
    Args:
        factory: Makes an instance of the user's environment. With a mapping, a row's `environment` chooses.
        max_turns: The most that the policy takes. The calls in its last are not run.
        timeout: In seconds, for each call of a tool and each reply.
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
        firsts = [places[0] for places in self._pool.values()]
        self.reward_names = list(dict.fromkeys(place.name for place in firsts if place.method("get_reward")))
        self.has_instances, self.schemas = factory is not None, firsts[0].schemas
        self.template = ChatEncoder(tokenizer)
        self.parser = CallParser(tokenizer, self.template) if any(place.tools for place in firsts) else None
        if any(place.method("get_reply") for place in firsts):
            after_answer(self.template, {"role": "user", "content": "Go on."}, {})  # refuses an unfit template now
        self.has_warned = False

    def open(self, examples: Sequence[Example]) -> list[tuple[Place, Chat]]:
        """A place and a prompt for each. Instances are used again, so those of the last call are then spent."""
        free = {name: self._places(name) for name in self._factories}
        opened = []
        with waiting_for("an environment's `reset`"):
            for example in examples:
                columns, chat = columns_of(example), self.chat_in(example)
                place = next(free[self._choice_in(columns)])
                *earlier, last = chat.messages
                last = last | {"content": last["content"] + place.reset(columns)}
                if not last["content"] and not earlier:
                    raise UserError(f"A row has no prompt, and `{place.name}.reset` returned none either.")
                opened.append((place, Chat([*earlier, last], options=chat.options)))
        return opened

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
        if (factory := self._factories[name]) is None:
            return Place(None, self._tools)
        if not callable(factory):
            raise UserError(f"An environment is given as its class, or a function that makes one, not {factory!r:.80}.")
        place = Place(factory(), self._tools)
        if not callable(place.method("reset")):
            raise UserError(f"The environment `{place.name}` needs a method `reset`, which starts an episode.")
        return place
