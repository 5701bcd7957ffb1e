"""A reward for maths problems whose answer is one number."""

import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from trl_tldr.errors import UserError

_NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])-\s?)?[$€£]?(?P<digits>(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<!\w)\.\d+)"
    r"(?:/(?P<divisor>0*[1-9]\d*))?",
    re.ASCII,
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}")
_THIN_SPACE = re.compile(r"\\[,!]")
# GSM8K's last line, which a Markdown heading is not, or a box's content after any equals sign.
_MARKED = re.compile(r"####[ \t*]*(-?[$€£]?[\d.,/]+)[ \t*.]*\r?$|\\boxed\s*\{(?:[^{}=]*=)*([^}]{0,200})", re.MULTILINE)
LONGEST_NUMBER = 100  # characters
# How a spreadsheet may write an answer. The last number in such a cell is not its value.
_SCIENTIFIC = re.compile(r"[-+]?\d+(\.\d+)?e[-+]?\d{1,3}", re.ASCII | re.IGNORECASE)
_GROUPED = re.compile(r"-?\d{1,3}([ '’]\d{3})+(\.\d+)?", re.ASCII)
_SPREADSHEET_ERROR = re.compile(r"#[A-Z][A-Z/0]*[!?]?")
_ONLY_DIGITS = re.compile(r"[-(]?\d([\d.,' ]*\d)?[-)]?", re.ASCII)


def final_number(text: str) -> Fraction | None:
    """The number in the last `#### 18` or `\\boxed{18}`, or else the last number of all."""
    text = _LATEX_FRACTION.sub(r"\1/\2", text).replace("−", "-").replace("{,}", ",").replace("\\$", "$")
    text = _THIN_SPACE.sub("", text)
    marked = next((line or box for line, box in reversed(_MARKED.findall(text))), "")
    found = _NUMBER.search(marked) or next(reversed(list(_NUMBER.finditer(text))), None)
    if not found or len(found[0]) > LONGEST_NUMBER:
        return None
    value = Fraction(found["digits"].replace(",", "")) / int(found["divisor"] or 1)
    return -value if found["sign"] and not found["sign"].endswith((" ", "\n")) else value


def correct_number(completions: Sequence[Any], answer: Sequence[Any]) -> list[float | None]:
    """1 if a response's final number is that of the column `answer`, and else 0. It reads GSM8K as published.

    None where the answer holds no number.
    """
    texts = (reply if isinstance(reply, str) else reply[-1]["content"] for reply in completions)
    return [
        None if expected is None else float(final_number(text) == expected)
        for text, expected in zip(texts, map(_expected, answer), strict=True)
    ]


def _expected(answer: Any) -> Fraction | None:
    if isinstance(answer, list | dict | bool):
        raise UserError(f"`correct_number` needs a number or a worked solution as the `answer`, not {answer!r:.60}.")
    text = "".join(map(_plain_character, str(answer))).strip()
    if _SPREADSHEET_ERROR.fullmatch(text):
        return None
    if _SCIENTIFIC.fullmatch(text):
        return Fraction(text)
    if _GROUPED.fullmatch(text):
        return Fraction(re.sub("[ '’]", "", text))
    if _ONLY_DIGITS.fullmatch(text) and not _NUMBER.fullmatch(text):
        raise UserError(
            f"`correct_number` cannot tell which number the `answer` {answer!r:.60} is. Write it as in -1234.5, with "
            "a decimal point and the sign in front."
        )
    return final_number(text)


def _plain_character(character: str) -> str:
    """ASCII for any script's digits, spaces and minus. An exponent such as ² is no digit."""
    if character.isdecimal():
        return str(unicodedata.decimal(character))
    return " " if unicodedata.category(character) == "Zs" else character.replace("−", "-")
