"""Win rates of `a` over `b`, each with its doubts."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean

import numpy as np

from trl_tldr.audits.intervals import Groups, proportion_ci, proportion_difference
from trl_tldr.audits.length_control import length_controlled
from trl_tldr.audits.position import position_bias
from trl_tldr.data.winners import WINS
from trl_tldr.errors import UserError
from trl_tldr.records import Metrics, Row

EDGES = 10


def win_rate(verdicts: Sequence[Row]) -> Metrics:
    """From rows of `a`, `b` and `winner`. A tie is half a win, and length is stripped characters."""
    rows = [row for row in verdicts if row["winner"] is not None]
    wins, groups, counts = [WINS[row["winner"]] for row in rows], _groups(rows), Counter(row["winner"] for row in rows)
    lengths = [(len(row["a"].strip()), len(row["b"].strip())) for row in rows]
    rate, interval = proportion_ci(wins, groups)
    return {
        "win_rate": rate,
        "interval": interval,
        **length_controlled(wins, [a - b for a, b in lengths], groups),
        "judged": len(rows),
        "invalid": len(verdicts) - len(rows),
        "wins": counts["a"],
        "ties": counts["tie"],
        "losses": counts["b"],
        "mean_lengths": [fmean(side) for side in zip(*lengths, strict=True)],
        "bins": length_bins(wins, lengths, groups),
        "unbinned": sum(not all(pair) for pair in lengths),
        "position": position_bias(verdicts) if all(isinstance(row.get("orders"), dict) for row in verdicts) else None,
    }


def _groups(rows: Sequence[Row]) -> list[Hashable]:
    return [row.get("post_id") or row.get("item") or row.get("prompt") or number for number, row in enumerate(rows)]


def length_bins(wins: Sequence[float], lengths: Sequence[tuple[int, int]], groups: Groups = None) -> list[Metrics]:
    """The N+ paper's bins of ln(a's length / b's): ten left edges from least to greatest, less empty ones."""
    rows = zip(wins, lengths, groups or range(len(wins)), strict=True)
    points = [(math.log(a / b), win, group) for win, (a, b), group in rows if a and b]
    if not points:
        return []
    ratios = [ratio for ratio, *_ in points]
    edges, bins = np.linspace(min(ratios), max(ratios), EDGES), defaultdict(list)
    for ratio, win, group in points:
        bins[int(np.searchsorted(edges, ratio, side="right")) - 1].append((win, group))
    return [
        {
            "log_ratio": float(edges[number]),
            "pairs": len(inside),
            "win_rate": fmean(win for win, _ in inside),
            "interval": proportion_ci(*zip(*inside, strict=True)).interval,
        }
        for number, inside in sorted(bins.items())
    ]


def paired_difference(first: Sequence[Row], second: Sequence[Row]) -> Metrics:
    """The first policy's win rate minus the second's, on the prompts where both met the same `b` and got a verdict."""
    has_ids = all(row.get("post_id") for row in (*first, *second))
    wins = [_wins_by_opponent(rows, "post_id" if has_ids else "item") for rows in (first, second)]
    shared = [key for key in wins[0] if key in wins[1]]
    if not shared:
        raise UserError("The two sets of verdicts share no judged row with the same `prompt` and `b`.")
    differences = [fmean(wins[0][key]) - fmean(wins[1][key]) for key in shared]
    mean, interval = proportion_difference(differences, [prompt or b for prompt, b in shared])
    unpaired = len(first) + len(second) - sum(len(side[key]) for side in wins for key in shared)
    return {"difference": mean, "interval": interval, "paired": len(shared), "unpaired": unpaired}


def _wins_by_opponent(rows: Sequence[Row], key: str) -> dict[tuple[str | None, str], list[float]]:
    wins = defaultdict(list)
    for row in rows:
        if row["winner"] is not None:
            wins[row.get(key) or row.get("prompt"), row["b"].strip()].append(WINS[row["winner"]])
    return wins
