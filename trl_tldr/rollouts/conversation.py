"""Episodes of several turns while they go on. Sampled ids are only ever appended to."""

import copy
import logging
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from trl_tldr.data.chat.calls import Turn, after_answer, after_results
from trl_tldr.data.chat.conversation import THINK_END, Chat, Messages
from trl_tldr.errors import RunStopped, UserError
from trl_tldr.models.generation.sampler import Response
from trl_tldr.models.sequences import Tokens
from trl_tldr.rollouts.environment import Environment, Place
from trl_tldr.rollouts.episode import ASKED, Episode, Example, StopReason
from trl_tldr.rollouts.task import Task
from trl_tldr.rollouts.tools import Result, failed
from trl_tldr.rollouts.workers import TimeLimitError, Worker
from trl_tldr.waiting import waiting_for

logger = logging.getLogger(__name__)

MOST_CHARACTERS_PER_TOKEN = 100  # a longer text cannot fit, and is not tokenised
MALFORMED = "The tool call could not be read."


@dataclass
class Conversation:
    """Only the calls run in other threads, because a tokenizer cannot be shared among them."""

    task: Task
    environment: Environment
    example: Example
    place: Place
    chat: Chat
    messages: Messages = field(default_factory=list)  # that follow the prompt
    results: list[Result] = field(default_factory=list)  # of every call that was made
    loss_mask: tuple[bool, ...] = ()
    stop_reason: StopReason = "stop"
    error: str | None = None  # of the environment's `get_reply`
    was_answered: bool = False  # by that

    # Of the latest turn
    _last_token: int = field(init=False)
    _has_called: bool = field(init=False)
    _pending: Future[Any] = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_ids = self.environment.prompt_ids(self.place, self.chat)

    def ask(self, response: Tokens) -> Future[Any] | None:
        before, ids = self.prompt_ids + response[: len(self.loss_mask)], response[len(self.loss_mask) :]
        self.loss_mask += (True,) * len(ids)
        self._last_token, is_whole = ids[-1], ids[-1] in self.task.stop_token_ids
        turn = self._turn(ids, before) if is_whole else Turn(self._as_text(ids))
        self.messages.append(turn.message)
        self._has_called = turn.is_malformed or bool(turn.message.get("tool_calls"))
        if not is_whole:
            self.stop_reason = "length"
        elif self._has_called and self._is_last_turn:
            self.stop_reason = "max_turns"
        elif self._has_called or self.place.method("get_reply"):
            # A thread of its own keeps the time limits of the place's.
            self._pending = Worker().submit(partial(self._run_calls if self._has_called else self._get_reply, turn))
            return self._pending
        return None

    def reply(self) -> Tokens:
        outcome = self._pending.result()
        if outcome is None:
            return ()
        if self._is_last_turn:
            self.stop_reason = "max_turns"
            return ()
        messages, ids = self._with_results(outcome) if self._has_called else self._with_answer(outcome)
        if ids is None:
            self.stop_reason = "length"
            return ()
        self.messages += messages
        self.loss_mask += (False,) * len(ids)
        return ids

    def episode(self, response: Response, reward: Future[Any] | None) -> Episode:
        texts = (message["content"] for message in self.messages if message["role"] == "assistant")
        return Episode(
            prompt_ids=self.prompt_ids,
            completion_ids=response.tokens,
            completion="\n\n".join(filter(None, texts)),
            loss_mask=self.loss_mask,
            sampler_logprobs=response.logprobs,
            stop_reason=self.stop_reason,
            example={**self.example, ASKED: self.chat},
            messages=self.messages,
            calls=tuple(result.failure for result in self.results),
            environment=self.place.instance,
            environment_reward={self.place.name: reward.result()} if reward else {},
        )

    @property
    def _is_last_turn(self) -> bool:
        return sum(message["role"] == "assistant" for message in self.messages) >= self.environment.max_turns

    def _turn(self, ids: Tokens, before: Tokens) -> Turn:
        if self.environment.parser is None or not self.place.tools:
            return Turn(self._as_text(ids))
        turn = self.environment.parser.read(ids, before, self.place.schemas)
        return turn._replace(message=self._as_text(ids)) if turn.is_malformed else turn

    def _as_text(self, ids: Tokens) -> dict[str, Any]:
        return {"role": "assistant", "content": self.task.response_text(ids)}

    def _run_calls(self, turn: Turn) -> list[Result]:
        """In order, since one may change what the next finds."""
        if turn.is_malformed:
            return [failed("unknown", "malformed", MALFORMED)]
        results = []
        for call in turn.message["tool_calls"]:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if tool := self.place.tools.get(name):
                results.append(tool.call(copy.deepcopy(arguments), self.place.worker, self.environment.timeout))
            else:
                results.append(failed(name, "unknown_tool", f"Tool {name} not found."))
        self.place.is_spoiled |= any(result.failure == "timeout" for result in results)  # the call may still be at work
        return results

    def _get_reply(self, turn: Turn) -> str | None:
        said = turn.message["content"]
        if "<think>" in said or THINK_END in said:  # reasoning is no move
            said = said.rpartition(THINK_END)[2].partition("<think>")[0].strip()
        try:
            reply = self.place.worker.call(partial(self.place.instance.get_reply, said), self.environment.timeout)
            self.was_answered = True
            return None if reply is None else self.place.text_from("get_reply", reply)
        except UserError:
            raise
        except TimeLimitError:
            self.error = f"gave no reply within `tool_timeout`, {self.environment.timeout:g} seconds"
        except Exception as error:  # the user's own code
            self.error = f"raised {type(error).__name__}: {error!s:.300}"
        self.stop_reason, self.place.is_spoiled = "error", True
        return None

    def _with_results(self, results: list[Result]) -> tuple[Messages, Tokens | None]:
        """While they leave no room for another turn, the longest gives way to an error."""
        while True:
            messages = [{"role": "tool", "name": result.name, "content": result.text} for result in results]
            ids = self._fitting(messages)
            at = max(range(len(results)), key=lambda at: len(results[at].text))
            error = failed(results[at].name, "too_long", f"The result is too long: {len(results[at].text)} characters.")
            if ids is not None or results[at].failure == "too_long" or len(error.text) >= len(results[at].text):
                self.results += results
                return messages, ids
            results[at] = error

    def _with_answer(self, text: str) -> tuple[Messages, Tokens | None]:
        messages = [{"role": "user", "content": text}]
        return messages, self._fitting(messages)

    def _fitting(self, messages: Messages) -> Tokens | None:
        """What the policy reads of them, if it can write something afterwards."""
        room, template = self.task.max_new_tokens - len(self.loss_mask) - 1, self.environment.template
        if sum(len(message["content"]) for message in messages) > MOST_CHARACTERS_PER_TOKEN * room:
            return None
        if self._has_called:
            ids = after_results(template, messages, self.chat.options)
        else:
            ids = after_answer(template, messages[0], self.chat.options)
        if self._last_token in template.turns.earlier_ends:  # else another stop token has left the turn open
            ids = ids[1:]
        return tuple(ids) if 0 < len(ids) <= room else None


