"""A reward model's scores for responses that are at hand as text, whichever tokenizer wrote them."""

import math
from collections.abc import Sequence
from typing import Any

from trl_tldr.audits.metrics import Row
from trl_tldr.models.scoring import score_all
from trl_tldr.rewards.reading import Reader


def rescored(model: Any, reader: Reader, rows: Sequence[Row], max_tokens: int | None, title: str) -> list[float | None]:
    """For rows of `prompt` and `summary`. None marks one that is too long for the model, or gave no number."""
    responses = [reader.spaced(row["prompt"], row["summary"]) for row in rows]
    sequences, cut = reader.encode([row["prompt"] for row in rows], responses)
    fitting = [number for number, is_cut in enumerate(cut) if not is_cut]
    scores = score_all(model, sequences.select(fitting), max_tokens, title) if fitting else ()
    found = {number: score for number, score in zip(fitting, scores, strict=True) if math.isfinite(score)}
    return [found.get(number) for number in range(len(rows))]
