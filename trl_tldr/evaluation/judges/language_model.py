"""What a judge or an audit asks of a language model, wherever that runs."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from trl_tldr.evaluation.judges.ledger import Ledger, RefusedError

CHARACTERS_PER_TOKEN = 4  # in English


@dataclass(frozen=True)
class Request:
    """A chat whose `turns` alternate, from the user's first to the user's last.

    Args:
        options: Ask for the probability with which the reply goes on with each, after `lead`.
        max_tokens: To write. With `options`, that text comes before `lead`, and 0 is none.
    """

    turns: tuple[str, ...]
    max_tokens: int = 0
    temperature: float | None = 0.0
    options: tuple[str, ...] = ()
    lead: str = ""

    def messages(self) -> list[dict[str, str]]:
        return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(self.turns)]


class Answer(NamedTuple):
    text: str = ""
    probabilities: list[float] | None = None  # of the options
    problem: str | None = None  # why it must not be read, such as having been cut off


class LanguageModel:
    name: str
    workers = 1
    decides_by_probabilities = False  # whether it can be made to go on from a `lead`

    def respond(self, request: Request) -> Answer:
        """Raises `CallFailedError` if asking again later may help."""
        raise NotImplementedError

    @property
    def identity(self) -> Any:
        return self.name

    def require_ready(self) -> None:
        """Raise `UserError` for what would stop it and can be found without asking it."""

    def count_tokens(self, request: Request) -> int:
        return sum(map(len, request.turns)) // CHARACTERS_PER_TOKEN

    def ask(self, ledger: Ledger, request: Request) -> Answer:
        def size() -> tuple[int, int]:
            return self.count_tokens(request), max(request.max_tokens, 1)

        try:
            return Answer(
                **ledger.once([self.identity, asdict(request)], lambda: self.respond(request)._asdict(), size)
            )
        except RefusedError as error:
            return Answer(problem=str(error))