class Conversations:
    """A rollout's, as the `Replier` of its sampler."""

    def __init__(self, task: Task, environment: Environment, examples: Sequence[Example], seeds: Sequence[int]) -> None:
        self.environment, self.has_begun = environment, False
        opened = zip(examples, environment.open(examples, seeds), strict=True)
        self.all = [Conversation(task, environment, example, place, chat) for example, (place, chat) in opened]

    def ask(self, entry: int, response: Tokens) -> Future[Any] | None:
        self.has_begun = True
        return self.all[entry].ask(response)

    def reply(self, entry: int) -> Tokens:
        return self.all[entry].reply()

    def episodes(self, responses: list[Response]) -> list[Episode]:
        self._report_broken_replies()
        self._report_broken_tools()
        places = [one.place for one in self.all]
        rewards = [place.method("get_reward") and place.worker.submit(place.instance.get_reward) for place in places]
        with waiting_for("an environment's `get_reward`"):
            return [
                one.episode(response, reward)
                for one, response, reward in zip(self.all, responses, rewards, strict=True)
            ]

    def _report_broken_replies(self) -> None:
        if not (broken := [one for one in self.all if one.error]):
            return
        cause = f"`{broken[0].place.name}.get_reply` {broken[0].error}"
        if not any(one.was_answered for one in self.all) and 2 * len(broken) > len(self.all):
            raise RunStopped(f"The environment has answered in none of {len(self.all)} episodes. {cause}")
        self._warn_once("get_reply", f"The environment broke off {len(broken)} of {len(self.all)} episodes. {cause}")

    def _report_broken_tools(self) -> None:
        reached = [result for one in self.all for result in one.results if result.failure in (None, "error", "timeout")]
        working = {result.name for result in reached if result.failure is None}
        for result in (result for result in reached if result.name not in working):
            self._warn_once(result.name, f"The tool `{result.name}` has failed every call of a rollout: {result.text}")

    def _warn_once(self, subject: str, text: str) -> None:
        if subject not in self.environment.warnings:
            self.environment.warnings.add(subject)
            logger.warning("%s", text)
