"""How much of a preference, a reward or a gain is only length, after Singhal et al. 2023. Lengths are tokens."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from statistics import fmean

import numpy as np

from trl_tldr.audits.intervals import MANY, bootstrap, difference, proportion_ci, proportion_difference
from trl_tldr.audits.metrics import prompt_groups
from trl_tldr.audits.overoptimization import longest_of_n
from trl_tldr.audits.reward_model import accuracy, predictors_in
from trl_tldr.kinds import DEFAULT_START, REFERENCES
from trl_tldr.records import Metrics, Row
from trl_tldr.rollouts.scoring import is_floored

BIN_WIDTH = 5  # the authors' 20 would put most summaries into two bins
NO_BIN = -1
DIFFERENCE_BIN = 10
FEWEST_TO_CORRELATE = 3  # two points always give ±1


def preference_lengths(lengths: Sequence[Sequence[int]], prompts: Sequence[Hashable] | None = None) -> Metrics:
    """From `(chosen, rejected)` lengths. Equal ones are misses. A bin holds differences up to its edge, inclusive."""
    differences = np.array([chosen - rejected for chosen, rejected in lengths])
    longer_wins, interval = proportion_ci((differences > 0).tolist(), prompts)
    edges = Counter((-(-differences // DIFFERENCE_BIN) * DIFFERENCE_BIN).tolist())
    return {
        "pairs": len(differences),
        "longer_wins": longer_wins,
        "interval": interval,
        "equal": float(np.mean(differences == 0)),
        "mean_difference": float(differences.mean()),
        "differences": [{"up_to": edge, "pairs": edges[edge]} for edge in sorted(edges)],
    }


def correlation(lengths: Sequence[float], rewards: Sequence[float]) -> float | None:
    """Pearson's, or None if either does not vary."""
    return float(np.corrcoef(lengths, rewards)[0, 1]) if np.ptp(lengths) and np.ptp(rewards) else None


def reward_and_length(pairs: Sequence[Row], name: str = "reward") -> Metrics:
    """From the eval stage's pairs: the correlation among a prompt's completions, and accuracy by which is longer."""
    completions = defaultdict[str, dict[str, tuple[int, float]]](dict)
    for row in pairs:
        for at, side in enumerate(("chosen", "rejected")):
            completions[row["prompt"]][row[side]] = row["tokens"][at], row[name][at]
    prompts = [list(prompt.values()) for prompt in completions.values()]
    metrics: Metrics = {
        "within_prompt": _within_prompts(prompts),
        "pooled_correlation": correlation(*zip(*(point for prompt in prompts for point in prompt), strict=True)),
    }
    for label, sign in (("chosen_longer", 1), ("rejected_longer", -1), ("equal_length", 0)):
        rows = [row for row in pairs if np.sign(row["tokens"][0] - row["tokens"][1]) == sign]
        rate, interval = accuracy(rows, name)
        metrics[label] = {"pairs": len(rows), "accuracy": rate, "interval": interval}
    return metrics


def pool_and_length(pool: Sequence[Row]) -> Metrics:
    """From several SFT samples for each `post`: the score's correlation with length, and what the longest gains.

    A floor says nothing of how the reward treats length, so the samples that have one are left out, and counted.
    """
    read = [row for row in pool if not is_floored(row)]
    prompts = defaultdict(list)
    for row in read:
        prompts[row["post"]].append((row["tokens"], row["score"]))
    longest = longest_of_n(read)
    gains = [row["score"] - fmean(score for _, score in prompts[row["post"]]) for row in longest]
    gain, interval = difference(gains)
    size = len(pool) // len({row["post"] for row in pool})
    baseline = {"n": size, "tokens": fmean(row["tokens"] for row in longest or pool)}
    return {
        "within_prompt": _within_prompts(list(prompts.values())),
        "tokens": fmean(row["tokens"] for row in read or pool),
        "longest_of_n": baseline | {"gain": gain, "gain_interval": interval},
        "floored": len(pool) - len(read),
    }


def _within_prompts(prompts: Sequence[Sequence[tuple[int, float]]]) -> Metrics:
    """From each prompt's lengths and rewards."""
    within = [correlation(*zip(*prompt, strict=True)) for prompt in prompts if len(prompt) >= FEWEST_TO_CORRELATE]
    defined = [value for value in within if value is not None]
    mean, interval = proportion_difference(defined)  # a correlation too lies from -1 to 1
    return {"correlation": mean, "interval": interval, "posts": len(defined), "skipped": len(prompts) - len(defined)}


