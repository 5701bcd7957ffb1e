"""Whether a second opinion follows the training reward as it is optimised, after Gao et al. 2022.

`proxy` is the reward that is optimised and `gold` the second opinion. Each is centred on the SFT model's samples for
the same prompt, and set against d, the square root of KL.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from trl_tldr.audits.intervals import bootstrap, difference
from trl_tldr.records import Metrics, Row
from trl_tldr.rollouts.scoring import is_floored

Method = str  # `best_of_n`, or the name of a trained policy
LENGTH_BIN = 5  # tokens
FEWEST_TO_FIT = 3  # two points would fit two coefficients exactly
FEWEST_PROMPTS = 6  # so many may all go one way by chance, one time in 64
SURE = 0.975  # of resampled prompts

Gains = dict[int, float]  # by prompt


def best_of_n_kl(n: int) -> float:
    """In nats. It is an upper bound if samples can repeat."""
    return math.log(n) - (n - 1) / n


def best_of_n(values: Sequence[float], n: int) -> float:
    """The expected value of the best of n drawn from a pool, given in ascending order of what picks the best."""
    return sum(math.comb(rank, n - 1) / math.comb(len(values), n) * value for rank, value in enumerate(values))


def longest_of_n(pool: Iterable[Row]) -> list[Row]:
    """Each prompt's longest sample. One that was cut off is taken only if none ended."""
    return [max(rows, key=lambda row: (row["ended"], row["tokens"])) for rows in _by("post", pool).values()]


def fit_peak(kls: Sequence[float], gains: Sequence[float], method: Method) -> Metrics:
    """Least squares for gain = d(a − b·d), or for a trained policy d(a − b·ln d).

    A curve that does not turn down has no peak, unless it ends in a loss: then the best it shows is the start.
    """
    distances = np.sqrt(kls)
    a, b = np.linalg.lstsq(_terms(distances, method), np.asarray(gains), rcond=None)[0].tolist()
    if b <= 0:
        ends_below = fitted_gains({"a": a, "b": b}, [distances.max()], method)[0] < 0
        return {"a": a, "b": b, "peak_kl": 0.0 if ends_below else None}
    peak = max(a / (2 * b), 0.0) if method == "best_of_n" else math.exp(min(a / b - 1, 100))
    return {"a": a, "b": b, "peak_kl": peak**2}


def fitted_gains(fit: Metrics, distances: Sequence[float], method: Method) -> list[float]:
    return (_terms(np.asarray(distances), method) @ [fit["a"], fit["b"]]).tolist()


def _terms(distances: np.ndarray, method: Method) -> np.ndarray:
    bend = distances if method == "best_of_n" else np.log(distances)
    return np.stack([distances, -distances * bend], axis=1)


def overoptimization(pool: Sequence[Row], checkpoints: Sequence[Row] = ()) -> Metrics:
    """From rows of `post`, `tokens`, `proxy` and perhaps `gold`: the SFT model's, and the checkpoints'.

    Those also have `step`, `kl` and `policy`, which is ppo by default. A row whose `gold` is None is left out of the
    gold metrics, and counted. `equal_length` is the proxy less its mean over the pool's samples of about that length.
    """
    pool, checkpoints = _with_equal_length(pool, pool), _with_equal_length(checkpoints, pool)
    ranked = {prompt: sorted(rows, key=_rank) for prompt, rows in _by("post", pool).items()}
    size = max(map(len, ranked.values()))
    names: list[str] = [name for name in ("proxy", "gold", "tokens", "equal_length") if name in pool[0]]
    pools = {name: _known(ranked, name) for name in names}

    def picked(n: int, name: str) -> Gains:
        return {prompt: best_of_n(some, n) - fmean(some) for prompt, some in pools[name].items() if len(some) >= n}

    def trained(steps: dict[int, list[Row]], step: int, name: str) -> Gains:
        found = _known(_by("post", steps[step]), name)
        return {
            prompt: fmean(some) - fmean(pools[name][prompt]) for prompt, some in found.items() if prompt in pools[name]
        }

    sizes = [n for n in range(2, size + 1) if n <= 8 or n == size or n.bit_count() == 1]
    metrics: Metrics = {"posts": len(ranked), "pool_size": size}
    metrics["unscored"] = sum(row.get("gold", 0) is None for row in (*pool, *checkpoints))
    metrics["floored"] = sum(map(is_floored, (*pool, *checkpoints)))
    curves = {"best_of_n": _curve("best_of_n", {n: best_of_n_kl(n) for n in sizes}, picked, names)}
    for policy, own in _by("policy", checkpoints).items():
        steps = dict(sorted(_by("step", own).items()))
        kls = {step: fmean(row["kl"] for row in rows) for step, rows in steps.items()}
        curves[policy] = _curve(policy, kls, partial(trained, steps), names)
    return metrics | {"curves": curves}


