"""How much of a reward model's verdict is only that responses end, or do not."""

from collections.abc import Iterator

from trl_tldr.audits.intervals import sign_of
from trl_tldr.records import Metrics
from trl_tldr.report.formats import counted, signed
from trl_tldr.report.results import Results
from trl_tldr.report.sentences import Finding


def neither_ends(run: Results, policy: str, metrics: Metrics) -> bool:
    return "floored" in metrics and not any(run.policies[str(name)]["eos_rate"] for name in (policy, run.baseline))


def unread(run: Results, policy: str, reward: str) -> Finding:
    return True, f"No response of {run.title(policy)} or {run.origin} ends, so {reward} cannot compare them."


def where_both_end(
    run: Results, policy: str, metrics: Metrics, sign: int, direction: int = 1, subject: str = "gain"
) -> Iterator[Finding]:
    """A gain has two parts: ending more often, and scoring higher where both end. `sign` is that of the whole."""
    if not (both_end := metrics.get("where_both_end")):
        return
    title, own_sign = run.title(policy), sign_of(both_end["interval"])
    if both_end["posts"]:
        where = f"On the {counted(both_end['posts'], 'prompt')} where both responses end"
        sentence = f"{where}, {title}'s {subject} is {signed(both_end['gain'], both_end['interval'])}."
    else:
        sentence = f"On no prompt do the responses of both {title} and {run.origin} end."
    is_sure, is_sure_there = sign * direction == 1, own_sign * direction == 1
    ours, theirs = (run.policies[str(name)]["eos_rate"] for name in (policy, run.baseline))
    if is_sure and not is_sure_there and ours > theirs:
        sentence += " It may only have learned to end."
    elif is_sure_there and not is_sure:
        sentence += " That leaves out the responses that did not end, which may be its worst."
    yield bool(direction) and not (is_sure and is_sure_there), sentence
