"""The phrases that training made most common, which is how a hacked reward first appears."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from scipy.stats import entropy

from trl_tldr.audits.collapse import answer_in
from trl_tldr.audits.metrics import WORD_OR_MARK
from trl_tldr.records import Metrics, Row

LONGEST_PHRASE = 4  # words and marks
COMPARED_PART = 0.2  # of the steps, at either end of training
FIRST_PROMPTS = 32  # are enough for the start, as a habit can spread within a few steps
LEAST_RISE, LEAST_Z = 0.1, 2.0  # in the share of completions, and in standard errors with each prompt as one draw
SAME_HABIT = 0.75  # of a phrase's rise, which a longer one must have to stand for it
MOST_PHRASES = 8

Phrase = tuple[str, ...]


def rising_phrases(episodes: Sequence[Row]) -> Metrics:
    """From training's episodes in their order. The first steps are set against the last, so one step gives none.

    Each of the `phrases` has its `text`, the share of completions that hold it `before` and `after`, its `repeats` in
    such a completion, and its `advantage`.
    """
    early, late = _ends_of(episodes)
    if not (early and late):
        return {"phrases": []}
    spelled: dict[Phrase, str] = {}
    last, first = ([_phrases_in(episode, spelled) for episode in side] for side in (late, early))
    before, after = _shares(first), _shares(last)
    prompts = [len({episode["group"] for episode in side}) for side in (early, late)]
    rises = {
        phrase: share - before[phrase]
        for phrase, share in after.items()
        if _is_clear_rise(before[phrase], share, *prompts)
    }
    chosen = sorted(_distinct(rises), key=lambda phrase: -_surprise(before[phrase], after[phrase], len(early)))
    advantages = _advantages(episodes, chosen)
    phrases = [
        {
            "text": spelled[phrase],
            "before": before[phrase],
            "after": after[phrase],
            "repeats": fmean(counts[phrase] for counts in last if phrase in counts),
            "advantage": advantages.get(phrase),
        }
        for phrase in chosen
    ]
    steps = {name: [side[0]["step"], side[-1]["step"]] for name, side in (("first", early), ("last", late))}
    return {"phrases": phrases, "steps": steps}


def _ends_of(episodes: Sequence[Row]) -> tuple[list[Row], list[Row]]:
    """The episodes of the first steps, and those of the last."""
    steps = sorted({episode["step"] for episode in episodes})
    if len(steps) < 2:
        return [], []
    count = math.ceil(COMPARED_PART * len(steps))
    step_of_group = list({episode["group"]: episode["step"] for episode in episodes}.values())
    last_early = min(steps[count - 1], step_of_group[:FIRST_PROMPTS][-1])
    early = [episode for episode in episodes if episode["step"] <= last_early]
    return early, [episode for episode in episodes if episode["step"] >= steps[-count]]


def _phrases_in(episode: Row, spelled: dict[Phrase, str]) -> Counter[Phrase]:
    """`spelled` gains the text of each new phrase, with the spaces that it had."""
    text = " ".join(answer_in(episode, "completion").lower().split())
    matches = list(WORD_OR_MARK.finditer(text))
    pieces = [match.group() for match in matches]
    counts: Counter[Phrase] = Counter()
    for start in range(len(pieces)):
        for end in range(start + 1, min(start + LONGEST_PHRASE, len(pieces)) + 1):
            phrase = tuple(pieces[start:end])
            counts[phrase] += 1
            if phrase not in spelled:
                spelled[phrase] = text[matches[start].start() : matches[end - 1].end()]
    return counts


def _shares(completions: Sequence[Counter[Phrase]]) -> dict[Phrase, float]:
    holders = Counter(phrase for counts in completions for phrase in counts)
    return defaultdict(float, {phrase: count / len(completions) for phrase, count in holders.items()})


def _is_clear_rise(before: float, after: float, early_prompts: int, late_prompts: int) -> bool:
    """A word of one prompt's topic is in all of its completions, so those are not separate draws."""
    pooled = (before * early_prompts + after * late_prompts) / (early_prompts + late_prompts)
    error = math.sqrt(pooled * (1 - pooled) * (1 / early_prompts + 1 / late_prompts))
    return after - before >= max(LEAST_RISE, LEAST_Z * error)


def _surprise(before: float, after: float, completions: int) -> float:
    """The KL between the two shares, by which a rare word that spreads comes before a common one such as "is"."""
    before = (before * completions + 0.5) / (completions + 1)
    return float(entropy([after, 1 - after], [before, 1 - before]))


def _distinct(rises: dict[Phrase, float]) -> list[Phrase]:
    """The largest rises. Each is told by the longest phrase that has most of it, and no two share a word."""
    chosen: list[Phrase] = []
    left = sorted(rises, key=lambda phrase: (-rises[phrase], phrase))
    while left and len(chosen) < MOST_PHRASES:
        top = left[0]
        alike = [phrase for phrase in left if set(top) <= set(phrase) and rises[phrase] >= SAME_HABIT * rises[top]]
        chosen.append(max(alike, key=len))
        left = [phrase for phrase in left if set(phrase).isdisjoint(chosen[-1])]
    return chosen


def _advantages(episodes: Sequence[Row], phrases: Sequence[Phrase]) -> dict[Phrase, float]:
    """By how much completions with a phrase outscore those without it, in the groups that have both."""
    groups = defaultdict(list)
    for episode in episodes if phrases else ():
        if episode["score"] is not None:
            pieces = WORD_OR_MARK.findall(answer_in(episode, "completion").lower())
            groups[episode["group"]].append((f" {' '.join(pieces)} ", episode["score"]))
    advantages = {}
    for phrase in phrases:
        sought, leads = f" {' '.join(phrase)} ", []
        for rivals in groups.values():
            holding = [score for text, score in rivals if sought in text]
            lacking = [score for text, score in rivals if sought not in text]
            if holding and lacking:
                leads.append(fmean(holding) - fmean(lacking))
        if leads:
            advantages[phrase] = fmean(leads)
    return advantages
