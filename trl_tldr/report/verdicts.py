"""Did it work? One answer for each policy, and the figures that it rests on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from trl_tldr.audits.intervals import Estimate, around, around_difference, sign_of
from trl_tldr.kinds import ORIGINAL, REFERENCES
from trl_tldr.records import Metrics
from trl_tldr.report.comparison import change
from trl_tldr.report.formats import gain_text, reward_text
from trl_tldr.report.results import Results
from trl_tldr.report.sentences import LOW_COVERAGE, direction_of, is_zero_or_one, opponent_of, own_prompts

Mood = Literal["good", "unsure", "bad"]


@dataclass(frozen=True)
class Figure:
    """One quantity, for every policy of an evaluation.

    Args:
        means: By policy, the start among them.
        gains: By policy, over the start.
        direction: 1 if more is better, -1 if less is, and 0 if nothing says.
        is_independent: No policy trained on it.
        confirms: The policies for which it is independent, surely better, and so at equal length too.
    """

    title: str
    means: dict[str, Estimate]
    gains: dict[str, Estimate]
    is_rate: bool = False
    direction: int = 1
    is_independent: bool = False
    confirms: frozenset[str] = frozenset()

    def sign(self, policy: str) -> int:
        """1 if it is surely better than the start, and -1 if surely worse."""
        return sign_of(self.gains[policy].interval) * self.direction if policy in self.gains else 0

    def mean_text(self, policy: str) -> str:
        return reward_text(self.means[policy].value, None, self.is_rate)

    def gain_text(self, policy: str) -> str:
        gain = self.gains[policy]
        return gain_text({"gain": gain.value, "gain_interval": gain.interval}, self.is_rate)


@dataclass(frozen=True)
class Verdict:
    """The first of its `figures` is the headline."""

    policy: str
    mood: Mood
    answer: str
    reason: str
    figures: list[Figure]


def verdicts(run: Results) -> list[Verdict]:
    """For each policy that is compared with a start."""
    figures = figures_of(run)
    compared = [name for name in run.policies if name not in (REFERENCES, ORIGINAL, run.baseline)]
    found = []
    for policy in compared if run.baseline in run.policies else ():
        own = [figure for figure in figures if policy in figure.gains]
        found.append(Verdict(policy, *_decide(run, policy, own), own))
    return found


def _decide(run: Results, policy: str, figures: list[Figure]) -> tuple[Mood, str, str]:
    if policy in run.collapsed:
        return "bad", "No", "Its gain is not real: its answers have collapsed."
    if not figures:
        return "unsure", "Not measured", f"No reward, measure or judge compares it with {run.origin}."
    headline = figures[0]
    if headline.sign(policy) < 0:
        return "bad", "No", f"It is surely worse than {run.origin}."
    if headline.sign(policy) == 0:
        return "unsure", "Not surely", f"Its difference from {run.origin} may be chance."
    if worse := [one.title for one in figures if one.is_independent and one.sign(policy) < 0]:
        return "unsure", "In doubt", f"It is surely worse by {' and '.join(worse)}, on which it never trained."
    if better := [one.title for one in figures if policy in one.confirms]:
        return "good", "Yes", f"It is surely better by {' and '.join(better)}, on which it never trained."
    if headline.is_independent or _may_be_length(run, policy):
        return "unsure", "In doubt", "Its gain may be only length, or the whim of a judge that was not checked."
    if headline.title in run.evaluation.get("right_or_wrong", ()):
        return "good", "Yes, by its check", "It passes surely more often, on prompts that it never saw."
    return "unsure", "By the reward alone", "No independent measure or judge confirms the gain."


def _may_be_length(run: Results, policy: str) -> bool:
    gain = run.length.get("policies", {}).get(policy)
    if gain is None or run.is_scored_by_one_function or run.evaluation.get("right_or_wrong"):
        return False
    return gain["coverage"] < LOW_COVERAGE or sign_of(gain["interval"]) < 1


def figures_of(run: Results) -> list[Figure]:
    """The score, any rewards that it sums, and then all that can speak for or against it."""
    if not run.policies or run.evaluation.get("lacks_rows"):
        return []
    figures = [_score(run)] if len(run.scored_by) > 1 else []
    figures += [_reward(run, name) for name in run.scored_by]
    figures += [_measure(run, name) for name in run.measures]
    for one in (run, *run.further):
        if own_prompts(one.evaluation) == own_prompts(run.evaluation):
            figures += _judge(one.evaluation.get("judge", {}), str(run.baseline))
    others = (name for name in run.reward_models if name not in (*run.scored_by, *run.measures))
    figures += [replace(_reward(run, name), is_independent=True) for name in others]
    figures += _rouge(run)
    return [figure for figure in figures if figure.gains.keys() - {REFERENCES}]


def _score(run: Results) -> Figure:
    prompts = run.evaluation["posts"]
    means, gains = {}, {}
    for name, own in run.policies.items():
        means[name] = Estimate(own["score"], around(own["score"], own["score_se"], prompts))
        if "score_gain" in own:
            gains[name] = Estimate(
                own["score_gain"], around_difference(own["score_gain"], own["score_gain_se"], prompts)
            )
    return Figure("the sum of the rewards", means, gains)


def _reward(run: Results, reward: str) -> Figure:
    own = {name: policy["by_reward"][reward] for name, policy in run.policies.items()}
    return Figure(
        title=run.score_title if reward == run.scorer else reward,
        means={name: Estimate(one["mean"], one["interval"]) for name, one in own.items()},
        gains={name: Estimate(one["gain"], one["gain_interval"]) for name, one in own.items() if "gain" in one},
        is_rate=is_zero_or_one(run.evaluation, reward),
        direction=direction_of(run.evaluation, reward),
    )


def _measure(run: Results, measure: str) -> Figure:
    figure, confirmed = _reward(run, measure), set()
    for name in figure.gains:
        equal = run.policies[name]["by_reward"][measure]["at_equal_length"]
        holds = equal["coverage"] >= LOW_COVERAGE and sign_of(equal["interval"]) == figure.direction
        if figure.sign(name) > 0 and holds:
            confirmed.add(name)
    return replace(figure, is_independent=True, confirms=frozenset(confirmed))


def _judge(judge: Metrics, baseline: str) -> Iterator[Figure]:
    """A judge that is circular, or has failed its report card, has no `policies`."""
    rates = {name: rate for name, rate in judge.get("policies", {}).items() if rate["judged"]}
    means = {name: Estimate(rate["win_rate"], rate["interval"]) for name, rate in rates.items()}
    if judge.get("against") == baseline:
        means[baseline], level = Estimate(0.5), 0.5
        gains = {
            name: Estimate(rate["win_rate"] - 0.5, rate["interval"] and [end - 0.5 for end in rate["interval"]])
            for name, rate in rates.items()
        }
    elif baseline in rates:
        level = rates[baseline]["lc_win_rate"]
        over = {name: rate["over_sft"] for name, rate in rates.items() if "over_sft" in rate}
        gains = {name: Estimate(gain["difference"], gain["interval"]) for name, gain in over.items()}
    else:
        return
    figure = Figure(f"the win rate against {opponent_of(judge)}", means, gains, is_rate=True, is_independent=True)
    is_believed = judge.get("card") and level is not None
    ahead = (name for name in gains if is_believed and sign_of(rates[name]["lc_interval"], level) > 0)
    yield replace(figure, confirms=frozenset(name for name in ahead if figure.sign(name) > 0))


def _rouge(run: Results) -> Iterator[Figure]:
    """Overlap with a reference is too weak to confirm a gain, but its fall is a warning."""
    if run.scored_by and not run.evaluation.get("right_or_wrong"):
        own = {name: policy for name, policy in run.policies.items() if "rougeL" in policy and name != REFERENCES}
        changes = {name: change(run.samples(name), run.samples(run.baseline), "rougeL") for name in own}
        means = {
            name: Estimate(one["rougeL"], around(one["rougeL"], one["rougeL_se"], run.evaluation["posts"]))
            for name, one in own.items()
        }
        gains = {name: gain for name, gain in changes.items() if gain and name != run.baseline}
        yield Figure("ROUGE-L", means, gains, is_rate=True, is_independent=True)
