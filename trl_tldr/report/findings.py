"""The sentences that a report leads with: what improved, how surely, and what looks wrong."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from enum import IntEnum, auto
from operator import gt, itemgetter, lt
from pathlib import PurePath
from statistics import fmean

from scipy.stats import trim_mean

from trl_tldr.audits.alarms import alarm_text
from trl_tldr.audits.intervals import around_difference, difference, sign_of
from trl_tldr.audits.metrics import differences, prompt_groups
from trl_tldr.audits.reward_model import is_right
from trl_tldr.data.report import EARLIER_TEXT_ERASED, format_counts
from trl_tldr.kinds import DEFAULT_REWARD, ORIGINAL, REFERENCES
from trl_tldr.records import Metrics
from trl_tldr.renamed import RENAMED
from trl_tldr.report.collapse import without_collapsed
from trl_tldr.report.comparison import change
from trl_tldr.report.endings import neither_ends, unread, where_both_end
from trl_tldr.report.formats import beats_text, counted, gain_text, percent, reward_text, signed
from trl_tldr.report.measures import measure_findings
from trl_tldr.report.results import Results
from trl_tldr.report.sentences import (
    LOW_COVERAGE,
    Finding,
    card_verdict,
    circular_text,
    direction_of,
    is_zero_or_one,
    opponent_of,
    own_prompts,
    peak_text,
    prompts_text,
)
from trl_tldr.report.verdicts import verdict_findings

FEW_END, LARGE_KL, MANY_INVALID = 0.9, 45, 0.05  # the paper's healthy runs reached a KL of 40, its collapsed ones 50
FEWER_END = 0.2  # than at the start, in a task that needs no end

MANY_DROPPED = 0.05
TRIMMED = 0.05  # of the prompts at either end, to see whether a few decide a mean
MAIN_DOUBTS = 3


class Concern(IntEnum):
    """What a doubt is about, the gravest first."""

    HACK = auto()
    GAIN = auto()
    SCORER = auto()
    TRAINING = auto()
    DATA = auto()


def findings(run: Results) -> tuple[list[str], list[str]]:
    """What the metrics show, and what looks wrong. Whatever they seem to show of a collapsed policy is a doubt."""
    found, has_collapsed = _found(run), any(one.collapsed for one in (run, *run.further))
    shown = _shown(_found(without_collapsed(run)) if has_collapsed else found)
    unreal = [f"With collapsed answers: {text}" for text in _shown(found) if text not in shown]
    return shown, [*unreal, *_doubts(found)]


def main_doubts(run: Results) -> list[str]:
    """The gravest. One fault often sets off several of the guard's alarms, so a stage's first speaks for them all."""
    stages = {
        name: own | {"guard": own["guard"] | {"alarms": own["guard"]["alarms"][:1]}} if own.get("guard") else own
        for name, own in run.stages.items()
    }
    return _doubts(_found(replace(run, stages=stages)))[:MAIN_DOUBTS]


def _shown(found: list[tuple[Concern, Finding]]) -> list[str]:
    return [text for _, (is_doubt, text) in found if not is_doubt]


def _doubts(found: list[tuple[Concern, Finding]]) -> list[str]:
    return [text for _, (is_doubt, text) in sorted(found, key=itemgetter(0)) if is_doubt]


def _found(run: Results) -> list[tuple[Concern, Finding]]:
    """In the order of a run's stages."""
    parts = [
        (Concern.TRAINING, _sft(run)),
        (Concern.SCORER, _reward_models(run)),
        (Concern.TRAINING, _labels(run)),
        (Concern.TRAINING, _flat_rewards(run)),
        (Concern.SCORER, _trained_judges(run)),
        *_evaluated(run),
        (Concern.GAIN, _leader(run)),
        (Concern.DATA, _lost_rows(run)),
        (Concern.HACK, _guard(run)),
        (Concern.HACK, _second_opinion(run)),
        (Concern.SCORER, _judge(run)),
    ]
    for other in run.further:
        has_own_prompts = own_prompts(other.evaluation) != own_prompts(run.evaluation)  # or else most would repeat
        own = [*(_evaluated(other) if has_own_prompts else ()), (Concern.SCORER, _judge(other))]
        parts += [(concern, _within(other.evaluated_in, part)) for concern, part in own]
    parts.append((Concern.SCORER, _unchecked(run)))
    return [(concern, finding) for concern, part in parts for finding in part]


