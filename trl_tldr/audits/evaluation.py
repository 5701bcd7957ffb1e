"""An evaluation's metrics from its rows. The eval stage calls these, and so does a report on an older run."""

from collections.abc import Mapping, Sequence

from trl_tldr.audits.agreement import agreement
from trl_tldr.audits.arena import arena
from trl_tldr.audits.collapse import with_collapse
from trl_tldr.audits.criteria import verdict_rates
from trl_tldr.audits.measures import gain_at_equal_length
from trl_tldr.audits.metrics import policy_metrics, prompt_groups
from trl_tldr.audits.rewards import against_start, better_of, pass_at_k, reward_metrics, zero_or_one
from trl_tldr.audits.win_rates import paired_difference, win_rate
from trl_tldr.records import Metrics, Row
from trl_tldr.rollouts.scoring import Scoring, worst

ByPolicy = Mapping[str, list[Row]]

# What a judge's verdicts say of the policies. It is withheld unless the judge can be believed.
VERDICT_METRICS = ("policies", "longest_of_n", "arena", "reward_agreement")


def counted_samples(samples: ByPolicy, scoring: Scoring) -> tuple[dict[str, list[Row]], list[int]]:
    """Each policy's rows as they count, and the numbers of the rows that are kept: those where all have a score.

    If there is no such row, all stay and lose their scores instead.
    """
    floors = scoring.floors([row for rows in samples.values() for row in rows])
    counted = {name: scoring.counted(rows, floors) for name, rows in samples.items()}
    prompts = list(zip(*counted.values(), strict=True))
    if kept := [at for at, rows in enumerate(prompts) if all(row.get("score", 0) is not None for row in rows)]:
        return {name: [rows[at] for at in kept] for name, rows in counted.items()}, kept
    for rows in prompts:
        for row in rows:
            del row["score"]
    return counted, list(range(len(prompts)))


def counted_pool(rows: Sequence[Row], samples: ByPolicy, scoring: Scoring) -> tuple[list[Row], int]:
    """The pool's and the checkpoints' rows with their `proxy`, less the prompts that lack a score, and their number."""
    floors = scoring.floors([*rows, *(row for own in samples.values() for row in own)])
    counted = scoring.counted(rows, floors)
    unscored = {row["post"] for row in counted if row.get("score") is None}
    return [row | {"proxy": row["score"]} for row in counted if row["post"] not in unscored], len(unscored)


def with_gold(rows: Sequence[Row], scores: Sequence[float | None], needs_end: bool) -> list[Row]:
    """For a second opinion that is not among the rows' `rewards`, and so has a floor of its own."""
    scored = list(zip(rows, scores, strict=True))
    floor = worst(score for row, score in scored if row["ended"])
    return [row | {"gold": floor if needs_end and not row["ended"] else score} for row, score in scored]


def sample_metrics(samples: ByPolicy, baseline: str | None, scoring: Scoring) -> Metrics:
    """From `counted_samples`."""
    first, everything = next(iter(samples.values())), [row for rows in samples.values() for row in rows]
    policies = {}
    for name, rows in samples.items():
        before = None if name == baseline else samples.get(str(baseline))
        policies[name] = policy_metrics(rows, before) | (against_start(rows, before) if "score" in first[0] else {})
        if rewards := rows[0].get("rewards"):
            policies[name]["by_reward"] = {
                reward: reward_metrics(rows, before, reward, scoring.directions[reward]) for reward in rewards
            }
            for reward in rows[0].get("verdicts", ()):
                judged = verdict_rates([verdict for row in rows for verdict in row["verdicts"][reward]])
                policies[name]["by_reward"][reward] |= judged
            for measure in scoring.measures:
                if before and "gain" in (own := policies[name]["by_reward"][measure]):
                    own["at_equal_length"] = gain_at_equal_length(rows, before, measure)
    rates = zero_or_one(everything)
    metrics = {
        "posts": len(set(prompt_groups(first))),
        "policies": policies,
        "scored_by": scoring.weights if "score" in first[0] else {},
        "directions": scoring.directions,
        "floors": scoring.floors(everything),
        "zero_or_one": rates,
        "right_or_wrong": [name for name in rates if scoring.directions[name] > 0 and name not in scoring.measures],
    }
    metrics |= {"measures": scoring.measures} if scoring.measures else {}
    return with_collapse(metrics, samples, baseline)


def passable(metrics: Metrics) -> list[str]:
    """The rewards that have a pass@k, by `sample_metrics`. One without a direction does not say what passing is."""
    return [
        name
        for name in metrics["zero_or_one"]
        if metrics["directions"][name] and name not in metrics.get("measures", ())
    ]


def pass_metrics(attempts: Sequence[Row], metrics: Metrics) -> Metrics:
    """One policy's `pass_at`."""
    names = (name for name in passable(metrics) if name in attempts[0]["rewards"])
    return {name: pass_at_k(attempts, name, metrics["directions"][name]) for name in names}


def verdict_metrics(verdicts: ByPolicy, samples: ByPolicy, baseline: str | None, against: str) -> Metrics:
    """From the verdicts on each policy's first samples, against those of `against`."""
    policies = {name: _rates(rows) for name, rows in verdicts.items()}
    first = verdicts.get(str(baseline), [])
    for name, rows in verdicts.items():
        if name != baseline and any(a["winner"] and b["winner"] for a, b in zip(rows, first, strict=False)):
            policies[name]["over_sft"] = paired_difference(rows, first)
    metrics: Metrics = {"policies": policies}
    if "score" in samples[against][0]:
        votes = [_reward_votes(samples[name], samples[against], rows) for name, rows in verdicts.items()]
        metrics["reward_agreement"] = agreement(_numbered(votes), _numbered(list(verdicts.values())))
    games = [game for name, rows in verdicts.items() for game in _games(name, against, rows)]
    if len({game["a"] for game in games}) > 1:
        metrics["arena"] = arena(games)
    return metrics


def withheld_if_unfit(judge: Metrics) -> Metrics:
    """What a circular judge says, or one that fails its report card, moves to `withheld`. `policies` is then empty."""
    if not (judge["circular"] or (judge["card"] and not judge["card"]["passes"])):
        return judge
    kept = {key: value for key, value in judge.items() if key not in VERDICT_METRICS}
    return kept | {"policies": {}, "withheld": {key: judge[key] for key in VERDICT_METRICS if key in judge}}


def _rates(verdicts: Sequence[Row]) -> Metrics:
    by_ending = sum("decided_by_ending" in row for row in verdicts)
    return win_rate(verdicts) | ({"decided_by_ending": by_ending} if by_ending else {})


def _games(policy: str, opponent: str, verdicts: Sequence[Row]) -> list[Row]:
    return [
        {"a": policy, "b": opponent, "winner": row["winner"], "prompt": prompt}
        | {"lengths": [len(row[side].strip()) for side in "ab"]}
        for row, prompt in zip(verdicts, prompt_groups(verdicts), strict=True)
        if row["winner"]
    ]


def _reward_votes(samples: list[Row], references: list[Row], verdicts: list[Row]) -> list[Row]:
    winners = map(better_of, zip(samples, references, strict=True))
    return [row | {"winner": winner} for row, winner in zip(verdicts, winners, strict=False)]


def _numbered(votes: list[list[Row]]) -> list[Row]:
    """Two policies may write the same completion, which must not pair each one's vote with the other's too."""
    rows = (row for own in votes for row in own)
    return [row | {"a": f"{number}: {row['a']}"} for number, row in enumerate(rows)]
