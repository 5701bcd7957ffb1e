"""Telling whether two prompts are the same, however they were typed or saved."""

import hashlib
import re
import unicodedata

_TYPOGRAPHY = str.maketrans(
    dict.fromkeys("\u2018\u2019\u201a", "'")
    | dict.fromkeys("\u201c\u201d\u201e", '"')
    | dict.fromkeys("\u2010\u2013\u2014\u2212", "-")
    | dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufe0f\ufeff")  # which nobody can see
)
_SPACE_BESIDE_PUNCTUATION = re.compile(r" (?:(?=\W)|(?<=\W ))")


def prompt_key(prompt: str) -> str:
    """A hash that ignores case, Unicode form, invisible characters, the style of quotes and dashes, and spacing.

    A space between two words or numbers still counts, so `1 23` is not `12 3`.
    """
    if not prompt.isascii():
        prompt = unicodedata.normalize("NFKC", prompt).translate(_TYPOGRAPHY)
    words = _SPACE_BESIDE_PUNCTUATION.sub("", " ".join(prompt.casefold().split()))
    return hashlib.sha256(words.encode(errors="replace")).hexdigest()[:16]