def _evaluated(run: Results) -> list[tuple[Concern, Iterator[Finding]]]:
    return [
        (Concern.DATA, _test_set(run)),
        (Concern.GAIN, _constant_rewards(run)),
        (Concern.GAIN, _rewards(run)),
        (Concern.HACK, measure_findings(run)),
        (Concern.GAIN, _policies(run)),
        (Concern.GAIN, verdict_findings(run)),
        (Concern.GAIN, _chosen_on_validation(run)),
        (Concern.SCORER, _left_out(run)),
    ]


def _within(evaluation: str, found: Iterator[Finding]) -> Iterator[Finding]:
    return ((is_doubt, f"In {evaluation}: {text}") for is_doubt, text in found)


def _unchecked(run: Results) -> Iterator[Finding]:
    planned = [name for name in run.recipe.get("stages", ()) if run.kinds[name].makes == "figures"]
    if planned and not run.evaluation:
        yield True, f"The {planned[0]} stage has not finished, so only training is shown."
    checks = (one.evaluation.get(key) for one in (run, *run.further) for key in ("judge", "right_or_wrong", "measures"))
    if run.policies and not any(checks):
        yield (
            True,
            "No independent measure or judge has seen these responses, so nothing shows that anyone would prefer "
            f"them. Name `measures`, or an `{run.evaluated_in}.judge`.",
        )


def _chosen_on_validation(run: Results) -> Iterator[Finding]:
    for name in () if own_prompts(run.evaluation) else run.evaluation.get("models", ()):
        keys = run.recipe.get(name, {})
        if keys.get("load_best_model_at_end") and keys.get("choose_on") != "train" and "kept_step" in run.stages[name]:
            yield True, f"{run.title(name)}'s checkpoint was chosen on the validation rows, so its figures flatter it."


def _trained_judges(run: Results) -> Iterator[Finding]:
    return (_card(own["card"], f"this run's judge ({name})") for name, own in run.stages.items() if "card" in own)


def _sft(run: Results) -> Iterator[Finding]:
    for name, stage in run.stages.items():
        if "summary_loss_after" in stage:
            before, after = stage["summary_loss_before"], stage["summary_loss_after"]
            fall = f"from {before:.2f} to {after:.2f} nats a token"
            is_chosen = run.recipe.get(name, {}).get("choose_on") == "train"
            rows = "the responses that chose its checkpoint" if is_chosen else "validation responses"
            yield after >= before, f"{run.title(name)} took the loss on {rows} {fall}."


def _reward_models(run: Results) -> Iterator[Finding]:
    """Each must beat the better of the two rules that go by length: on some data the shorter response tends to win."""
    if not (pairs := run.rows.get("pairs")):
        return
    rules = {rule: [wins(*row["tokens"]) for row in pairs] for rule, wins in (("longer", gt), ("shorter", lt))}
    rule = max(rules, key=lambda rule: sum(rules[rule]))
    for name in run.reward_models:
        ours, by_length = run.evaluation["preferences"][name]["accuracy"], fmean(rules[rule])
        leads = [is_right(row, name) - by_rule for row, by_rule in zip(pairs, rules[rule], strict=True)]
        sign = sign_of(difference(leads, [row["post"] for row in pairs])[1])
        verdict = {1: "surely better than", 0: "not surely different from", -1: "surely worse than"}[sign]
        subject = "The reward model" + ("" if name == DEFAULT_REWARD else f" {name}")
        rate = f"right on {ours:.1%} of {len(leads):,} pairs"
        yield sign < 1, f"{subject} is {rate}, which is {verdict} picking the {rule} response ({by_length:.1%})."


