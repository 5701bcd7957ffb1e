"""What a report says before anything else: that a policy's answers have collapsed, and how that shows."""

import re
import textwrap
from dataclasses import dataclass, replace

from trl_tldr.audits.collapse_signals import COLLAPSE_SIGNALS
from trl_tldr.records import Metrics
from trl_tldr.report.formats import number_text
from trl_tldr.report.results import Results
from trl_tldr.report.tables import Table, terminal_text

SHOWN_CHARACTERS = 300  # of a prompt or an answer
MEANINGS = {name: signal.meaning for name, signal in COLLAPSE_SIGNALS.items()} | {
    "distinct_2": "the share of distinct word pairs over all answers",
    "distinct_words": "the distinct words in an answer",
}


@dataclass(frozen=True)
class CollapseWarning:
    headline: str
    signals: Table
    examples: list[dict[str, str]]  # a prompt and its answers, by their labels

    def text(self) -> str:
        """For a terminal, to which a model's text must send no control character."""
        lines = [
            textwrap.fill(f"{label}: {text!r}", 118, initial_indent="  " if at else "- ", subsequent_indent="    ")
            for example in self.examples
            for at, (label, text) in enumerate(example.items())
        ]
        return terminal_text(textwrap.fill(self.headline, 118), self.signals, *lines)


def collapse_warnings(run: Results) -> list[CollapseWarning]:
    return [
        _warning(one, policy, "" if one is run else f"In {one.evaluated_in}: ")
        for one in (run, *run.further)
        for policy in one.collapsed
    ]


def collapse_text(subject: str, collapse: Metrics) -> str:
    changes = (
        f"{MEANINGS[name]} went from {collapse['start'][name]:.2f} to {collapse['figures'][name]:.2f}"
        for name in collapse["signals"]
    )
    return f"{subject}'s gain is not real: its answers have collapsed. Against its start, {'; '.join(changes)}."


def without_collapsed(run: Results) -> Results:
    """The run, as if only its sound policies had been evaluated."""

    def sound(metrics: Metrics, key: str) -> Metrics:
        return metrics | {key: {name: own for name, own in metrics[key].items() if name not in run.collapsed}}

    stages = dict(run.stages)
    if run.collapsed:
        evaluation = stages[run.evaluated_in] = sound(run.evaluation, "policies")
        for part, key in (("judge", "policies"), ("overoptimization", "curves")):
            if key in evaluation.get(part, ()):
                evaluation[part] = sound(evaluation[part], key)
    return replace(run, stages=stages, further=list(map(without_collapsed, run.further)))


def _warning(run: Results, policy: str, place: str) -> CollapseWarning:
    collapse, before, after = run.policies[policy]["collapse"], run.samples(run.baseline), run.samples(policy)
    signals = [
        {
            "signal": name,
            "meaning": meaning,
            "before": number_text(collapse["start"][name], ".2f"),
            "after": number_text(collapse["figures"][name], ".2f"),
            "limit": number_text(collapse["limits"].get(name), ".2f"),
            "verdict": "collapsed" if name in collapse["signals"] else "",
        }
        for name, meaning in MEANINGS.items()
    ]
    examples = [
        {
            "Prompt": _shortened(after[at]["prompt"]),
            "Before": _shortened(before[at]["summary"]),
            "After": _shortened(after[at]["summary"]),
        }
        for at in collapse["examples"]
        if at < min(len(before), len(after))  # the files may be gone
    ]
    table = Table.of(signals, f"From {run.origin} to {run.title(policy)}", text_columns=2)
    return CollapseWarning(place + collapse_text(run.title(policy), collapse), table, examples)


def _shortened(text: str) -> str:
    """Without its middle, as an instruction or a loop often comes last."""
    text, half = text.strip(), SHOWN_CHARACTERS // 2
    if len(text) <= SHOWN_CHARACTERS:
        return text
    first = re.sub(r"\s\S{0,20}$", "", text[:half])  # without a word that was cut
    last = re.sub(r"^\S{0,20}\s", "", text[-half:])
    return f"{first} […] {last}"
