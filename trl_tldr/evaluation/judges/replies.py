"""Reading a judge's reply. Whatever is unclear gives None."""

import re

_LETTER = re.compile(r"\[\[\s*([ABC])\s*\]\]", re.I)
_GRADE = re.compile(r"\[\[\s*(\d+(?:\.\d+)?)\s*\]\]")
_PREFERRED = re.compile(r"\bPreferred[\s*]*:[\s*\"']*(?:Summary )?([AB])[\s*\"'.]*$", re.I | re.M)
_THOUGHTS = re.compile(r"\A\s*<think>.*?(?:</think>|\Z)", re.S)


def read_letter(reply: str) -> str | None:
    return _only(_LETTER, reply)


def read_preferred(reply: str) -> str | None:
    return _only(_PREFERRED, reply)


def read_grade(reply: str) -> float | None:
    grade = _only(_GRADE, reply)
    return float(grade) if grade is not None and 1 <= float(grade) <= 10 else None


def _only(marker: re.Pattern[str], reply: str) -> str | None:
    """The one marker in the reply, or of several that differ, the one that is alone on the last line."""
    reply = _THOUGHTS.sub("", reply).strip()
    for part in (reply, reply.rpartition("\n")[2]):
        if len(found := {text.upper() for text in marker.findall(part)}) == 1:
            return found.pop()
    return None
