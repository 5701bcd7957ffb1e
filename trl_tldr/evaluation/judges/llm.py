"""A language model as a judge, in each of the modes."""

from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from trl_tldr.data.chat.conversation import Chat
from trl_tldr.errors import UserError
from trl_tldr.evaluation.judges.base import Choice, ComposedJudge, Verdict, by_score
from trl_tldr.llm import prompts
from trl_tldr.llm.language_model import REPLY_TOKENS, Answer, LanguageModel, Request
from trl_tldr.llm.ledger import Ledger
from trl_tldr.llm.marks import GRADE_LEAD, GRADE_OPTIONS, Mark, grade_in
from trl_tldr.llm.replies import read_letter, read_preferred
from trl_tldr.llm.templates import fill, placeholders

Mode = Literal["pairwise", "single", "reference", "single-reference", "cot", "few-shot", "nplus"]
MODES = get_args(Mode)
TIED_GRADES = 0.1
# A small model gives the tie's marker about half of its probability, whatever the pair, and no swap cancels that.
SURE_TIE = 0.9


@dataclass
class LLMJudge(ComposedJudge):
    """See docs/reference/judge-calls.md for the modes.

    Args:
        template: In place of the mode's question, with `{prompt}`, `{a}`, `{b}` and so on.
        decide_by: The reply's text, or the probabilities of its verdict token. Default: the second, if the model can.
        temperature: Default: 0, or in the N+ protocol the model's own.
        names: What the first and the second answer are called.
    """

    model: LanguageModel
    mode: Mode = "pairwise"
    template: str | None = None
    decide_by: Literal["text", "probabilities", None] = None
    temperature: float | None = None
    max_tokens: int = REPLY_TOKENS
    names: tuple[str, str] = ("A", "B")

    def __post_init__(self) -> None:
        if self.mode not in MODES:
            raise UserError(f"The judge's mode is {self.mode!r}. Choose from {', '.join(MODES)}.")
        if self.decide_by == "probabilities" and not self.model.decides_by_probabilities:
            raise UserError(f"{self.model.name} cannot be made to start its reply, so it must decide by text.")
        self._by_text = self.decide_by == "text" or not self.model.decides_by_probabilities
        self._explains = self._by_text or self.mode == "cot"
        self._question = self.template or prompts.question(self.mode, self._explains)
        needed = {"prompt", "a"} if self.grades else {"prompt", "a", "b"}
        if "reference" in self.mode:
            needed.add("reference")
        used = placeholders(self._question)
        if missing := needed - used:
            raise UserError(f"The judge's template lacks {{{min(missing)}}}, which the {self.mode} mode needs.")
        if extra := used - needed - (set() if self.grades else {"name_a", "name_b"}):
            raise UserError(
                f"The judge's template has {{{min(extra)}}}, which the {self.mode} mode does not fill. It fills "
                f"{', '.join(f'{{{name}}}' for name in sorted(needed))}."
            )
        self.workers, self.orders = self.model.workers, "random" if self.mode == "nplus" else "both"

    @property
    def name(self) -> str:
        return self.model.name

    @property
    def grades(self) -> bool:
        return self.mode.startswith("single")

    def require_ready(self) -> None:
        self.model.require_ready()

    def in_mode(self, mode: Any) -> "LLMJudge":
        return replace(self, mode=mode)

    def renamed(self) -> "LLMJudge | None":
        """With the names exchanged, to tell a liking for a name from one for a slot. None if it shows no names."""
        return replace(self, names=self.names[::-1]) if "name_a" in placeholders(self._question) else None

    def verdict(self, ledger: Ledger, prompt: str, first: str, second: str, reference: str | None = None) -> Verdict:
        texts = {"prompt": prompt, "name_a": self.names[0], "name_b": self.names[1]}
        if "reference" in self.mode:
            own = Answer(reference) if reference else self._own_answer(ledger, prompt)
            if own.problem or not own.final:
                return Verdict(None, f"The judge's own answer is {own.problem or 'empty'}.")
            texts["reference"] = reference or own.final
        if self.grades:
            (one, reply), (two, other) = (self.grade(ledger, texts | {"a": answer}) for answer in (first, second))
            choice = None if one is None or two is None else by_score(one, two, TIED_GRADES)
            return Verdict(choice, f"{reply}\n\n{other}")
        return self._choose(ledger, texts | {"a": first, "b": second})

    def _own_answer(self, ledger: Ledger, prompt: str) -> Answer:
        return self.model.ask(ledger, Request((fill(prompts.OWN_ANSWER, prompt=prompt),), self.max_tokens))

    def _ask(self, ledger: Ledger, turns: tuple[str, ...], lead: str, options: tuple[str, ...]) -> Answer:
        temperature = 0.0 if self.temperature is None and self.mode != "nplus" else self.temperature
        if self._by_text:
            return self.model.ask(ledger, Request(turns, self.max_tokens, temperature))
        tokens, lead = (self.max_tokens, f"\n{lead}") if self._explains else (0, lead)
        return self.model.ask(ledger, Request(turns, tokens, temperature, options, lead))

    def _filled(self, texts: dict[str, str]) -> str:
        has_turns = isinstance(answer := texts["a"], Chat) and len(answer.messages) > 1 and not self.template
        return fill(prompts.MULTI_TURN + self._question if has_turns else self._question, **texts)

    def _choose(self, ledger: Ledger, texts: dict[str, str]) -> Verdict:
        is_nplus = self.mode == "nplus"
        letters, turns = "AB" if is_nplus else "ABC", (*self._examples(), self._filled(texts))
        options = tuple(f" {letter}" if is_nplus else letter for letter in letters)
        answer = self._ask(ledger, turns, "Preferred:" if is_nplus else "[[", options)
        if answer.problem:
            return Verdict(None, f"{answer.text} [{answer.problem}]".lstrip())
        slots: dict[str | None, Choice] = {self.names[0]: "first", self.names[1]: "second", "C": "tie"}
        if answer.probabilities is None:
            return Verdict(slots.get((read_preferred if is_nplus else read_letter)(answer.text)), answer.text)
        probabilities = dict(zip(letters, answer.probabilities, strict=True))
        reply = answer.text + " ".join(f"P({name}) = {probability:.3f}" for name, probability in probabilities.items())
        first, second, tie = (probabilities.get(str(letter), 0.0) for letter in slots)
        between = (first, second, tie) if tie >= SURE_TIE else (first / (1 - tie), second / (1 - tie), 0.0)
        return Verdict.from_probabilities(between, reply)

    def _examples(self) -> list[str]:
        if self.mode != "few-shot":
            return []
        turns, names = [], {"name_a": self.names[0], "name_b": self.names[1]}
        for prompt, first, second, reasons, slot in prompts.EXAMPLES:
            verdict = f"[[{(*self.names, 'C')[slot]}]]"
            turns += [fill(self._question, prompt=prompt, a=first, b=second, **names)]
            turns += [f"{reasons}\n{verdict}" if self._explains else verdict]
        return turns

    def grade(self, ledger: Ledger, texts: dict[str, str]) -> Mark:
        return grade_in(self._ask(ledger, (self._filled(texts),), GRADE_LEAD, GRADE_OPTIONS))
