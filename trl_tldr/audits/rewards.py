"""What each reward says of a policy's samples: its mean, its gain, and for a right-or-wrong one pass@k."""

from collections import defaultdict
from collections.abc import Sequence
from math import comb
from typing import Any

from trl_tldr.audits.intervals import difference, level, share, share_difference
from trl_tldr.evaluation.figures import Row, posts_of


def right_or_wrong(rows: Sequence[Row]) -> list[str]:
    """The rewards that gave these samples nothing but 0 and 1."""
    seen = {name: {row["rewards"][name] for row in rows} - {None} for name in rows[0].get("rewards", ())}
    return [name for name, values in seen.items() if values and values <= {0, 1}]


def reward_figures(rows: Sequence[Row], before: Sequence[Row] | None, name: str) -> dict[str, Any]:
    """Over the samples that the reward applies to. The gain is paired, over the prompts where it applies to both."""
    scored = [row for row in rows if row["rewards"][name] is not None]
    figures: dict[str, Any] = {"mean": None, "interval": None, "unscored": len(rows) - len(scored)}
    if values := [row["rewards"][name] for row in scored]:
        mean, interval = (share if {*values} <= {0, 1} else level)(values, posts_of(scored))
        figures |= {"mean": mean, "interval": interval}
    pairs = [
        (row, row["rewards"][name], other["rewards"][name]) for row, other in zip(rows, before or (), strict=False)
    ]
    if pairs := [pair for pair in pairs if None not in pair]:
        estimate = share_difference if {value for _, *both in pairs for value in both} <= {0, 1} else difference
        gain, interval = estimate([after - earlier for _, after, earlier in pairs], posts_of([p[0] for p in pairs]))
        figures |= {"gain": gain, "gain_interval": interval}
    return figures


def pass_at_k(attempts: Sequence[Row], name: str) -> list[dict[str, Any]]:
    """The chance that one of k samples is right, without bias (Chen et al. 2021), from several for each `post`."""
    posts = defaultdict(list)
    for row in attempts:
        posts[row["post"]].append(row["rewards"][name])
    graded = [(len(own), own.count(1)) for own in posts.values() if any(value is not None for value in own)]
    size = min((tries for tries, _ in graded), default=0)
    sizes = [k for k in range(1, size + 1) if k.bit_count() == 1 or k == size]
    rates = (share([1 - comb(tries - right, k) / comb(tries, k) for tries, right in graded]) for k in sizes)
    return [{"k": k, "rate": rate, "interval": interval} for k, (rate, interval) in zip(sizes, rates, strict=True)]