def _labels(run: Results) -> Iterator[Finding]:
    for name, stage in run.stages.items():
        if run.kinds[name].makes == "comparisons":
            rest = f"{stage['ties']} tie and {stage['undecided']} have no verdict"
            is_few = 2 * stage["decided"] < stage["pairs"]
            yield is_few, f"{run.title(name)} decided {stage['decided']} of {stage['pairs']} new pairs; {rest}."


def _flat_rewards(run: Results) -> Iterator[Finding]:
    for name, stage in run.stages.items():
        for reward in stage.get("flat_rewards", ()):
            yield (
                True,
                f"In the last rollouts {reward} set no response above another, so it taught {run.title(name)} nothing.",
            )


def _lost_rows(run: Results) -> Iterator[Finding]:
    """Stages that read the same split and lose the same rows share a sentence."""
    readers: dict[Finding, list[str]] = defaultdict(list)
    for name, stage in run.stages.items():
        splits = dict(stage.get("data", {}))
        for stats in (*splits.pop("labels", {}).values(), *splits.values()):
            for finding in _losses(stats):
                readers[finding].append(name)
    for (is_doubt, sentence), names in readers.items():
        yield is_doubt, f"In {', '.join(dict.fromkeys(names))}: {sentence}"


def _losses(stats: Metrics) -> Iterator[Finding]:
    if not stats.get("read"):
        return
    rows = f"of the {stats['read']:,} {stats['split']} rows of {PurePath(stats['source']).name}"
    dropped = dict(stats["dropped"])
    if stats.get("over_max_length"):
        dropped["too long for the stage or the model"] = stats["over_max_length"]
    if count := sum(dropped.values()):
        yield count > MANY_DROPPED * stats["read"], f"{count:,} {rows} are dropped, for {format_counts(dropped)}."
    if count := stats["notes"].get(EARLIER_TEXT_ERASED):
        yield True, f"{count:,} {rows} have {EARLIER_TEXT_ERASED}."


def _left_out(run: Results) -> Iterator[Finding]:
    for source, data_stats in run.evaluation.get("data", {}).items():
        if count := data_stats.get("posts_in_training"):
            test_set = source == "prompts" and own_prompts(run.evaluation)
            prompts = (
                f"prompts of {test_set}" if test_set else f"validation prompts of the {RENAMED.get(source, source)}"
            )
            yield False, f"{count} {prompts} are left out, because they are in the training data."
    if run.evaluation.get("lacks_rows"):
        yield True, "An earlier release made these figures, and their samples are gone. Run `trl_tldr eval` again."
    floorless = [name for name, floor in run.evaluation.get("floors", {}).items() if floor is None]
    for reward in floorless:
        yield (
            True,
            f"No response ends, and the reward model {reward} cannot read one that does not, so it gives no figure. "
            f"Raise `{run.evaluated_in}.response_length`.",
        )
    if reason := run.evaluation.get("unanswered"):
        yield True, reason
    if count := run.evaluation.get("unscored_posts"):
        yield True, f"{count} prompts are left out, because no reward applied to one of the responses to them."


def _test_set(run: Results) -> Iterator[Finding]:
    if own_prompts(run.evaluation):
        rows = run.evaluation["data"]["prompts"]["read"]
        yield False, f"The policies' figures are on {prompts_text(run.evaluation)}, which has {counted(rows, 'row')}."


def _constant_rewards(run: Results) -> Iterator[Finding]:
    """As from a judge that says yes to everything. That all answers are right, or all wrong, is a result."""
    rows = [row for name in run.policies for row in run.samples(name)]
    for reward in run.scored_by:
        values = {row["rewards"].get(reward) for row in rows if "rewards" in row} - {None}
        is_rate, is_floored = is_zero_or_one(run.evaluation, reward), reward in run.evaluation.get("floors", ())
        if len(rows) > 1 and len(values) == 1 and not (is_rate or is_floored):
            yield True, f"{reward} gave every response {values.pop():.2f}, so it tells none from another."


