"""Whether a policy's answers have collapsed against those of its start, from an evaluation's rows."""

import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from trl_tldr.audits.collapse_signals import COLLAPSE_SIGNALS, collapse_signals, word_counts
from trl_tldr.audits.intervals import Estimate, difference
from trl_tldr.audits.metrics import prompt_groups
from trl_tldr.kinds import ORIGINAL, REFERENCES
from trl_tldr.records import Metrics, Row

SURE_PART = 0.5  # of a signal's `change`, which the whole interval must be past
EXAMPLES = 2

Values = dict[str, np.ndarray]  # by signal, for each row


def with_collapse(evaluation: Metrics, samples: Mapping[str, Sequence[Row]], baseline: str | None) -> Metrics:
    """Each of the `policies` gets its `collapse`, and `collapsed` names those whose gain is not real."""
    answers = {name: [answer_in(row, "summary") for row in rows] for name, rows in samples.items()}
    values = {name: collapse_signals([row["prompt"] for row in rows], answers[name]) for name, rows in samples.items()}
    means = {
        name: {signal: _mean(found) for signal, found in own.items()} | word_counts(answers[name])
        for name, own in values.items()
    }
    policies = {}
    for name, rows in samples.items():
        collapse: Metrics = {"figures": means[name]}
        if baseline is not None and baseline in samples and name not in (baseline, ORIGINAL, REFERENCES):
            collapse["start"] = means[baseline]
            collapse |= _verdict(values[name], values[baseline], values.get(REFERENCES), prompt_groups(rows))
        policies[name] = evaluation["policies"][name] | {"collapse": collapse}
    collapsed = [name for name, policy in policies.items() if policy["collapse"].get("collapsed")]
    return evaluation | {"policies": policies, "collapsed": collapsed}


def answer_in(row: Row, key: str) -> str:
    """The text under `key`, with the arguments of its calls, since a policy may hand in its answer through a tool."""
    calls = (call for message in row.get("messages", ()) for call in message.get("tool_calls") or ())
    arguments = (call["function"]["arguments"] for call in calls)
    values = [value for given in arguments for value in (given.values() if isinstance(given, dict) else [given])]
    return "\n".join([*map(str, values), row[key]])


def _verdict(ours: Values, start: Values, references: Values | None, prompts: Sequence[Hashable]) -> Metrics:
    fired, limits = [], {}
    for name, signal in COLLAPSE_SIGNALS.items():
        before, after = _mean(start[name]), _mean(ours[name])
        if before is None or after is None:
            continue
        limits[name] = signal.limit(before)
        worse = _worsening(name, ours, start, prompts)
        # What the data's own answers do too is the task, such as to copy a sentence and mend it.
        beyond_task = worse if references is None else _worsening(name, ours, references, prompts)
        is_past = (after - limits[name]) * signal.change > 0
        if is_past and _is_sure(worse) and (beyond_task.value is None or _is_sure(beyond_task)):
            fired.append(name)
    return {"limits": limits, "collapsed": bool(fired), "signals": fired, "examples": _examples(fired, ours, start)}


def _worsening(signal: str, ours: Values, theirs: Values, prompts: Sequence[Hashable]) -> Estimate:
    """Paired by prompt, in units of the signal's `change`."""
    changes = (ours[signal] - theirs[signal]) / COLLAPSE_SIGNALS[signal].change
    known = np.flatnonzero(~np.isnan(changes))
    return difference(changes[known].tolist(), [prompts[at] for at in known.tolist()])


def _is_sure(worsening: Estimate) -> bool:
    return worsening.interval is not None and worsening.interval[0] > SURE_PART


def _examples(fired: Sequence[str], ours: Values, start: Values) -> list[int]:
    """The numbers of rows that have changed most, by each of the signals in turn."""
    chosen: list[int] = []
    for name in [*fired, *fired][:EXAMPLES]:
        changes = np.nan_to_num((ours[name] - start[name]) / COLLAPSE_SIGNALS[name].change, nan=-math.inf)
        changes[chosen] = -math.inf
        chosen.append(int(changes.argmax()))
    return chosen


def _mean(values: np.ndarray) -> float | None:
    return None if np.isnan(values).all() else float(np.nanmean(values))
