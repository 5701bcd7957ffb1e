"""Metrics from saved rows. Nothing here loads a model."""

import math
import statistics
import unicodedata
from collections.abc import Hashable, Sequence
from functools import cache, reduce
from operator import getitem
from types import SimpleNamespace
from typing import Any

import regex

from trl_tldr.records import Metrics, Row
from trl_tldr.rollouts.activity import activity_metrics

ROUGE = ("rouge1", "rouge2", "rougeL")
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_WORD = regex.compile(rf"(?V1)[{_UNSPACED}&&[\p{{L}}\p{{N}}]]\p{{M}}*|(?:[[\p{{L}}\p{{N}}]--{_UNSPACED}]\p{{M}}*)+")
WORD_OR_MARK = regex.compile(rf"{_WORD.pattern}|\S")
LONGEST_WORD = 24  # characters


@cache
def _rouge_scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(list(ROUGE), tokenizer=SimpleNamespace(tokenize=words_of))


def words_of(text: str) -> list[str]:
    """ROUGE's usual words, in any script. Where a script puts no space between words, each character is one."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).lower())


def words_and_marks_of(text: str) -> list[str]:
    """With each punctuation mark and emoji, and with words that have run together cut into threes of letters."""
    found = WORD_OR_MARK.findall(unicodedata.normalize("NFKC", text).lower())
    return [piece for word in found for piece in (regex.findall("..?.?", word) if len(word) > LONGEST_WORD else [word])]


def rouge(reference: str, completion: str) -> dict[str, float]:
    """F-measures, without stemming."""
    return {name: score.fmeasure for name, score in _rouge_scorer().score(reference, completion).items()}


def prompt_groups(rows: Sequence[Row]) -> list[Hashable]:
    """For each row, what tells its prompt from the others. The rows of one prompt are one draw."""
    return [row.get("post_id") or row.get("prompt") or number for number, row in enumerate(rows)]


def estimate(name: str, values: Sequence[float], rows: Sequence[Row]) -> dict[str, float | None]:
    """The mean under `name`, and its standard error under `name_se`, which one prompt does not have."""
    return dict(zip((name, f"{name}_se"), grouped_mean(values, prompt_groups(rows)), strict=True))


def policy_metrics(rows: Sequence[Row], sft_rows: Sequence[Row] | None) -> Metrics:
    """Means over one policy's samples, and its gain over the SFT model's on the same prompts."""
    metrics: Metrics = {"samples": len(rows)}
    for name in (*ROUGE, "score", "kl", "tokens"):
        if name in rows[0]:
            metrics |= estimate(name, [row[name] for row in rows], rows)
    metrics["eos_rate"] = statistics.fmean(row["ended"] for row in rows)
    if activity := activity_metrics(rows):
        metrics["activity"] = activity
    if "rewards" in rows[0]:
        given = {name: [row["rewards"][name] for row in rows] for name in rows[0]["rewards"]}
        known = {name: [value for value in values if value is not None] for name, values in given.items()}
        metrics["rewards"] = {name: statistics.fmean(values) if values else None for name, values in known.items()}
    if sft_rows is not None and "score" in rows[0]:
        metrics |= estimate("score_gain", differences(rows, sft_rows, "score"), rows)
    return metrics


def metric_at(row: Any, keys: Sequence[str]) -> Any:
    return reduce(getitem, keys, row)


def differences(rows: Sequence[Row], others: Sequence[Row], *keys: str) -> list[float]:
    """Post by prompt, of the figure that these keys lead to. Both lists are from one evaluation."""
    return [metric_at(row, keys) - metric_at(other, keys) for row, other in zip(rows, others, strict=True)]


def grouped_mean(values: Sequence[float], groups: Sequence[Hashable]) -> tuple[float, float | None]:
    """The mean, and its standard error if each group is one draw."""
    mean = statistics.fmean(values)
    residuals: dict[Hashable, float] = {}
    for value, group in zip(values, groups, strict=True):
        residuals[group] = residuals.get(group, 0.0) + value - mean
    count, spread = len(residuals), sum(residual**2 for residual in residuals.values())
    return mean, math.sqrt(spread * count / (count - 1)) / len(values) if count > 1 else None
