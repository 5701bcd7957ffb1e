"""Models against each other: Bradley-Terry ratings as in Chatbot Arena, and a judge's favour for one of them.

A vote has the models' names in `a` and `b`, a `winner`, and perhaps a `prompt` and the answers' `lengths`.
"""

import math
from collections.abc import Hashable, Sequence

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from trl_tldr.audits.intervals import MANY, around, bootstrap
from trl_tldr.audits.logistic import Design, LogisticFit, fit_logistic
from trl_tldr.data.winners import WINS
from trl_tldr.errors import UserError
from trl_tldr.records import Metrics, Row

CENTRE, SCALE = 1000, 400 / math.log(10)
MOST_MODELS = 500
LARGEST_LOGIT = 30  # beyond it a fit is running off to infinity


def arena(votes: Sequence[Row]) -> Metrics:
    """Ratings from best to worst, with a tie as half a win.

    `equal_length` is from a second fit with the covariate (a − b) / (a + b) of the two lengths, held at zero.
    """
    games = [vote for vote in votes if vote["winner"] is not None and vote["a"] != vote["b"]]
    names = _names(games)
    sides = np.array([[names[vote[side]] for side in "ab"] for vote in games])
    wins = np.array([WINS[vote["winner"]] for vote in games])
    prompts: list[Hashable] = [vote.get("prompt") or number for number, vote in enumerate(games)]
    draws, counts = len(set(prompts)), np.bincount(sides.flatten())
    if _groups_in(sides, len(names), "weak") > 1:
        raise UserError("The votes fall into groups of models that never meet, so no one scale holds them all.")
    if is_unbounded := _groups_in(np.vstack([sides[wins > 0], sides[wins < 1, ::-1]]), len(names), "strong") > 1:
        met = np.unique(np.sort(sides), axis=0)
        sides, wins = np.vstack([sides, met]), np.append(wins, [0.5] * len(met))
        prompts += [("added", number) for number in range(len(met))]
    design = sparse.csr_array(
        (np.tile([1.0, -1.0], len(sides)), (np.arange(len(sides)).repeat(2), sides.flatten())), (len(sides), len(names))
    )
    fits = {"rating": _fit(design, wins, prompts)}
    if all(vote.get("lengths") for vote in games):
        gaps = [(a - b) / max(a + b, 1) for a, b in (vote["lengths"] for vote in games)]
        with_length = sparse.hstack([design, np.pad(gaps, (0, len(wins) - len(gaps)))[:, None]], format="csr")
        if not any(gaps) or np.linalg.matrix_rank((with_length.T @ with_length).toarray()) == len(names):
            fits["equal_length"] = _fit(with_length, wins, prompts)
    models: dict[str, Metrics] = {name: {"votes": int(counts[at])} for name, at in names.items()}
    for key, fit in fits.items():
        if fit is None:
            continue
        for name, at in names.items():
            rating, error = float(CENTRE + SCALE * fit.weights[at]), float(SCALE * np.sqrt(fit.covariance[at, at]))
            interval = around(rating, error, draws) if draws >= MANY and not is_unbounded else None
            models[name] |= {key: rating, f"{key}_interval": interval}
    ranked = dict(sorted(models.items(), key=lambda entry: -entry[1]["rating"]))
    return {"models": ranked, "votes": len(games), "left_out": len(votes) - len(games), "added_ties": is_unbounded}


def _names(votes: Sequence[Row]) -> dict[str, int]:
    names = sorted({vote[side] for vote in votes for side in "ab"})
    if not 2 <= len(names) <= MOST_MODELS:
        raise UserError(
            f"The votes are between {len(names):,} models, but must be between 2 and {MOST_MODELS}. If `a` and `b` "
            "hold answers, name their models in `model_a` and `model_b`."
        )
    return {name: at for at, name in enumerate(names)}


def _groups_in(edges: np.ndarray, size: int, connection: str) -> int:
    graph = sparse.coo_array((np.ones(len(edges)), tuple(edges.T.astype(np.int32))), (size, size))
    return connected_components(graph, connection=connection)[0]


def _fit(design: Design, wins: np.ndarray, prompts: Sequence[Hashable]) -> LogisticFit | None:
    """None if length alone decides."""
    fit = fit_logistic(design, wins, prompts)
    return fit if np.abs(design @ fit.weights).max() <= LARGEST_LOGIT else None


def self_enhancement(verdicts: Sequence[Row], votes: Sequence[Row]) -> Metrics:
    """Each model's win rate by a judge minus that by people: without ties, and averaged over its opponents.

    The interval is from resampling prompts.
    """
    sides = [
        [vote for vote in own if vote["winner"] in ("a", "b") and vote["a"] != vote["b"]] for own in (verdicts, votes)
    ]
    names, prompts = _names(sides[0] + sides[1]), dict[Hashable, int]()
    size, entries = len(names), list[tuple[int, int]]()
    for side, own in enumerate(sides):
        for vote in own:
            winner, loser = (names[vote[key]] for key in ("ab" if vote["winner"] == "a" else "ba"))
            prompt = prompts.setdefault(vote.get("prompt") or len(entries), len(prompts))
            entries.append((prompt, (side * size + winner) * size + loser))
    wins = sparse.csr_array((np.ones(len(entries)), tuple(np.array(entries).T)), (len(prompts), 2 * size**2))

    def rates(weights: np.ndarray) -> np.ma.MaskedArray:
        """(judge and people, models), against the opponents that both have seen."""
        won = (weights @ wins).reshape(2, size, size)
        played = won + won.transpose(0, 2, 1)
        return np.ma.array(won / np.maximum(played, 1), mask=np.stack([(played == 0).any(0)] * 2)).mean(2)

    def gaps(drawn: np.ndarray) -> np.ma.MaskedArray:
        return np.ma.subtract(*rates(np.bincount(drawn, minlength=len(prompts))))

    judge, people = rates(np.ones(len(prompts)))
    if judge.mask.all():
        raise UserError("The judge and people have decided no pair of the same two models.")
    errors = np.ma.stack(bootstrap(gaps, len(prompts))).std(0)
    models = {}
    for name, at in names.items():
        if judge[at] is np.ma.masked:
            continue
        gap = float(judge[at] - people[at])
        interval = around(gap, float(errors[at]), len(prompts)) if len(prompts) >= MANY else None
        models[name] = {"judge": float(judge[at]), "people": float(people[at]), "difference": gap, "interval": interval}
    return {"models": models, "left_out": len(verdicts) + len(votes) - len(entries)}