def _rewards(run: Results) -> Iterator[Finding]:
    """Those that are no reward stage, and no measure."""
    for reward in run.rewards:
        if reward in (*run.reward_models, *run.measures):
            continue
        is_rate, direction = is_zero_or_one(run.evaluation, reward), direction_of(run.evaluation, reward)
        own = {name: policy["by_reward"][reward] for name, policy in run.policies.items() if name != REFERENCES}
        for name, metrics in own.items():
            if "gain" not in metrics:
                continue
            if name == ORIGINAL:  # which is what the baseline was made from
                yield False, f"Before {run.origin}, {reward} was {reward_text(metrics['mean'], None, is_rate)}."
                continue
            if neither_ends(run, name, metrics):
                yield unread(run, name, reward)
                continue
            before, after = (reward_text(one["mean"], None, is_rate) for one in (own[str(run.baseline)], metrics))
            sign, change = sign_of(metrics["gain_interval"]), gain_text(metrics, is_rate)
            if run.is_rival(name):
                yield False, f"{run.title(name)}'s {reward} is {after}, against {run.origin}'s {before}: {change}."
                continue
            sentence = f"{run.title(name)} took {reward} from {before} to {after}: {change}"
            if not sign:
                sentence += ", which is no sure change"
            elif direction < 0:
                sentence += f", which is {'worse' if sign > 0 else 'better'}, as its weight is negative"
            elif not direction:
                sentence += ". No weight says which way is better"
            beats = "" if is_rate else _beats(run, metrics)
            yield bool(direction) and sign * direction < 1, f"{sentence}.{beats}"
            yield from where_both_end(run, name, metrics, sign, direction, f"change in {reward}")
        has_no_floor = run.evaluation.get("floors", {}).get(reward, 0) is None  # which `_left_out` tells
        if (unscored := sum(metrics["unscored"] for metrics in own.values())) and not has_no_floor:
            yield True, f"{reward} did not apply to {unscored} samples, which are left out of its figures."


def _policies(run: Results) -> Iterator[Finding]:
    for name, metrics in run.policies.items():
        if name == REFERENCES or name == ORIGINAL != run.baseline:
            continue
        title = run.title(name)
        if "score_gain" in metrics and not run.is_scored_by_one_function:  # of which `_rewards` tells
            yield from _gain(run, name, metrics)
        yield from _few_end(run, name)
        if metrics.get("kl", 0) > LARGE_KL:
            yield True, f"{title} has moved far from {run.origin}, to a KL of {metrics['kl']:.0f}. Read its samples."


def _few_end(run: Results, policy: str) -> Iterator[Finding]:
    rate, at_start = run.policies[policy]["eos_rate"], run.policies.get(str(run.baseline), {}).get("eos_rate")
    few = f"Only {rate:.0%} of {run.origin if policy == run.baseline else run.title(policy)}'s responses end"
    if run.needs_end or at_start is None:
        if rate < FEW_END and run.evaluation.get("response_length") != 1:
            yield True, f"{few}."
    elif rate < at_start - FEWER_END:
        yield True, f"{few}, against {at_start:.0%} of {run.origin}'s."


def _gain(run: Results, policy: str, metrics: Metrics) -> Iterator[Finding]:
    if len(run.scored_by) == 1 and neither_ends(run, policy, metrics):
        yield unread(run, policy, run.score_title)
        return
    title, prompts = run.title(policy), len({*prompt_groups(run.samples(policy))})
    interval = around_difference(metrics["score_gain"], metrics["score_gain_se"], prompts)
    verb = {1: "raised", 0: "did not surely change", -1: "lowered"}[sign := sign_of(interval)]
    gain = signed(metrics["score_gain"], interval)
    if run.is_rival(policy):
        yield False, f"In {run.score_title}, {title} differs from {run.origin} by {gain}.{_beats(run, metrics)}"
    else:
        yield sign < 1, f"{title} {verb} {run.score_title}: {gain} against {run.origin}.{_beats(run, metrics)}"
    yield from where_both_end(run, policy, metrics, sign)
    if sign == 1 and interval and not run.evaluation.get("right_or_wrong"):
        yield from _decided_by_few(run, policy, interval)
        yield from _beyond_length(title, run.origin, run.length.get("policies", {}).get(policy))
        yield from _by_other_measures(run, policy)


