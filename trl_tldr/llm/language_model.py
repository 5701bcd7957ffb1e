"""What a judge or an audit asks of a language model, wherever that runs."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from trl_tldr.llm.ledger import Ledger, RefusedError
from trl_tldr.llm.replies import without_reasoning
from trl_tldr.llm.settings import ModelSettings

CHARACTERS_PER_TOKEN = 4  # in English
REPLY_TOKENS, REASONING_TOKENS = 512, 8192  # the default limit, and what it becomes for a model that reasons


@dataclass(frozen=True)
class Request:
    """A chat whose `turns` alternate, from the user's first to the user's last.

    Args:
        options: Ask for the probability with which the reply goes on with each, after `lead`.
        max_tokens: To write. With `options`, that text comes before `lead`, and 0 is none.
        schema: A JSON schema for the reply, which is held to it where the model's server can do that.
    """

    turns: tuple[str, ...]
    max_tokens: int = 0
    temperature: float | None = 0.0
    options: tuple[str, ...] = ()
    lead: str = ""
    schema: dict[str, Any] | None = field(default=None, hash=False)

    def messages(self) -> list[dict[str, str]]:
        return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(self.turns)]


class Answer(NamedTuple):
    text: str = ""
    probabilities: list[float] | None = None  # of the options
    problem: str | None = None  # why it must not be read, such as having been cut off

    @property
    def final(self) -> str:
        return without_reasoning(self.text).strip()

    @property
    def is_cut_off(self) -> bool:
        return (self.problem or "").startswith("cut off")


class LanguageModel:
    """A subclass implements `respond`, or if it `answers_in_batches`, `respond_all`."""

    name: str
    settings: ModelSettings
    workers = 1
    decides_by_probabilities = False  # whether it can be made to go on from a `lead`
    answers_in_batches = False
    reasons = False  # before it answers, as far as is known yet

    def respond(self, request: Request) -> Answer:
        """Raises `CallFailedError` if asking again later may help."""
        return self.respond_all([request])[0]

    def respond_all(self, requests: Sequence[Request]) -> list[Answer]:
        return list(map(self.respond, requests))

    @property
    def identity(self) -> Any:
        return self.name

    def limit_for(self, request: Request) -> int:
        """Reasoning counts against the limit, so it gets room of its own unless the user has set one."""
        has_room = self.reasons and request.max_tokens and self.settings.max_tokens is None
        return max(request.max_tokens, REASONING_TOKENS) if has_room else request.max_tokens

    def require_ready(self) -> None:
        """Raise `UserError` for what would stop it, before any real work is done."""

    def is_up(self) -> bool:
        """Whether it answers a trial call right now."""
        return True

    def count_tokens(self, request: Request) -> int:
        return sum(map(len, request.turns)) // CHARACTERS_PER_TOKEN

    def ask(self, ledger: Ledger, request: Request) -> Answer:
        def size() -> tuple[int, int]:
            return self.count_tokens(request), max(self.limit_for(request), 1)

        question, asked = self._question(self.identity, request), self._as_asked(request)
        if self.answers_in_batches:
            return Answer(**ledger.together(question, self._as_saved, request, size, asked))
        try:
            return Answer(**ledger.once(question, lambda: self.respond(request)._asdict(), size, asked))
        except RefusedError as error:
            return Answer(problem=str(error))

    def _question(self, identity: Any, request: Request) -> list[Any]:
        parts = asdict(request)
        if request.schema is None:  # as in the calls that were saved before there were schemas
            del parts["schema"]
        return [identity, parts, *filter(None, [self.settings.reasoning_effort])]

    def _as_asked(self, request: Request) -> dict[str, Any]:
        """For people to read beside the answer."""
        choice = {"lead": request.lead, "options": request.options} if request.options else {}
        return {"model": self.name, "messages": request.messages()} | choice

    def _as_saved(self, requests: list[Request]) -> list[dict[str, Any]]:
        return [answer._asdict() for answer in self.respond_all(requests)]
