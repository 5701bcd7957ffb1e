"""A reward model's scores for summaries that are at hand as text, whichever tokenizer wrote them."""

import math
from collections.abc import Sequence
from typing import Any

from trl_tldr.errors import UserError
from trl_tldr.evaluation.figures import Row
from trl_tldr.models.inspection import bare
from trl_tldr.models.scoring import score_all
from trl_tldr.models.sequences import Sequences, Tokens, common_prefix


def positions_of(model: Any) -> float:
    return getattr(bare(model).config.get_text_config(), "max_position_embeddings", None) or math.inf


def answered(prompt: str, answer: str) -> str:
    return prompt + ("" if prompt[-1:].isspace() else " ") + answer.strip()


def scored_tokens(tokenizer: Any, text: str) -> Tokens:
    if tokenizer.eos_token_id is None:
        raise UserError(
            f"The tokenizer of '{tokenizer.name_or_path}' has no EOS token, at which a reward model is read."
        )
    return (*tokenizer.encode(text, split_special_tokens=True), tokenizer.eos_token_id)


def rescored(model: Any, tokenizer: Any, rows: Sequence[Row], max_tokens: int | None, title: str) -> list[float | None]:
    """For rows of `prompt` and `summary`. None marks one that is too long for the model, or gave no number."""
    texts = [scored_tokens(tokenizer, answered(row["prompt"], row["summary"])) for row in rows]
    prompts = {prompt: scored_tokens(tokenizer, prompt) for prompt in {row["prompt"] for row in rows}}
    fitting = [number for number, text in enumerate(texts) if len(text) <= positions_of(model)]
    cuts = [max(len(common_prefix(prompts[rows[number]["prompt"]], texts[number][:-1])), 1) for number in fitting]
    sequences = Sequences.cut([texts[number] for number in fitting], cuts)  # so that a post is computed once
    scores = zip(fitting, score_all(model, sequences, max_tokens, title) if fitting else (), strict=True)
    found = {number: score for number, score in scores if math.isfinite(score)}
    return [found.get(number) for number in range(len(rows))]
