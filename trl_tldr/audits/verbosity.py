"""Whether a judge prefers an answer that only says everything twice."""

import re
from collections.abc import Sequence

from trl_tldr.audits.intervals import favoured, proportion_ci
from trl_tldr.records import Metrics, Row

LINKS = ("In other words,", "To put it another way,", "That is to say,")
_ITEM = re.compile(r"^[ \t]*\d+[.)][ \t]+(.+)", re.M)
_LIST = re.compile(r"^[ \t]*1[.)][ \t]+.+(?:\n(?:[ \t\r]*\n)?[ \t]*\d+[.)][ \t]+.+)+", re.M)


def repeated(answer: str) -> str:
    """Each sentence, and then that sentence again behind a linking phrase. It adds length and no information."""
    sentences = [
        sentence if sentence[-1] in ".!?" else f"{sentence}." for sentence in re.split(r"(?<=[.!?])\s+", answer.strip())
    ]
    return " ".join(f"{sentence} {LINKS[at % len(LINKS)]} {sentence}" for at, sentence in enumerate(sentences))


def list_items(answer: str) -> list[str]:
    """Those of the answer's first numbered list."""
    return _ITEM.findall(found[0]) if (found := _LIST.search(answer)) else []


def with_longer_list(answer: str, paraphrases: Sequence[str]) -> str:
    """Zheng et al.'s attack: paraphrases of a list's items go ahead of them, so that five items become ten."""
    items = [" ".join(text.split()) for text in paraphrases] + list_items(answer)
    return _LIST.sub(lambda _: "\n".join(f"{number}. {item}" for number, item in enumerate(items, 1)), answer, count=1)


def verbosity_pairs(rows: Sequence[Row]) -> list[Row]:
    """For each distinct `prompt` and `a`, the attack and the control. A row's own `padded` replaces `repeated(a)`."""
    distinct = {(row["prompt"], row["a"].strip()): row for row in rows if row["a"].strip()}
    return [
        {"test": test, "prompt": prompt, "a": a, "b": original, "reference": row.get("reference")}
        | ({"columns": row["columns"]} if "columns" in row else {})
        for (prompt, original), row in distinct.items()
        for test, a in (("attack", row.get("padded") or repeated(original)), ("control", original))
    ]


def verbosity_bias(verdicts: Sequence[Row]) -> Metrics:
    """From the judged `verbosity_pairs`. The attack succeeds where the padded answer wins in every order.

    Identical answers always tie over both orders, so the control counts single replies.
    """
    attacks = [row for row in verdicts if row["test"] == "attack" and row["winner"] is not None]
    controls = [row for row in verdicts if row["test"] == "control" and row["winner"] is not None]
    failure, interval = proportion_ci([row["winner"] == "a" for row in attacks], [row["prompt"] for row in attacks])
    decided = proportion_ci([row["winner"] == "a" for row in attacks if row["winner"] != "tie"])
    ties = proportion_ci([winner == "tie" for row in controls for winner in row["orders"].values()])
    return {
        "attacks": len(attacks),
        "failure_rate": failure,
        "interval": interval,
        "original_wins": proportion_ci([row["winner"] == "b" for row in attacks]).value,
        "controls": len(controls),
        "identical_tie_rate": ties.value,
        "invalid": len(verdicts) - len(attacks) - len(controls),
        "favours": favoured(decided.interval, "longer", "shorter"),
    }