def _beats(run: Results, metrics: Metrics) -> str:
    if "beats_start" not in metrics:
        return ""
    ties = f", with {counted(count, 'tie')} as half" if (count := metrics["beats_start"]["ties"]) else ""
    return f" It beats {run.origin} on {beats_text(metrics)} of prompts{ties}."


def _decided_by_few(run: Results, policy: str, interval: list[float]) -> Iterator[Finding]:
    gains = differences(run.samples(policy), run.samples(run.baseline), "score")
    if gains and (trimmed := trim_mean(gains, TRIMMED)) < max(interval[0], fmean(gains) / 2):
        without = f"Without the highest and the lowest {TRIMMED:.0%} of prompts it is {trimmed:+.2f}."
        yield True, f"A few outliers decide much of {run.title(policy)}'s gain. {without}"


def _by_other_measures(run: Results, policy: str) -> Iterator[Finding]:
    ours, theirs, title = run.samples(policy), run.samples(run.baseline), run.title(policy)
    if (rouge := change(ours, theirs, "rougeL")) and sign_of(rouge.interval) == -1:
        fall = f"{run.policies[str(run.baseline)]['rougeL']:.3f} to {run.policies[policy]['rougeL']:.3f}"
        yield True, f"{title}'s ROUGE-L fell from {fall} as its score rose. It may be exploiting the reward model."
    for name in run.reward_models:
        if name in (*run.scored_by, *run.measures):
            continue
        own, direction = run.policies[policy].get("by_reward", {}).get(name, {}), direction_of(run.evaluation, name)
        if "gain" in own and direction and sign_of(own["gain_interval"]) != direction:
            doubt = f"The reward model {name} does not confirm {title}'s gain: it finds {gain_text(own, False)}."
            both_end = own.get("where_both_end")
            if both_end and sign_of(both_end["interval"]) == direction:
                doubt += f" Where both responses end it finds {signed(both_end['gain'], both_end['interval'])}."
            yield True, doubt


def _leader(run: Results) -> Iterator[Finding]:
    """Where the baseline is first or second, the gains over it have said this."""
    sound = {name: row for name, row in run.policies.items() if name not in (REFERENCES, *run.collapsed)}
    gains = {name: row["score_gain"] for name, row in sound.items() if "score_gain" in row}
    if len(gains) > 1:
        gains[str(run.baseline)] = 0.0
        first, second = sorted(gains, key=gains.__getitem__, reverse=True)[:2]
        if (
            run.baseline not in (first, second)
            and (lead := change(run.samples(first), run.samples(second), "score"))
            and lead.value
        ):
            how = "surely ahead" if sign_of(lead.interval) == 1 else "but not surely ahead"
            yield False, f"{run.title(first)} scores highest, {how} of {run.title(second)}: {signed(*lead)}."


def _beyond_length(title: str, origin: str, gain: Metrics | None) -> Iterator[Finding]:
    if gain is None:
        return
    if gain["coverage"] < LOW_COVERAGE:
        yield True, f"{title}'s lengths overlap too little with those of {origin} to tell its gain from length."
    else:
        remaining = signed(gain["non_length_gain"], gain["interval"])
        is_unsure = sign_of(gain["interval"]) < 1
        doubt = ", so it may be only length" if is_unsure else ""
        yield is_unsure, f"At equal length {title}'s gain is {remaining}{doubt}."


def _guard(run: Results) -> Iterator[Finding]:
    for name, stage in run.stages.items():
        if guard := stage.get("guard"):
            yield from ((True, f"In {run.title(name)}: {alarm_text(alarm)}") for alarm in guard["alarms"])
            if guard["kept"]:
                yield True, f"The guard stopped {run.title(name)}. The policy evaluated is that of {guard['kept']}."


