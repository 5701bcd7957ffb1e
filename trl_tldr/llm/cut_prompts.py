"""Finding out that a server has read only part of a prompt. Ollama does so, and answers as if nothing had happened."""

import re
from collections.abc import Callable

FILLER = " and so on" * 16
SMALLEST_WINDOW = 256  # tokens
_WINDOW_MARGIN = 4
# Tokenizers join no two of these into one token, or only in a few cases such as "'s".
_PIECE = re.compile(r"[\u3040-\u9fff]{1,2}|[^\W\d]+|\d{1,3}|[^\w\s]+")


def is_cut(prompt: str, tokens_read: int, count_with_filler: Callable[[], int | None]) -> bool:
    """Whether `usage.prompt_tokens` is that of a part of the prompt.

    A word has at least one token, so a count below the words settles it. A count that is merely low, or that is the
    size of a usual window, costs one more call: with `FILLER` after it, only a prompt that is cut counts the same.
    """
    if tokens_read < len(prompt.split()):
        return True
    if tokens_read < SMALLEST_WINDOW - _WINDOW_MARGIN:
        return False
    is_round = any((tokens_read + _WINDOW_MARGIN) % step <= 2 * _WINDOW_MARGIN for step in (512, 1000))
    is_low = tokens_read < len(_PIECE.findall(prompt))
    return (is_round or is_low) and count_with_filler() == tokens_read
