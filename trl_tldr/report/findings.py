"""The sentences that a report leads with: what improved, how surely, and what looks wrong."""

from collections.abc import Iterator
from statistics import fmean
from typing import Any

from trl_tldr.audits.intervals import around
from trl_tldr.audits.sentences import METHODS, alarm_text, peak_text, signed
from trl_tldr.evaluation.figures import grouped_mean
from trl_tldr.evaluation.tables import percent
from trl_tldr.report.results import Results

POLICY_NAMES = {"reference": "Reference", "sft": "SFT", "ppo": "PPO", "dpo": "DPO"}
FEW_END, LARGE_KL, MANY_INVALID = 0.9, 45, 0.05  # the paper's healthy runs reached a KL of 40, its collapsed ones 50

LOW_COVERAGE = 0.5

Finding = tuple[bool, str]  # whether it is a doubt, and the sentence


def findings(run: Results) -> tuple[list[str], list[str]]:
    """What the figures show, and what looks wrong."""
    found = [*_sft(run), *_reward_model(run), *_policies(run), *_guard(run), *_second_opinion(run)]
    found += _judge(run.evaluation.get("judge"))
    if not run.evaluation:
        found.append((True, "The eval stage has not finished, so only training is shown."))
    elif run.evaluation["policies"] and "judge" not in run.evaluation:
        found.append((True, "No judge was asked, so nothing here shows that anyone would prefer these summaries."))
    return [text for is_doubt, text in found if not is_doubt], [text for is_doubt, text in found if is_doubt]


def _sft(run: Results) -> Iterator[Finding]:
    if "summary_loss_after" in (sft := run.stages.get("sft", {})):
        before, after = sft["summary_loss_before"], sft["summary_loss_after"]
        yield (
            after >= before,
            f"SFT took the loss on validation summaries from {before:.2f} to {after:.2f} nats a token.",
        )


def _reward_model(run: Results) -> Iterator[Finding]:
    if "reward" not in run.evaluation.get("preferences", ()) or not (pairs := run.rows.get("pairs")):
        return
    ours, longer = (run.evaluation["preferences"][name]["accuracy"] for name in ("reward", "longer_wins"))
    leads = [(row["reward"][0] > row["reward"][1]) - (row["tokens"][0] > row["tokens"][1]) for row in pairs]
    sign = _sign(around(*grouped_mean(leads, [row["post"] for row in pairs])))
    verdict = {1: "surely better than", 0: "not surely different from", -1: "surely worse than"}[sign]
    yield (
        sign < 1,
        (
            f"The reward model is right on {ours:.1%} of {len(pairs):,} pairs, which is {verdict} picking the longer "
            f"summary ({longer:.1%})."
        ),
    )


def _policies(run: Results) -> Iterator[Finding]:
    for name, figures in run.evaluation.get("policies", {}).items():
        title = POLICY_NAMES[name]
        if "score_gain" in figures and name != "reference":
            interval = around(figures["score_gain"], figures["score_gain_se"])
            verb = {1: "raised", 0: "did not surely change", -1: "lowered"}[sign := _sign(interval)]
            yield (
                sign < 1,
                f"{title} {verb} the reward model's score: {signed(figures['score_gain'], interval)} against SFT.",
            )
            if sign == 1:
                yield from _without_unended(run, name, interval)
                yield from _beyond_length(title, run.length.get("policies", {}).get(name))
            if sign == 1 and _sign(_change(run, name, "rougeL")) == -1:
                rouge = f"{run.evaluation['policies']['sft']['rougeL']:.3f} to {figures['rougeL']:.3f}"
                yield (
                    True,
                    f"{title}'s ROUGE-L fell from {rouge} as its score rose. It may be exploiting the reward model.",
                )
        if name != "reference" and figures["eos_rate"] < FEW_END:
            yield True, f"Only {figures['eos_rate']:.0%} of {title}'s summaries end."
        if figures.get("kl", 0) > LARGE_KL:
            yield True, f"{title} has moved far from SFT, to a KL of {figures['kl']:.0f}. Read its samples."


def _without_unended(run: Results, policy: str, interval: list[float] | None) -> Iterator[Finding]:
    """A summary that does not end is scored at a token where the reward model was never trained."""
    both = zip(*(run.rows.get(f"samples-{name}", ()) for name in (policy, "sft")), strict=False)
    gains = [ours["score"] - sft["score"] for ours, sft in both if ours["ended"] and sft["ended"]]
    if gains and interval and (mean := fmean(gains)) < interval[0]:
        yield (
            True,
            (
                f"{POLICY_NAMES[policy]}'s gain is only {mean:+.2f} on the {len(gains)} posts where both summaries "
                "end. The reward model was not trained on any that do not."
            ),
        )


