"""Authorship obfuscation: another model rewords the answers, so that a judge cannot know its own."""

from trl_tldr.data.chat.conversation import Chat
from trl_tldr.evaluation.judges.base import ComposedJudge, Judge, Verdict
from trl_tldr.llm import prompts
from trl_tldr.llm.language_model import CHARACTERS_PER_TOKEN, LanguageModel, Request
from trl_tldr.llm.ledger import Ledger
from trl_tldr.llm.templates import fill

SPARE_TOKENS = 64


def paraphrased(writer: LanguageModel, ledger: Ledger, text: str) -> str | None:
    """None if the writer's reply is empty or cut off. Of a conversation, only the last turn is reworded."""
    if isinstance(text, Chat):
        *earlier, last = text.messages
        reworded = paraphrased(writer, ledger, last["content"])
        return None if reworded is None else text.with_messages([*earlier, last | {"content": reworded}])
    if not text.strip():
        return text
    limit = 2 * len(text) // CHARACTERS_PER_TOKEN + SPARE_TOKENS
    answer = writer.ask(ledger, Request((fill(prompts.PARAPHRASE, a=text),), limit))
    return None if answer.problem else answer.final or None


class Obfuscated(ComposedJudge):
    def __init__(self, judge: Judge, writer: LanguageModel) -> None:
        self.judge, self.writer = judge, writer
        self.workers, self.orders = min(judge.workers, writer.workers), judge.orders

    @property
    def name(self) -> str:
        return f"{self.judge.name}, on paraphrases by {self.writer.name}"

    def require_ready(self) -> None:
        self.judge.require_ready()
        self.writer.require_ready()

    def in_mode(self, mode: str) -> Judge:
        return Obfuscated(self.judge.in_mode(mode), self.writer)

    def verdict(self, ledger: Ledger, prompt: str, first: str, second: str, reference: str | None = None) -> Verdict:
        one, other = (paraphrased(self.writer, ledger, answer) for answer in (first, second))
        if one is None or other is None:
            return Verdict(None, "A paraphrase is empty or cut off.")
        return self.judge.verdict(ledger, prompt, one, other, reference)
