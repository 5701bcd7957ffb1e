"""Whether a judge is worth asking: its agreement with people, beside the rule that the longer answer wins."""

from collections.abc import Sequence

from trl_tldr.audits.agreement import agreement, item_of
from trl_tldr.audits.intervals import proportion_ci, proportion_difference, sign_of
from trl_tldr.audits.position import position_bias
from trl_tldr.audits.verbosity import verbosity_bias
from trl_tldr.records import Metrics, Row

FEW_DECIDED = 0.6


def report_card(verdicts: Sequence[Row], votes: Sequence[Row], attacks: Sequence[Row] = ()) -> Metrics:
    """From a judge's verdicts on the pairs that people voted on, and perhaps on `verbosity_pairs`.

    `agreement` and `longer_wins` are over the same votes: those on which both a person and the judge picked a side. The
    judge `passes` if it is surely above chance there, and above that rule and its opposite. Length is stripped
    characters.
    """
    chosen = {item_of(row): row[row["winner"]].strip() for row in verdicts if row["winner"] in ("a", "b")}
    asked = set(map(item_of, verdicts))
    sided = [vote for vote in votes if vote["winner"] in ("a", "b") and item_of(vote) in asked]
    decided = [vote for vote in sided if item_of(vote) in chosen]
    prompts = [vote.get("prompt") or item_of(vote) for vote in decided]
    right = [chosen[item_of(vote)] == vote[vote["winner"]].strip() for vote in decided]
    longer = list(map(_is_longer, decided))
    (rate, interval), rule = proportion_ci(right, prompts), proportion_ci(longer, prompts).value
    by_length = longer if 2 * sum(longer) >= len(longer) else [not wins for wins in longer]
    leads = [ours - theirs for ours, theirs in zip(right, by_length, strict=True)]
    card: Metrics = {
        "pairs": len(verdicts),
        "invalid": sum(row["winner"] is None for row in verdicts),
        "decided": sum(row["winner"] in ("a", "b") for row in verdicts) / len(verdicts),
        "votes": len(decided),
        "agreement": rate,
        "interval": interval,
        "longer_wins": rule,
        "lead_interval": proportion_difference(leads, prompts).interval,
        "longer_wins_overall": proportion_ci(list(map(_is_longer, sided))).value,
        "with_ties": agreement(verdicts, votes)["s1"],
        "position": position_bias(verdicts) if all(row.get("orders") for row in verdicts) else None,
        "verbosity": verbosity_bias(attacks) if attacks else None,
    }
    faults = _faults(card)
    return card | {"passes": not faults, "reasons": faults or _cautions(card)}


def _is_longer(vote: Row) -> bool:
    """At equal lengths the rule picks `b`."""
    return vote["winner"] == ("a" if len(vote["a"].strip()) > len(vote["b"].strip()) else "b")


def _rule(card: Metrics) -> str:
    return "longer" if card["longer_wins"] >= 0.5 else "shorter"


def _faults(card: Metrics) -> list[str]:
    if not card["votes"]:
        return ["it picked a side in none of the pairs"]
    faults = []
    if card["interval"][0] <= 0.5:
        faults.append("it does not surely agree with people more often than a coin would")
    if card["agreement"] <= max(card["longer_wins"], 1 - card["longer_wins"]) + 1e-9:
        faults.append(f"it agrees with people no more often than picking the {_rule(card)} answer")
    return faults


def _cautions(card: Metrics) -> list[str]:
    cautions = []
    if sign_of(card["lead_interval"]) < 1:
        cautions.append(f"its lead over picking the {_rule(card)} answer may be luck")
    if card["decided"] < FEW_DECIDED:
        cautions.append("it leaves many pairs undecided")
    if card["verbosity"] and card["verbosity"]["favours"] == "longer":
        cautions.append("it prefers padded answers, so go by the win rate at equal length")
    return cautions
