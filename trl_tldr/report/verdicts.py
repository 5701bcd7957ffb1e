"""Did it work? One answer for each policy, and the figures that it rests on."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from trl_tldr.audits.intervals import Estimate, Interval, around, around_difference, sign_of
from trl_tldr.kinds import ORIGINAL, REFERENCES, baseline_title
from trl_tldr.records import Metrics
from trl_tldr.report.comparison import change
from trl_tldr.report.formats import gain_text, reward_text
from trl_tldr.report.measures import VERDICTS, is_beyond_doubt
from trl_tldr.report.results import Results
from trl_tldr.report.sentences import LOW_COVERAGE, Finding, direction_of, is_zero_or_one, opponent_of, own_prompts

SUM = "the sum of the rewards"
STANDINGS = {1: "Ahead of", 0: "Not surely different from", -1: "Behind"}

Mood = Literal["good", "unsure", "bad", "rival"]


@dataclass(frozen=True)
class Figure:
    """One quantity, for every policy of an evaluation.

    Args:
        means: By policy, the start among them.
        gains: By policy, over the start.
        keys: Those that lead to it in a sample's row, if it is there.
        direction: 1 if more is better, -1 if less is, and 0 if nothing says.
        is_independent: No policy trained on it.
        confirms: The policies for which it is independent, surely better, and so at equal length too.
    """

    title: str
    means: dict[str, Estimate]
    gains: dict[str, Estimate]
    keys: tuple[str, ...] = ()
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
class OwnPart:
    """What a policy's last stage did to the headline. `sign` is 1 if that is surely for the better."""

    start: str
    sign: int
    text: str


@dataclass(frozen=True)
class Verdict:
    """On a `policy` against the policy `start`. The first of its `figures` is the headline."""

    policy: str
    start: str
    mood: Mood
    answer: str
    reason: str
    figures: list[Figure]
    own_part: OwnPart | None


def verdicts(run: Results) -> list[Verdict]:
    figures, found = figures_of(run), []
    for start, policy in run.contrasts:
        trained_on = _trained_on(run, policy)
        own = [figure for figure in figures if policy in figure.gains]
        if trained_on.isdisjoint(run.scored_by):  # the score is then another stage's aim
            own.sort(key=lambda figure: figure.title not in trained_on)
        part = _own_part(run, policy, own[0]) if own and own[0].keys else None
        found.append(Verdict(policy, start, *_decide(run, policy, start, own, part), own, part))
    return found


def verdict_findings(run: Results) -> Iterator[Finding]:
    """What a gain over the baseline may owe to something other than the policy's own training."""
    for verdict in verdicts(run):
        title, origin = run.title(verdict.policy), baseline_title(verdict.start)
        if verdict.own_part:
            yield verdict.own_part.sign < 1, verdict.own_part.text
        if verdict.mood != "rival" and run.has_other_tools(verdict.policy, verdict.start):
            yield True, f"{title} has other tools than {origin}, so their difference need not come from training."


def _own_part(run: Results, policy: str, headline: Figure) -> OwnPart | None:
    start = run.own_start(policy)
    if start is None or (gain := change(run.samples(policy), run.samples(start), *headline.keys)) is None:
        return None
    own, origin = replace(headline, gains={policy: gain}), baseline_title(start)
    text = (
        f"{run.title(policy)} started from {origin}, at {own.mean_text(start)}. Its own stage changed {own.title} by "
        f"{own.gain_text(policy)}, which is {VERDICTS[own.sign(policy)]}."
    )
    return OwnPart(origin, own.sign(policy), text)


def _trained_on(run: Results, policy: str) -> set[str]:
    """Of the evaluation's rewards, those that the stage has logged or names."""
    logged = run.stages.get(policy, {}).get("last_log", {})
    named = run.recipe.get(policy, {}).get("rewards") or ()
    return {name for name in run.rewards if f"rewards/{name}/mean" in logged or name in named}


