"""What a judge says of one response alone: a grade, or whether it meets a criterion."""

from typing import Any, NamedTuple

from trl_tldr.llm.language_model import Answer
from trl_tldr.llm.replies import read_grade, read_met

GRADES = range(1, 11)
GRADE_LEAD, GRADE_OPTIONS = "[[", tuple(f"{grade}]]" for grade in GRADES)
YES, NO = ("Yes", "yes"), ("No", "no")

VERDICT_TOKENS = 20  # of a structured reply, apart from its reason
LONGEST_REASON = 1000  # characters. llama.cpp refuses a grammar that counts much further


class Mark(NamedTuple):
    value: float | None  # None if the reply cannot be read
    reply: str


def grade_in(answer: Answer) -> Mark:
    if answer.problem:
        return _unread(answer)
    if answer.probabilities is None:
        return Mark(read_grade(answer.text), answer.text)
    grade = sum(number * probability for number, probability in zip(GRADES, answer.probabilities, strict=True))
    return Mark(grade, f"Expected grade {grade:.2f}")


def met_in(answer: Answer) -> Mark:
    """1 or 0, or the probability of a yes."""
    if answer.problem:
        return _unread(answer)
    if answer.probabilities is None:
        return Mark(None if (met := read_met(answer.text)) is None else float(met), answer.text)
    probability = min(sum(answer.probabilities[: len(YES)]), 1.0)
    return Mark(probability, f"P(yes) = {probability:.3f}")


def met_schema(max_tokens: int) -> dict[str, Any]:
    """The reason comes first, so that it can inform the verdict, and is short enough to leave room for that."""
    characters = min(max(2 * (max_tokens - VERDICT_TOKENS), 1), LONGEST_REASON)
    properties = {"reason": {"type": "string", "maxLength": characters}, "met": {"type": "boolean"}}
    return {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}


def _unread(answer: Answer) -> Mark:
    return Mark(None, f"{answer.text} [{answer.problem}]".lstrip())
