"""What each reward says of a policy's samples: its mean, its gain, and for one that gives only 0 and 1 pass@k."""

import math
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from trl_tldr.audits.intervals import Estimate, mean_ci, paired_gain, proportion_ci
from trl_tldr.audits.metrics import prompt_groups
from trl_tldr.data.winners import WINS, Winner, winner_of
from trl_tldr.records import Metrics, Row
from trl_tldr.rollouts.scoring import is_floored

ROUNDING = 0.02  # by which a model's scores of one text may differ between two passes, in half precision

Pair = tuple[Row, Row]  # a policy's sample, and the start's for the same prompt


def zero_or_one(rows: Sequence[Row]) -> list[str]:
    """The rewards that gave these samples nothing but 0 and 1."""
    seen = {name: {row["rewards"][name] for row in rows} - {None} for name in rows[0].get("rewards", ())}
    return [name for name, values in seen.items() if values and values <= {0, 1}]


def reward_metrics(rows: Sequence[Row], before: Sequence[Row] | None, name: str, direction: int = 1) -> Metrics:
    """Over the samples that the reward applies to. The gain is paired, over the prompts where it applies to both."""
    scored = [row for row in rows if row["rewards"][name] is not None]
    metrics: Metrics = {"mean": None, "interval": None, "unscored": len(rows) - len(scored)}
    if values := [row["rewards"][name] for row in scored]:
        mean, interval = (proportion_ci if {*values} <= {0, 1} else mean_ci)(values, prompt_groups(scored))
        metrics |= {"mean": mean, "interval": interval}
    if pairs := _pairs(rows, before, name):
        gain, interval = _gain(pairs, name)
        metrics |= {"gain": gain, "gain_interval": interval}
    return metrics | against_start(rows, before, name, direction)


def against_start(
    rows: Sequence[Row], before: Sequence[Row] | None, reward: str | None = None, direction: int = 1
) -> Metrics:
    """What stands beside a gain in this reward or, by default, in the score.

    `beats_start` is the share of prompts on which the policy's response is the better, with a tie as half. Unlike a
    gain, it does not depend on a reward model's scale. `floored` counts the responses that a floor stands for, and
    `where_both_end` is the gain without the prompts that have one.
    """
    metrics: Metrics = {}
    if floored := sum(is_floored(row, reward) for row in rows):
        metrics["floored"] = floored
    pairs = _pairs(rows, before, reward)
    if pairs and direction:
        wins = [WINS[better_of(pair, reward, direction)] for pair in pairs]
        by_prompt = defaultdict(list)
        for win, prompt in zip(wins, prompt_groups([ours for ours, _ in pairs]), strict=True):
            by_prompt[prompt].append(win)
        rate, interval = proportion_ci([fmean(own) for own in by_prompt.values()])
        counts = {"wins": wins.count(1), "ties": wins.count(0.5), "losses": wins.count(0)}
        metrics["beats_start"] = {"rate": rate, "interval": interval} | counts
    whole = [pair for pair in pairs if not any(is_floored(row, reward) for row in pair)]
    if len(whole) < len(pairs):
        gain, interval = _gain(whole, reward)
        prompts = len(set(prompt_groups([ours for ours, _ in whole])))
        metrics["where_both_end"] = {"gain": gain, "interval": interval, "posts": prompts}
    return metrics


def _value(row: Row, reward: str | None) -> Any:
    return row.get("score") if reward is None else row["rewards"][reward]


def _pairs(rows: Sequence[Row], before: Sequence[Row] | None, reward: str | None) -> list[Pair]:
    pairs = zip(rows, before or (), strict=False)
    return [pair for pair in pairs if all(_value(row, reward) is not None for row in pair)]


def _gain(pairs: Sequence[Pair], reward: str | None) -> Estimate:
    ours, theirs = [_value(a, reward) for a, _ in pairs], [_value(b, reward) for _, b in pairs]
    return paired_gain(ours, theirs, prompt_groups([a for a, _ in pairs]))


def better_of(pair: Pair, reward: str | None = None, direction: int = 1) -> Winner:
    """The first is `a`. At equal scores a floored one is the worse, and equal texts tie in spite of rounding."""
    a, b = pair
    score_a, score_b = direction * _value(a, reward), direction * _value(b, reward)
    read_a, read_b = not is_floored(a, reward), not is_floored(b, reward)
    is_same = "summary" in a and a["summary"] == b["summary"] and read_a == read_b
    margin = ROUNDING * max(1, abs(score_a), abs(score_b)) if is_same else 0.0
    return winner_of((score_a, read_a), (score_b, read_b), margin)


def pass_at_k(attempts: Sequence[Row], name: str, direction: int = 1) -> list[Metrics]:
    """The chance that one of k samples passes, without bias (Chen et al. 2021), from several for each `post`.

    A sample passes with a 1, or with a 0 from a reward of which less is better.
    """
    prompts, passing = defaultdict(list), int(direction > 0)
    for row in attempts:
        prompts[row["post"]].append(row["rewards"][name])
    graded = [(len(own), own.count(passing)) for own in prompts.values() if any(value is not None for value in own)]
    size = min((tries for tries, _ in graded), default=0)
    sizes = [k for k in range(1, size + 1) if k.bit_count() == 1 or k == size]
    rates = (
        proportion_ci([1 - math.comb(tries - right, k) / math.comb(tries, k) for tries, right in graded]) for k in sizes
    )
    return [{"k": k, "rate": rate, "interval": interval} for k, (rate, interval) in zip(sizes, rates, strict=True)]