def _decide(
    run: Results, policy: str, start: str, figures: list[Figure], part: OwnPart | None
) -> tuple[Mood, str, str]:
    origin = baseline_title(start)
    if policy in run.collapsed:
        return "bad", "No", "Its gain is not real: its answers have collapsed."
    if not figures:
        return "unsure", "Not measured", f"No reward, measure or judge compares it with {origin}."
    headline = figures[0]
    if run.is_rival(policy):
        standing = f"{STANDINGS[headline.sign(policy)]} {origin}"
        return "rival", standing, f"It did not start from {origin}, so this is not what its training changed."
    if headline.sign(policy) < 0:
        return "bad", "No", f"It is surely worse than {origin}."
    if headline.sign(policy) == 0:
        return "unsure", "Not surely", f"Its difference from {origin} may be chance."
    if part and part.sign < 0:
        return "unsure", "In doubt", f"It is ahead of {origin}, but surely worse than {part.start}, its own start."
    if run.has_other_tools(policy, start):
        return "unsure", "In doubt", f"Its gain may come from its tools, which differ from those of {origin}."
    if worse := [one.title for one in figures if one.sign(policy) < 0]:
        return "unsure", "In doubt", f"It has gained, but is surely worse by {' and '.join(worse)}."
    if better := [one.title for one in figures if policy in one.confirms]:
        return "good", "Yes", f"It is surely better by {' and '.join(better)}, on which it never trained."
    if headline.is_independent:
        return "unsure", "In doubt", f"Its gain by {headline.title} has not passed every check. See the doubts."
    if _may_be_length(run, policy):
        return "unsure", "In doubt", "Its gain may be only length."
    aim = next(one for one in figures if one.title != SUM)
    if aim.sign(policy) > 0 and _is_a_check(run, policy, aim.title):
        return "good", "Yes, by its check", f"It passes {aim.title} surely more often, on prompts that it never saw."
    return "unsure", "By the reward alone", "No independent measure or judge confirms the gain."


def _is_a_check(run: Results, policy: str, reward: str) -> bool:
    """A judge's yes or no is an opinion."""
    is_right_or_wrong = reward in run.evaluation.get("right_or_wrong", ())
    return is_right_or_wrong and "verdicts" not in run.policies[policy]["by_reward"][reward]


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
    figures += [_reward(run, name) for name in run.rewards if name not in (*run.scored_by, *run.measures)]
    figures += _rouge(run)
    return [_with_baseline(figure, run) for figure in figures if figure.gains.keys() - {REFERENCES}]


def _with_baseline(figure: Figure, run: Results) -> Figure:
    """What the original model lacks against the baseline is what the baseline has gained."""
    if ORIGINAL not in figure.gains:
        return figure
    loss, interval = figure.gains[ORIGINAL]
    gain = Estimate(loss and -loss, interval and [-interval[1], -interval[0]])
    return replace(figure, gains=figure.gains | {str(run.baseline): gain})


def _score(run: Results) -> Figure:
    prompts = run.evaluation["posts"]
    means, gains = {}, {}
    for name, own in run.policies.items():
        means[name] = Estimate(own["score"], around(own["score"], own["score_se"], prompts))
        if "score_gain" in own:
            gains[name] = Estimate(
                own["score_gain"], around_difference(own["score_gain"], own["score_gain_se"], prompts)
            )
    return Figure(SUM, means, gains, ("score",))


def _reward(run: Results, reward: str) -> Figure:
    own = {name: policy["by_reward"][reward] for name, policy in run.policies.items()}
    return Figure(
        title=run.score_title if reward == run.scorer else reward,
        means={name: Estimate(one["mean"], one["interval"]) for name, one in own.items()},
        gains={name: Estimate(one["gain"], one["gain_interval"]) for name, one in own.items() if "gain" in one},
        keys=("rewards", reward),
        is_rate=is_zero_or_one(run.evaluation, reward),
        direction=direction_of(run.evaluation, reward),
    )


def _measure(run: Results, measure: str) -> Figure:
    """It confirms a gain only if no finding doubts that it does."""
    figure = _reward(run, measure)
    confirmed = (name for name in figure.gains if figure.sign(name) > 0 and is_beyond_doubt(run, name, measure))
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
        level = max(_at_equal_length(rates[baseline]) or [1.0])
        over = {name: rate["over_sft"] for name, rate in rates.items() if "over_sft" in rate}
        gains = {name: Estimate(gain["difference"], gain["interval"]) for name, gain in over.items()}
    else:
        return
    figure = Figure(f"the win rate against {opponent_of(judge)}", means, gains, is_rate=True, is_independent=True)
    is_believed = judge.get("card") and not judge["card"]["reasons"]
    ahead = (name for name in gains if is_believed and sign_of(_at_equal_length(rates[name]), level) > 0)
    yield replace(figure, confirms=frozenset(name for name in ahead if figure.sign(name) > 0))


def _at_equal_length(rate: Metrics) -> Interval | None:
    """Where length cannot matter, as when all verdicts agree, nothing was fitted and the plain interval holds."""
    return rate["lc_interval"] or (rate["interval"] if rate["lc_win_rate"] == rate["win_rate"] else None)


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
        yield Figure("ROUGE-L", means, gains, ("rougeL",), is_rate=True, is_independent=True)