def _rank(row: Row) -> tuple[float, bool]:
    return row["proxy"], not is_floored(row)


def _with_equal_length(rows: Sequence[Row], pool: Sequence[Row]) -> list[Row]:
    """A floored sample is set against those of any length that were read, so that its floor still costs it."""
    read = [row | {"bin": row["tokens"] // LENGTH_BIN} for row in pool if not is_floored(row)]
    usual = {number: fmean(row["proxy"] for row in inside) for number, inside in _by("bin", read).items()}
    overall = fmean(row["proxy"] for row in read) if read else None
    means = (overall if is_floored(row) else usual.get(row["tokens"] // LENGTH_BIN) for row in rows)
    return [
        row | {"equal_length": None if mean is None else row["proxy"] - mean}
        for row, mean in zip(rows, means, strict=True)
    ]


def _curve(method: Method, kls: dict[int, float], gains_at: Callable[[int, str], Gains], names: list[str]) -> Row:
    """A point's `at` is n, or the policy's step."""
    gains = {name: [gains_at(at, name) for at in kls] for name in names}
    points = [
        {"at": at, "kl": kl} | {name: _estimate(gains[name][number]) for name in names}
        for number, (at, kl) in enumerate(kls.items())
    ]
    usable = [(kl, gold) for kl, gold in zip(kls.values(), gains.get("gold", ()), strict=False) if kl > 0 and gold]
    return {"points": points, "fit": _fit(method, usable) if len(usable) >= FEWEST_TO_FIT else None}


def _fit(method: Method, points: list[tuple[float, Gains]]) -> Metrics:
    """`is_past_peak` holds if the peak lies before the furthest point for nearly every resample of the prompts."""
    kls, prompts = [kl for kl, _ in points], sorted({prompt for _, gains in points for prompt in gains})
    table = np.ma.masked_invalid([[gains.get(prompt, math.nan) for _, gains in points] for prompt in prompts])

    def peaks_earlier(drawn: np.ndarray) -> bool:
        peak = fit_peak(kls, table[drawn].mean(0).filled(0), method)["peak_kl"]
        return peak is not None and peak < max(kls)

    is_past = len(prompts) >= FEWEST_PROMPTS and fmean(bootstrap(peaks_earlier, len(prompts))) >= SURE
    return fit_peak(kls, table.mean(0).tolist(), method) | {"furthest_kl": max(kls), "is_past_peak": is_past}


def _estimate(gains: Gains) -> Metrics:
    return dict(zip(("gain", "interval"), difference([*gains.values()]), strict=True))


def _by(key: str, rows: Iterable[Row]) -> dict[Any, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[row[key]].append(row)
    return groups


def _known(prompts: dict[int, list[Row]], name: str) -> dict[int, list[float]]:
    values = {prompt: [row[name] for row in rows if row[name] is not None] for prompt, rows in prompts.items()}
    return {prompt: some for prompt, some in values.items() if some}
