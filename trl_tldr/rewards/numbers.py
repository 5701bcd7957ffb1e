"""A reward for maths problems whose answer is one number."""

import numbers
import re
from collections.abc import Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

from trl_tldr.errors import UserError
from trl_tldr.llm.replies import without_reasoning
from trl_tldr.rewards.notation import Number, numbers_in, plain, value_of

LONGEST_MARKED = 200  # characters

# GSM8K's last line, which a numbered Markdown heading is not.
_HASHES = re.compile(r"####[ \t*]*(?!\d+[.):][ \t]+[*A-Za-z])((?:[-−($€£. ]*\d|-? ?\\)[^\n]*)")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BETWEEN_CHOICES = re.compile(r"(?:[ ,;]|\bor\b|\band\b)+")
_EQUALS = re.compile("(?<![<>!])=")
# Beside a number that is all of an answer. A single letter would be a variable, unless it is a usual unit.
_WORD = r"(?:[^\W\d]{2,}(?![^\W\d])|\b[ACFLVWghlms]\b|(?<=\d)[CFLghlms]\b)"
_WORDS_BEFORE, _WORDS_AFTER = re.compile(rf"(?:{_WORD}|[ :])*\+?"), re.compile(rf"(?:{_WORD}|[ /]|\ba )*\.?")


def correct_number(
    completions: Sequence[Any], answer: Sequence[Any], starts_in_reasoning: Sequence[bool] = (), tolerance: float = 0.0
) -> list[float | None]:
    """1 if a response's whole final answer is the number in the column `answer`, and else 0.

    It reads GSM8K as published. None where the answer is empty.

    Args:
        tolerance: The relative error that is allowed where the answer is no whole number, and so may be rounded.
    """
    scores: list[float | None] = []
    for reply, given, is_thinking in zip(
        completions, answer, starts_in_reasoning or [False] * len(answer), strict=True
    ):
        text = reply if isinstance(reply, str) else reply[-1]["content"]
        expected, found = gold_number(given), final_number(f"<think>{text}" if is_thinking else text)
        scores.append(None if expected is None else float(found is not None and _is_right(found, expected, tolerance)))
    return scores


def _is_right(found: Number, expected: Number, tolerance: float) -> bool:
    may_be_rounded = expected.value.denominator > 1 and found.is_percentage == expected.is_percentage
    allowed = Fraction(tolerance) * abs(expected.value)
    return found.equals(expected) or (may_be_rounded and abs(found.value - expected.value) <= allowed)


def final_number(text: str) -> Number | None:
    """That of the last `#### 18` or `\\boxed{18}`, or else the last of all. Reasoning is no answer."""
    text = without_reasoning(text)
    if marks := _marks(text):
        return _marked_number(text, marks)
    found = numbers_in(plain(text))
    return value_of(found[-1]) if found else None


def gold_number(answer: Any) -> Number | None:
    """Raises for an answer that could be read in two ways, or only in part."""
    if answer is None or answer != answer or (isinstance(answer, str) and not answer.strip()):
        return None
    if isinstance(answer, numbers.Real | Decimal) and not isinstance(answer, bool) and abs(answer) != float("inf"):
        return Number(Fraction(str(answer)))
    if not isinstance(answer, str):
        raise UserError(f"`correct_number` needs a number or a worked solution as the `answer`, not {answer!r:.60}.")
    marks = _marks(answer)
    text = _last_step(plain(marks[-1].content if marks else answer))
    found = numbers_in(text)
    if len(found) == 1 and found[0]["comma"]:
        reason = "has a comma that may be a decimal point, or may separate two numbers. Write it with a point"
    elif len(found) == 1 and text == f"({found[0][0]})":
        reason = "is in brackets, which may stand for a minus sign. Write it with or without that sign"
    elif len(found) == 1 and _is_among_words(found[0]) and (number := value_of(found[0])):
        if not marks or _marked_number(answer, marks):
            return number
        reason = "marks several numbers. `trl.rewards:accuracy_reward` compares sets and algebra"
    else:
        reason = (
            "is not one number. End a worked solution with `#### 18` or `\\boxed{18}`; for algebra, use "
            "`trl.rewards:accuracy_reward`"
        )
    raise UserError(f"The answer {answer.strip()[-80:]!r} {reason}.")


def _check_tolerance(tolerance: Any) -> None:
    if tolerance is not None and (type(tolerance) not in (int, float) or not 0 <= tolerance < 1):
        raise UserError(f"`tolerance` is {tolerance!r}, but must be a number of at least 0 and less than 1.")


correct_number.column_checks = {"answer": gold_number, "tolerance": _check_tolerance}  # type: ignore[attr-defined]


def _is_among_words(found: re.Match[str]) -> bool:
    before, after = found.string[: found.start()], found.string[found.end() :]
    return bool(_WORDS_BEFORE.fullmatch(before) and _WORDS_AFTER.fullmatch(after))


class _Mark(NamedTuple):
    start: int
    end: int
    content: str


def _marks(text: str) -> list[_Mark]:
    """In order. A box that is never closed, as in a response that was cut off, is empty."""
    marks = [_Mark(*found.span(), found[1]) for found in _HASHES.finditer(text) if not _BOX.search(found[1])]
    for found in _BOX.finditer(text):
        content, depth = text[found.end() : found.end() + LONGEST_MARKED], 1
        for at, character in enumerate(content):
            depth += {"{": 1, "}": -1}.get(character, 0)
            if depth == 0:
                marks.append(_Mark(found.start(), found.end() + at + 1, content[:at]))
                break
        else:
            marks.append(_Mark(*found.span(), ""))
    return sorted(marks)


def _marked_number(text: str, marks: list[_Mark]) -> Number | None:
    """The last mark's, unless it is one of a list of choices."""
    last = _only_number(marks[-1].content)
    for earlier, later in zip(marks[-2::-1], marks[::-1], strict=False):
        if not _BETWEEN_CHOICES.fullmatch(plain(text[earlier.end : later.start]) or " "):
            break
        if _only_number(earlier.content) != last:
            return None
    return last


def _only_number(content: str) -> Number | None:
    content = plain(content)
    text = _last_step(content)
    if text.startswith("(") and text.endswith(")") and "," not in text:
        text = text[1:-1].strip()
    found = numbers_in(text)
    is_choice = re.search(r"\d ?(?:, |,[a-z]|or\b|and\b).*=", content)  # as in x = 2 or x = 3
    return value_of(found[0]) if len(found) == 1 and _is_among_words(found[0]) and not is_choice else None


def _last_step(text: str) -> str:
    """What follows the last equals sign."""
    return re.sub("^- ", "-", _EQUALS.split(text)[-1].strip())
