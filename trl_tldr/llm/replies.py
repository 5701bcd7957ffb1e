"""Reading a judge's reply. Whatever is unclear gives None."""

import json
import re

_LETTER = r"\[\[\s*([ABC])\s*\]\]"
_GRADE = r"\[\[\s*(\d+(?:\.\d+)?)(?:\s*/\s*10)?\s*\]\]"
_PREFERRED = r"\bPreferred[\s*]*:[\s*\"'\[]*(?:Summary |Assistant )?([AB])[\s*\"'.\]]*(?:\([^()\n]*\)\.?)?$"
_MET = r"""["']met["']\s*:\s*["']?(\w+)["']?\s*(?:[,}]|\Z)"""
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
_LABEL = r"\b(?:verdict|final|answer|decision|winner|rating|grade)(?: is)?[\s*:]*"
_CHANNEL = re.compile(r"<\|channel\|>|\Aanalysis(?=[A-Z])|assistantfinal")
_FINAL_CHANNEL = re.compile(r"(?:<\|channel\|>\s*final\s*<\|message\|>|assistantfinal)(.*?)(?=<\||\Z)", re.S)


def without_reasoning(reply: str) -> str:
    """What follows `</think>`, or gpt-oss's final channel, with its control tokens or with those stripped."""
    if _CHANNEL.search(reply):
        return next(reversed(_FINAL_CHANNEL.findall(reply)), "")
    return reply.rpartition("</think>")[2].partition("<think>")[0]


def read_letter(reply: str) -> str | None:
    return _only(_LETTER, reply)


def read_preferred(reply: str) -> str | None:
    return _only(_PREFERRED, reply)


def read_grade(reply: str) -> float | None:
    grade = _only(_GRADE, reply)
    return float(grade) if grade is not None and 1 <= float(grade) <= 10 else None


def read_met(reply: str) -> bool | None:
    """From a JSON object, which a server that holds to no schema may set among other text, or from a bare yes or no."""
    reply = without_reasoning(reply)
    try:
        said = [json.loads(reply, strict=False)["met"]]
    except (ValueError, TypeError, KeyError, RecursionError):
        said = re.findall(_MET, reply, re.I) or [reply.strip().strip("*.")]
    found = {_TRUTHS.get(str(word).lower()) for word in said}
    return found.pop() if len(found) == 1 else None


def _only(marker: str, reply: str) -> str | None:
    """The one marker in the reply, or of several that differ, the one that stands alone on a line or after a label."""
    reply = without_reasoning(reply)
    for pattern in (marker, rf"(?:^[ \t*]*|{_LABEL}){marker}[ \t*.]*$"):
        if (
            len(found := {text.upper() for text in re.findall(pattern, "\n".join(reply.splitlines()), re.I | re.M)})
            == 1
        ):
            return found.pop()
    return None
