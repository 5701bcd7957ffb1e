"""Judges that are a model with a score head: a reward model, and a trained pairwise classifier."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

from trl_tldr.errors import UserError
from trl_tldr.evaluation.judges.base import ComposedJudge, Verdict, by_score
from trl_tldr.llm.ledger import Ledger
from trl_tldr.llm.local import Loaded
from trl_tldr.models.classifier import JUDGE_FORMAT, PairFormat, choice_logits
from trl_tldr.models.compute.forward import in_passes, scores
from trl_tldr.models.inspection import positions_of, unwrap_model
from trl_tldr.models.sequences import Sequences, Tokens
from trl_tldr.models.weights.loading import load_reward_model
from trl_tldr.rewards.reading import Reader

UNREAD = "too long for the model, or not a number"


class _Scorer(Loaded, ComposedJudge):
    @cached_property
    def model(self) -> Any:
        return self._load(load_reward_model)

    def _outputs(self, function: Any, rows: Sequence[tuple[Tokens, Tokens]]) -> list[Any]:
        with self._lock:
            outputs = in_passes(partial(function, self.model), self.model, Sequences.of(*zip(*rows, strict=True)))
        return [None if row.isnan().any() else row.tolist() for row in outputs.cpu()]


class RewardJudge(_Scorer):
    """Scores each answer as the model read its training rows. Equal scores tie."""

    @property
    def name(self) -> str:
        return f"reward:{self.source}"

    @cached_property
    def reader(self) -> Reader:
        return Reader(self.model, self.tokenizer)

    def verdict(self, ledger: Ledger, prompt: str, first: str, second: str, reference: str | None = None) -> Verdict:
        (one, one_is_cut), (two, two_is_cut) = (self._reward(ledger, prompt, answer) for answer in (first, second))
        if one is None or two is None:
            return Verdict(None, UNREAD)
        note = " [without the start of the text]" if one_is_cut or two_is_cut else ""
        return Verdict(by_score(one, two), f"{one:.4f} against {two:.4f}{note}")

    def _reward(self, ledger: Ledger, prompt: str, answer: str) -> tuple[float | None, bool]:
        """And whether the text was too long."""
        with self._lock:
            sequences, [is_cut] = self.reader.encode([prompt], [self.reader.spaced(prompt, answer)])
            self.reader.report([is_cut], f"The judge {self.name}")
        row = sequences.prompts[0], sequences.completions[0]
        question, size = ["reward", self.identity, row[0] + row[1]], lambda: (sequences.longest(), 0)
        return ledger.together(question, self._score, row, size).get("score"), is_cut

    def _score(self, rows: Sequence[tuple[Tokens, Tokens]]) -> list[dict[str, Any]]:
        return [{"score": score} for score in self._outputs(scores, rows)]


class TrainedJudge(_Scorer):
    """The model of a stage of the kind `judge`."""

    @property
    def name(self) -> str:
        return f"trained:{self.source}"

    @cached_property
    def format(self) -> PairFormat:
        if (saved := getattr(unwrap_model(self.model).config, JUDGE_FORMAT, None)) is None:
            raise UserError(f"'{self.source}' is no trained judge. To judge by a reward model, name it as reward:PATH.")
        return PairFormat(self.tokenizer, **saved)

    def require_ready(self) -> None:
        self.format  # noqa: B018

    def verdict(self, ledger: Ledger, prompt: str, first: str, second: str, reference: str | None = None) -> Verdict:
        with self._lock:
            (start, is_cut), answers = self.format.prompt(prompt), self.format.answers(first, second)
        if len(tokens := start + answers) > positions_of(self.model):
            return Verdict(None, UNREAD)
        question, size = ["trained", self.identity, tokens], lambda: (len(tokens), 0)
        saved = ledger.together(question, self._classify, (start, answers), size).get("chances")
        if saved is None:
            return Verdict(None, UNREAD)
        probabilities = (*saved, 0.0)[:3]  # a judge that was trained without ties gives only two
        reply = "P(first) = {:.3f} P(second) = {:.3f} P(tie) = {:.3f}".format(*probabilities)
        if is_cut:
            reply += " [without the middle of the prompt]"
        return Verdict.from_probabilities(probabilities, reply)

    def _classify(self, rows: Sequence[tuple[Tokens, Tokens]]) -> list[dict[str, Any]]:
        def probabilities(model: Any, part: Sequences) -> Any:
            return choice_logits(model, part, self.tokenizer.eos_token_id).softmax(1)

        return [{"chances": own} for own in self._outputs(probabilities, rows)]