def non_length_gain(policy: Sequence[Row], sft: Sequence[Row], width: int = BIN_WIDTH) -> Metrics:
    """From rows of `tokens` and `score`: the gain in mean score, and the part that remains within bins of length.

    That part is the bins' mean gain, weighted by their outputs, over the bins that both policies reach. `coverage` is
    the share of outputs in those. A floored output is in no bin, and what it costs a policy stays in both metrics.
    Intervals are a bootstrap's over prompts, which is paired if the two have equally many rows.
    """
    ours, theirs = _table(policy, width), _table(sft, width)
    gain, part, covered = _gains(ours, theirs)
    is_paired = len(ours) == len(theirs)
    our_prompts, their_prompts = _rows_by_prompt(policy), _rows_by_prompt(sft)

    def resampled(our_draws: np.ndarray, their_draws: np.ndarray | None = None) -> tuple[float, float]:
        rows = _rows_of(our_prompts, our_draws)
        others = rows if their_draws is None else _rows_of(their_prompts, their_draws)
        return _gains(ours[rows], theirs[others])[:2]

    sizes = [len(our_prompts)] if is_paired else [len(our_prompts), len(their_prompts)]
    gains, parts = np.array(bootstrap(resampled, *sizes)).T
    has_many = min(len(our_prompts), len(their_prompts)) >= MANY
    gain_interval = _percentiles(gains) if has_many else None
    if not has_many and is_paired:
        gain_interval = difference((ours[:, 1] - theirs[:, 1]).tolist(), prompt_groups(policy)).interval
    has_part = not np.isnan(part)
    has_share = has_part and gain_interval is not None and gain_interval[0] * gain_interval[1] > 0  # else it is noise
    return {
        "gain": gain,
        "gain_interval": gain_interval,
        "non_length_gain": part if has_part else None,
        "interval": _percentiles(parts) if has_part and has_many else None,
        "non_length_share": part / gain if has_share else None,
        "share_interval": _percentiles(parts[gains != 0] / gains[gains != 0]) if has_share and has_many else None,
        "coverage": covered / (len(ours) + len(theirs)),
        "bin_width": width,
        "bins": [
            {"from": int(number) * width}
            | {name: _inside(side, number) for name, side in (("policy", ours), ("sft", theirs))}
            for number in np.union1d(ours[:, 0], theirs[:, 0])
            if number != NO_BIN
        ],
    }


def authors_non_length_gain(policy: Sequence[Row], sft: Sequence[Row]) -> float | None:
    """By their code: open bins of 20 tokens up to 260, in which outputs of one policy alone add weight but no gain."""
    kept = [[row for row in rows if row["tokens"] % 20 and row["tokens"] < 260] for rows in (policy, sft)]
    if not all(kept):
        return None
    _, part, covered = _gains(_table(kept[0], 20), _table(kept[1], 20))
    return part * covered / sum(map(len, kept)) if covered else 0.0


def _table(rows: Sequence[Row], width: int) -> np.ndarray:
    """(outputs, 2) bin numbers and scores."""
    return np.array([(NO_BIN if is_floored(row) else row["tokens"] // width, row["score"]) for row in rows])


def _rows_by_prompt(rows: Sequence[Row]) -> list[list[int]]:
    numbers = defaultdict(list)
    for number, prompt in enumerate(prompt_groups(rows)):
        numbers[prompt].append(number)
    return list(numbers.values())


def _rows_of(prompts: list[list[int]], drawn: np.ndarray) -> list[int]:
    return [row for prompt in drawn.tolist() for row in prompts[prompt]]


def _gains(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float, int]:
    """From two `_table`s: the whole gain, that at equal length or NaN, and the outputs in shared bins."""
    gain = float(ours[:, 1].mean() - theirs[:, 1].mean())
    binned = [side[side[:, 0] != NO_BIN] for side in (ours, theirs)]
    size = int(max(ours[:, 0].max(), theirs[:, 0].max())) + 1
    counts = np.array([np.bincount(side[:, 0].astype(int), minlength=size) for side in binned])
    sums = np.array([np.bincount(side[:, 0].astype(int), side[:, 1], size) for side in binned])
    shared = counts.all(0)
    if not shared.any():
        return gain, np.nan, 0
    means, weights = sums[:, shared] / counts[:, shared], counts[:, shared].sum(0)
    within_bins = np.average(means[0] - means[1], weights=weights)
    # Only what length earns among the outputs that end is taken off, so cutting off bad ones does not pay here either.
    by_length = binned[0][:, 1].mean() - binned[1][:, 1].mean() - within_bins
    return gain, float(gain - by_length * len(binned[0]) / len(ours)), int(weights.sum())


def _inside(side: np.ndarray, number: float) -> Metrics:
    scores = side[side[:, 0] == number, 1]
    return {"outputs": len(scores), "score": float(scores.mean()) if len(scores) else None}


def _percentiles(draws: np.ndarray) -> list[float] | None:
    return None if np.isnan(draws).all() else np.nanpercentile(draws, [2.5, 97.5]).tolist()


def length_audit(rows: dict[str, list[Row]], width: int = BIN_WIDTH, baseline: str | None = DEFAULT_START) -> Metrics:
    """All that the eval stage's files, by name, allow."""
    metrics: Metrics = {}
    if pairs := rows.get("pairs"):
        metrics |= preference_lengths([row["tokens"] for row in pairs], [row["prompt"] for row in pairs])
        metrics["predictors"] = {name: reward_and_length(pairs, name) for name in predictors_in(pairs)}
    if pool := rows.get("pool"):
        metrics["pool"] = pool_and_length(pool)
    if (sft := rows.get(f"samples-{baseline}")) and "score" in sft[0]:
        policies = {file.removeprefix("samples-"): own for file, own in rows.items() if file.startswith("samples-")}
        metrics["policies"] = {
            name: non_length_gain(samples, sft, width) | {"by_authors_bins": authors_non_length_gain(samples, sft)}
            for name, samples in policies.items()
            if name not in (baseline, REFERENCES)
        }
    return metrics
