"""A judge's grade as a reward."""

from collections.abc import Callable, Sequence
from typing import Any

from trl_tldr.data.chat.conversation import Chat
from trl_tldr.errors import RunStopped, UserError
from trl_tldr.evaluation.judges.llm import LLMJudge
from trl_tldr.llm.calls import call_all
from trl_tldr.llm.ledger import CallFailedError, Ledger


class JudgeGrade:
    """A reward function: the grade, from 1 to 10, or None where the judge's reply cannot be read.

    ```python
    reward = JudgeGrade(make_judge("openai:MODEL", JudgeSettings(mode="single")), Ledger("calls.jsonl"))
    ```
    """

    def __init__(self, judge: Any, ledger: Ledger | None = None) -> None:
        if not isinstance(judge, LLMJudge) or judge.mode != "single":
            raise UserError("A judge that is a reward must be one language model, in the mode `single`.")
        self.judge, self.ledger = judge, ledger or Ledger()

    def __call__(
        self, prompts: Sequence[Any], completions: Sequence[Any], log_extra: Callable[..., None] | None = None
    ) -> list[float | None]:
        def grade(episode: tuple[Any, Any]) -> tuple[float | None, str]:
            prompt, reply = episode
            texts = episode if isinstance(prompt, str) else (Chat(prompt), reply[-1]["content"])
            return self.judge.grade(self.ledger, dict(zip(("prompt", "a"), texts, strict=True)))

        grades: list[Any] = call_all(
            grade, list(zip(prompts, completions, strict=True)), self.judge.workers, self.ledger
        )
        if failures := [grade for grade in grades if isinstance(grade, CallFailedError)]:
            raise RunStopped(
                f"The judge {self.judge.name} gave no grade: {failures[0]} Its other answers and earlier checkpoints "
                "are saved, and the same command goes on."
            )
        if log_extra is not None:
            log_extra("judge's reply", [reply for _, reply in grades])
        return [value for value, _ in grades]