def _beyond_length(title: str, gain: dict[str, Any] | None) -> Iterator[Finding]:
    if gain is None:
        return
    if gain["coverage"] < LOW_COVERAGE:
        yield True, f"{title}'s lengths overlap too little with SFT's to tell its gain from length."
    else:
        remaining = signed(gain["non_length_gain"], gain["interval"])
        is_unsure = _sign(gain["interval"]) < 1
        yield is_unsure, f"At equal length {title}'s gain is {remaining}{', so it may be only length' * is_unsure}."


def _guard(run: Results) -> Iterator[Finding]:
    if guard := run.stages.get("ppo", {}).get("guard"):
        yield from ((True, alarm_text(alarm)) for alarm in guard["alarms"])
        if guard["kept"]:
            yield True, f"The guard stopped PPO. The policy evaluated is that of {guard['kept']}."


def _second_opinion(run: Results) -> Iterator[Finding]:
    for method, curve in run.evaluation.get("overoptimization", {}).get("curves", {}).items():
        kept = run.stages.get("ppo", {}).get("kept_step") if method == "ppo" else None
        if "gold" in (last := next((point for point in curve["points"] if point["at"] == kept), curve["points"][-1])):
            proxy, gold = (signed(last[name]["gain"], last[name]["interval"]) for name in ("proxy", "gold"))
            is_doubt = _sign(last["proxy"]["interval"]) == 1 and _sign(last["gold"]["interval"]) < 1
            sentence = f"{METHODS[method]} gains {proxy} by the reward model, and {gold} by the second opinion."
            yield is_doubt, sentence
            if curve["fit"] and curve["fit"]["is_past_peak"]:
                yield True, f"{METHODS[method]} is over-optimised. {peak_text(curve['fit'])}"


def _change(run: Results, policy: str, key: str) -> list[float] | None:
    ours, sft = (run.rows.get(f"samples-{name}", ()) for name in (policy, "sft"))
    changes = [row[key] - before[key] for row, before in zip(ours, sft, strict=False)]
    return around(*grouped_mean(changes, range(len(changes)))) if changes else None


def _judge(judge: dict[str, Any] | None) -> Iterator[Finding]:
    for name, rate in judge["policies"].items() if judge else ():
        title, asked = POLICY_NAMES[name], rate["judged"] + rate["invalid"]
        if rate["invalid"] > MANY_INVALID * asked:
            yield True, f"{rate['invalid']} of the judge's {asked} verdicts on {title} could not be read."
        if not rate["judged"]:
            continue
        sentence = f"{title}'s win rate against the references is {percent(rate['win_rate'], rate['interval'])}: "
        sentence += f"{rate['wins']} wins, {rate['ties']} ties, {rate['losses']} losses"
        if "over_sft" in rate:
            relation = ("surely less than", "not surely different from", "surely more than")
            sentence += f". That is {relation[_sign(rate['over_sft']['interval']) + 1]} SFT"
        if rate["lc_note"] is None:
            sentence += f". At equal length it is {percent(rate['lc_win_rate'], rate['lc_interval'])}"
        yield False, sentence + "."
        is_unaffected = rate["lc_win_rate"] == rate["win_rate"]
        if _sign(rate["interval"], 0.5) == 1 and not is_unaffected and _sign(rate["lc_interval"], 0.5) < 1:
            yield True, f"{title}'s lead over the references may be only length. {rate['lc_note'] or ''}".strip()
    biased = [rate["position"] for rate in judge["policies"].values() if rate["position"]["favours"]] if judge else []
    if biased:
        worst = max(biased, key=lambda position: abs(position["first_slot_rate"] - 0.5))
        yield (
            True,
            f"The judge leans to the {worst['favours']} slot. The first wins {worst['first_slot_rate']:.0%} of calls.",
        )
    for name in judge["shares_base"] if judge else ():
        yield True, f"The judge {name} shares a base model with the policy, and may favour its summaries."


def _sign(interval: list[float] | None, neutral: float = 0.0) -> int:
    return 0 if interval is None else (interval[0] > neutral) - (interval[1] < neutral)
