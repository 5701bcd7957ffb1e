"""What the rewards that nothing trained on say of each policy."""

from collections.abc import Iterator

from trl_tldr.audits.intervals import sign_of
from trl_tldr.kinds import REFERENCES
from trl_tldr.records import Metrics
from trl_tldr.report.comparison import change
from trl_tldr.report.endings import neither_ends, unread, where_both_end
from trl_tldr.report.formats import counted, gain_text, percent, reward_text
from trl_tldr.report.results import Results
from trl_tldr.report.sentences import LOW_COVERAGE, Finding, direction_of, is_zero_or_one

VERDICTS = {1: "surely better", 0: "no sure change", -1: "surely worse"}


def measure_findings(run: Results) -> Iterator[Finding]:
    """A measure that merely holds is no doubt."""
    for measure in run.measures:
        own = {name: policy["by_reward"][measure] for name, policy in run.policies.items() if name != REFERENCES}
        gains = {name: metrics for name, metrics in own.items() if "gain" in metrics}
        for name, metrics in gains.items():
            if neither_ends(run, name, metrics):
                yield unread(run, name, measure)
                continue
            yield _moved(run, name, measure)
            if _verdict(run, measure, metrics["gain_interval"]) > 0:
                sign, direction = sign_of(metrics["gain_interval"]), direction_of(run.evaluation, measure)
                yield from where_both_end(run, name, metrics, sign, direction, f"change in {measure}")
                yield from _at_equal_length(run, name, measure)
        if check := run.evaluation.get("measure_agreement", {}).get(measure):
            is_relied_on = any(_verdict(run, measure, metrics["gain_interval"]) > 0 for metrics in gains.values())
            is_unproven, sentence = _agreement(measure, check)
            yield is_relied_on and is_unproven, sentence
        if unscored := sum(metrics["unscored"] for metrics in own.values()):
            yield True, f"{measure} did not apply to {unscored} samples, which are left out of its figures."


def is_beyond_doubt(run: Results, policy: str, measure: str) -> bool:
    """Whether a sure gain in this measure holds at equal length and where both end, and people agree with it."""
    metrics, direction = run.policies[policy]["by_reward"][measure], direction_of(run.evaluation, measure)
    checks = [*where_both_end(run, policy, metrics, direction, direction), *_at_equal_length(run, policy, measure)]
    if agreement := run.evaluation.get("measure_agreement", {}).get(measure):
        checks.append(_agreement(measure, agreement))
    return metrics["at_equal_length"]["interval"] is not None and not any(is_doubt for is_doubt, _ in checks)


def _verdict(run: Results, measure: str, interval: list[float] | None) -> int:
    return sign_of(interval) * direction_of(run.evaluation, measure)


def _moved(run: Results, policy: str, measure: str) -> Finding:
    start, own = (run.policies[str(name)]["by_reward"][measure] for name in (run.baseline, policy))
    is_rate = is_zero_or_one(run.evaluation, measure)
    before, after = (reward_text(one["mean"], None, is_rate) for one in (start, own))
    verdict = _verdict(run, measure, own["gain_interval"])
    if run.is_rival(policy):
        difference = f"{gain_text(own, is_rate)}, which is {VERDICTS[verdict]}"
        return False, f"{run.title(policy)}'s {measure} is {after}, against {run.origin}'s {before}: {difference}."
    sentence = (
        f"{run.title(policy)} never trained on {measure}, and took it from {before} to {after}: "
        f"{gain_text(own, is_rate)}, which is {VERDICTS[verdict]}."
    )
    gain = change(run.samples(policy), run.samples(run.baseline), "score")
    if verdict < 0 and gain and sign_of(gain.interval) == 1:
        sentence += f" That is a price of its gain in {run.score_title}, or a sign that the gain is not real."
    return verdict < 0, sentence


def _at_equal_length(run: Results, policy: str, measure: str) -> Iterator[Finding]:
    equal, title = run.policies[policy]["by_reward"][measure]["at_equal_length"], run.title(policy)
    if equal["gain"] is None or equal["coverage"] < LOW_COVERAGE:
        yield True, f"{title}'s lengths overlap too little with those of {run.origin} to tell {measure} from length."
    elif equal["interval"]:  # too few prompts give none
        is_unsure = _verdict(run, measure, equal["interval"]) < 1
        remaining = {"gain": equal["gain"], "gain_interval": equal["interval"]}
        changed = gain_text(remaining, is_zero_or_one(run.evaluation, measure))
        doubt = ", so it may be only length" if is_unsure else ""
        yield is_unsure, f"At equal length {title}'s change in {measure} is {changed}{doubt}."


def _agreement(measure: str, check: Metrics) -> Finding:
    """Whether it remains unproven that the measure sees more than length, and the sentence."""
    if not check["pairs"]:
        return False, f"{measure} does not apply to the validation comparisons, so it was not checked against them."
    sentence = f"{measure} agrees with {percent(check['agreement'], check['interval'])} of "
    sentence += counted(check["pairs"], "validation comparison")
    if check["at_equal_length"] is not None:
        sentence += f", and at equal length with {percent(check['at_equal_length'], check['interval_at_equal_length'])}"
    if sign_of(check["interval_at_equal_length"], 0.5) == 1:
        return False, f"{sentence}, which is surely more than chance."
    return True, f"{sentence}. That does not show that it sees more than length."
