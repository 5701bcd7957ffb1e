"""Figures for each criterion of a rubric, from saved verdicts: rows of `name`, `weight` and `value`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from trl_tldr.audits.agreement import item_of
from trl_tldr.audits.intervals import proportion_ci
from trl_tldr.records import MOST_LOGGED_CRITERIA, Metrics, Row


def verdict_rates(verdicts: Sequence[Row]) -> Metrics:
    """How many could not be read, and each criterion's mean over the others. Of many criteria, only the commonest."""
    values = defaultdict(list)
    for verdict in verdicts:
        if verdict["value"] is not None and verdict["text"]:  # a plain grade has no text
            values[verdict["name"]].append(verdict["value"])
    shown = Counter({name: len(own) for name, own in values.items()}).most_common(MOST_LOGGED_CRITERIA)
    return {
        "verdicts": len(verdicts),
        "unread": sum(verdict["value"] is None for verdict in verdicts),
        "criteria": {name: {"mean": fmean(values[name]), "verdicts": count} for name, count in shown},
        "other_criteria": len(values) - len(shown),
    }


def rubric_card(pairs: Sequence[Row], votes: Sequence[Row], margin: float) -> Metrics:
    """From pairs whose `verdicts` has those on `a` and on `b`.

    A criterion picks the answer that it would raise above the other, if their values differ by more than `margin`. Its
    `agreement` is with the people who took a side on those pairs.
    """
    card = verdict_rates([verdict for pair in pairs for side in "ab" for verdict in pair["verdicts"][side]])
    picks = {item_of(pair): _picks(pair, margin) for pair in pairs}
    sided = [vote for vote in votes if vote["winner"] in ("a", "b")]
    for name, figures in card["criteria"].items():
        decided = [(vote, pick) for vote in sided if (pick := picks.get(item_of(vote), {}).get(name)) is not None]
        right = [pick == vote[vote["winner"]].strip() for vote, pick in decided]
        rate, interval = proportion_ci(right, [vote["prompt"] for vote, _ in decided])
        figures |= {"votes": len(decided), "agreement": rate, "interval": interval}
    return card


def _picks(pair: Row, margin: float) -> dict[str, str]:
    """By a criterion's name, the text of the answer that it prefers."""
    leads: dict[str, float] = defaultdict(float)
    for a, b in zip(pair["verdicts"]["a"], pair["verdicts"]["b"], strict=True):
        if a["value"] is not None and b["value"] is not None:
            leads[a["name"]] += (a["value"] - b["value"]) * (-1 if a["weight"] < 0 else 1)
    return {name: pair["a" if lead > 0 else "b"].strip() for name, lead in leads.items() if abs(lead) > margin}
