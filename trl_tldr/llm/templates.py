"""Filling a question's template, so that users' and models' text stays text inside it."""

import re
from collections.abc import Iterable
from pathlib import Path

from trl_tldr.data.files import read_text
from trl_tldr.errors import UserError

_OURS = re.compile(r"\{(prompt|a|b|name_a|name_b|reference|author_1|author_2|criterion)\}")
_NAME_OUTSIDE_LATEX = re.compile(r"\\[A-Za-z]+(?:\{[^{}]*\})+|(?<![_^])\{([^\W\d][\w. -]*)\}")
_WORD = re.compile(r"[A-Za-z_][\w.]*")
_MEANINGFUL = re.compile(
    r"""\[(?=\[\s*[\w./ ]{1,9}\s*\]\])|\bPreferred(?=[\s*]*:)|["'](?=met["']\s*:)|"""  # a verdict or a grade
    r"<(?=/?(?:request|answer|reference|post|summary|article|criterion)\b)|"  # one of our tags
    # A chat template's special token, which a server would take for one.
    r"<(?=[|\uff5c]|/?(?:think|s)\b|(?:(?:start|end)_of_turn|turn\||bos|eos)>)|\[(?=/?(?:INST|SYSTEM_PROMPT)\])",
    re.I,
)


def read_template(path: str | None) -> str | None:
    text = None if path is None else read_text(Path(path).expanduser()).replace("\r\n", "\n")
    if text is not None and not text.strip():
        raise UserError(f"The judge's template, {path}, is empty.")
    return text


def escape_markers(text: str) -> str:
    """With a backslash inside whatever could pass for a verdict or a delimiter. Other text is unchanged."""
    return _MEANINGFUL.sub(lambda match: match[0] + "\\", text)


def escape_tags(text: str, tags: Iterable[str]) -> str:
    names = "|".join(map(re.escape, tags))
    return re.sub(rf"<(?=/?(?:{names})\b)", r"<\\", text, flags=re.I) if names else text


def names_in_braces(text: str) -> set[str]:
    """What may be the name of a column. LaTeX's `\\boxed{answer}` holds none."""
    return {*filter(None, _NAME_OUTSIDE_LATEX.findall(text))}


def words_in_braces(text: str) -> set[str]:
    """Those names that were surely meant as placeholders, unlike `{your reasons}`."""
    return {*filter(_WORD.fullmatch, names_in_braces(text))}


def placeholders(template: str) -> set[str]:
    return {*_OURS.findall(template), *words_in_braces(template)}


def fill(template: str, /, **texts: str) -> str:
    """In one pass, so that a placeholder inside a text stays as it is. Other braces need no doubling.

    No text can open or close one of the template's own tags.
    """
    starts = {match.start() for pattern in (_OURS, _NAME_OUTSIDE_LATEX) for match in pattern.finditer(template)}
    tags = {*re.findall(r"</([\w-]+)>", template)}

    def filled(match: re.Match[str]) -> str:
        if match.start() not in starts or match[1] not in texts:
            return match[0]
        return escape_tags(escape_markers(texts[match[1]].strip()), tags)

    return re.sub(r"\{([^{}]+)\}", filled, template)
