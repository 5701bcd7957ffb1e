"""The interface of a judge, and a panel of several."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any, Literal, NamedTuple

from trl_tldr.data.winners import winner_of
from trl_tldr.llm.ledger import Ledger

Choice = Literal["first", "second", "tie"]
CHOICES = ("first", "second", "tie")
FLOAT_NOISE = 5e-10  # 7.2 − 7.1 is a little over 0.1


class Verdict(NamedTuple):
    choice: Choice | None  # None if the reply cannot be read
    reply: str = ""
    probabilities: Sequence[float] | None = None  # of each of `CHOICES`, from a judge that gives probabilities

    @classmethod
    def from_probabilities(cls, probabilities: Sequence[float], reply: str = "") -> "Verdict":
        first, second, tie = probabilities
        return cls("tie" if tie > max(first, second) else by_score(first, second), reply, probabilities)


class Judge:
    """Implement `compare`.

    ```python
    class Shorter(Judge):
        def compare(self, prompt, first, second, reference=None):
            return "tie" if len(first) == len(second) else "first" if len(first) < len(second) else "second"
    ```

    Answers are saved under `name`, so change it when you change the judge. Up to `workers` threads call at once.
    """

    workers = 1
    orders: Literal["both", "random"] = "both"

    @property
    def name(self) -> str:
        return type(self).__name__

    def compare(self, prompt: str, first: str, second: str, reference: str | None = None) -> Verdict | Choice | None:
        """ "first", "second", "tie", or None for no verdict. A `Verdict` adds the reasons."""
        raise NotImplementedError

    def require_ready(self) -> None:
        """Raise `UserError` for what would stop it, before any real work is done."""

    def in_mode(self, mode: str) -> "Judge":
        """With its language models asked in another way."""
        return self

    def verdict(self, ledger: Ledger, prompt: str, first: str, second: str, reference: str | None = None) -> Verdict:
        """`compare`, unless the ledger has the answer. A judge that makes several calls saves each instead."""

        def ask() -> dict[str, Any]:
            answer = self.compare(prompt, first, second, reference)
            verdict = answer if isinstance(answer, Verdict) else Verdict(answer)
            if verdict.choice not in (*CHOICES, None):
                raise ValueError(f"{self.name} answered {verdict.choice!r}, not one of {', '.join(CHOICES)} or None.")
            return {"choice": verdict.choice, "reply": verdict.reply, "chances": verdict.probabilities}

        saved = ledger.once([self.name, prompt, first, second, reference], ask)
        return Verdict(saved.get("choice"), saved.get("reply", ""), saved.get("chances"))


class ComposedJudge(Judge):
    """One whose `verdict` makes and saves its own calls."""

    def compare(self, prompt: str, first: str, second: str, reference: str | None = None) -> Verdict:
        return self.verdict(Ledger(), prompt, first, second, reference)


class Panel(ComposedJudge):
    """The choice with the most votes, or a tie if none leads. A member without a verdict has no vote.

    If all give probabilities, their mean decides, so that a liking for one slot cancels as it does for each alone.
    """

    def __init__(self, members: Sequence[Judge]) -> None:
        self.members, self.workers = list(members), min(member.workers for member in members)
        self.orders = "random" if all(member.orders == "random" for member in members) else "both"

    @property
    def name(self) -> str:
        return " + ".join(member.name for member in self.members)

    def require_ready(self) -> None:
        for member in self.members:
            member.require_ready()

    def in_mode(self, mode: str) -> Judge:
        return Panel([member.in_mode(mode) for member in self.members])

    def verdict(self, ledger: Ledger, prompt: str, first: str, second: str, reference: str | None = None) -> Verdict:
        verdicts = [member.verdict(ledger, prompt, first, second, reference) for member in self.members]
        choices = [verdict.choice for verdict in verdicts]
        reply = "; ".join(f"{m.name}: {choice or 'invalid'}" for m, choice in zip(self.members, choices, strict=True))
        probabilities = [verdict.probabilities for verdict in verdicts if verdict.probabilities]
        if len(probabilities) == len(verdicts):
            return Verdict.from_probabilities([fmean(column) for column in zip(*probabilities, strict=True)], reply)
        votes = Counter(choice for choice in choices if choice is not None)
        if not votes:
            return Verdict(None, reply)
        leaders = [choice for choice, count in votes.items() if count == max(votes.values())]
        return Verdict(leaders[0] if len(leaders) == 1 else "tie", reply)


def by_score(first: float, second: float, margin: float = 0.0) -> Choice:
    """`winner_of`, for answers that go by their slots."""
    slots: dict[str, Choice] = {"a": "first", "b": "second", "tie": "tie"}
    return slots[winner_of([first], [second], margin + FLOAT_NOISE)]
