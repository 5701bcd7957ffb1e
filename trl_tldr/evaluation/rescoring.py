"""A reward model's scores for responses that are at hand as text, whichever tokenizer wrote them."""

import math
from collections.abc import Sequence
from typing import Any

from trl_tldr.models.scoring import score_all
from trl_tldr.records import Row
from trl_tldr.rewards.reading import Reader


def rescored(model: Any, reader: Reader, rows: Sequence[Row], max_tokens: int | None, title: str) -> list[float | None]:
    """For rows of `prompt` and `summary`. None marks one for which the model gave no number."""
    responses = [reader.spaced(row["prompt"], row["summary"]) for row in rows]
    sequences, cut = reader.encode([row["prompt"] for row in rows], responses)
    reader.report(cut, f"{title}: the model")
    return [score if math.isfinite(score) else None for score in score_all(model, sequences, max_tokens, title)]