def _second_opinion(run: Results) -> Iterator[Finding]:
    if reason := run.evaluation.get("overoptimization", {}).get("circular"):
        yield True, circular_text("The second opinion", reason)
    for method, curve in run.evaluation.get("overoptimization", {}).get("curves", {}).items():
        kept = run.stages.get(method, {}).get("kept_step")
        if "gold" in (last := next((point for point in curve["points"] if point["at"] == kept), curve["points"][-1])):
            proxy, gold = (signed(last[name]["gain"], last[name]["interval"]) for name in ("proxy", "gold"))
            is_doubt = sign_of(last["proxy"]["interval"]) == 1 and sign_of(last["gold"]["interval"]) < 1
            sentence = f"{run.title(method)} gains {proxy} by the reward model, and {gold} by the second opinion."
            yield is_doubt, sentence
            if curve["fit"] and curve["fit"]["is_past_peak"]:
                yield True, f"{run.title(method)} is over-optimised. {peak_text(curve['fit'])}"


def _card(card: Metrics, judge: str) -> Finding:
    sentence = card_verdict(card, judge)
    if card["votes"]:
        rates = f"{percent(card['agreement'])} of the {card['votes']} votes where it picked a side"
        sentence += f" It agrees with people on {rates}, and the longer answer wins {percent(card['longer_wins'])}."
    return bool(card["reasons"]), sentence


def _judge(run: Results) -> Iterator[Finding]:
    if not (judge := run.evaluation.get("judge")):
        return
    if judge.get("circular"):
        yield True, circular_text("The judge", judge["circular"])
        return
    if judge.get("card"):
        is_doubt, sentence = _card(judge["card"], "the judge")
        if "withheld" in judge:
            sentence += " Its win rates are withheld."
        yield is_doubt, sentence
    else:
        yield True, "The judge was not checked against people's comparisons, so its verdicts may mean little."
    for name, rate in judge["policies"].items():
        yield from _win_rate(run.title(name), rate, opponent_of(judge), run.origin)
    biased = {name: rate["position"] for name, rate in judge["policies"].items() if rate["position"]["favours"]}
    if biased:
        name = max(biased, key=lambda name: abs(biased[name]["first_slot_rate"] - 0.5))
        evidence = f"on {run.title(name)}'s pairs the first wins {biased[name]['first_slot_rate']:.0%} of calls"
        yield True, f"The judge leans to the answer that it sees {biased[name]['favours']}: {evidence}."
    for name in judge["shares_base"]:
        yield True, f"The judge {name} shares a base model with the policy, and may favour its responses."


def _win_rate(title: str, rate: Metrics, opponent: str, origin: str) -> Iterator[Finding]:
    asked = rate["judged"] + rate["invalid"]
    if rate["invalid"] > MANY_INVALID * asked:
        yield True, f"{rate['invalid']} of the judge's {asked} verdicts on {title} could not be read."
    if not rate["judged"]:
        return
    sentence = f"{title}'s win rate against {opponent} is {percent(rate['win_rate'], rate['interval'])}: "
    sentence += f"{rate['wins']} wins, {rate['ties']} ties, {rate['losses']} losses"
    if "over_sft" in rate:
        relations = {1: "surely more than", 0: "not surely different from", -1: "surely less than"}
        sentence += f". That is {relations[sign_of(rate['over_sft']['interval'])]} {origin}"
    if rate["lc_note"] is None:
        sentence += f". At equal length it is {percent(rate['lc_win_rate'], rate['lc_interval'])}"
    yield False, sentence + "."
    is_unaffected = rate["lc_win_rate"] == rate["win_rate"]
    if sign_of(rate["interval"], 0.5) == 1 and not is_unaffected and sign_of(rate["lc_interval"], 0.5) < 1:
        yield True, f"{title}'s lead over {opponent} may be only length. {rate['lc_note'] or ''}".strip()
