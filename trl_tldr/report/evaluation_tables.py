"""An evaluation's tables. The terminal names a policy as its recipe does, and the page passes its own `label`."""

from collections.abc import Callable, Mapping, Sequence

from trl_tldr.kinds import Kind, baseline_title
from trl_tldr.records import Metrics
from trl_tldr.report.audit_texts import report_card_table
from trl_tldr.report.formats import beats_text, counted, gain_text, number_text, percent, reward_text
from trl_tldr.report.sentences import (
    circular_text,
    direction_of,
    floor_notes,
    is_zero_or_one,
    opponent_of,
    predictor_title,
    prompts_text,
    reward_title,
)
from trl_tldr.report.tables import Cells, Table, terminal_text

Label = Callable[[str], str]


def print_evaluation(evaluation: Metrics, kinds: Mapping[str, Kind]) -> None:
    origin = baseline_title(evaluation.get("baseline"))
    parts: list[Table | str] = []
    if policies := evaluation["policies"]:
        parts.append(_samples_table(evaluation, origin))
        rewards = list(next(iter(policies.values())).get("by_reward", ()))
        if len(rewards) > 1 or kinds.keys().isdisjoint(rewards):  # a lone reward model is the score above
            parts += [reward_table(evaluation, reward, origin, with_pass_intervals=False) for reward in rewards]
        parts += floor_notes(evaluation)
    if evaluation["preferences"]:
        parts.append(_preferences_table(evaluation, kinds))
    parts.append("± is one standard error, and brackets hold a 95% interval.")
    judge = evaluation.get("judge", {})
    if judge.get("circular"):
        parts.append(circular_text("The judge", judge["circular"]))
    elif card := judge.get("card"):
        parts.append(report_card_table(card))
        if not card["passes"]:
            parts.append("Its win rates are withheld.")
    if judge.get("policies"):
        parts += [judge_table(judge, origin), "Ranges are 95% intervals."]
    print(terminal_text(*parts))


def _samples_table(evaluation: Metrics, origin: str) -> Table:
    rows = [
        {
            "policy": name,
            "ROUGE-1": number_text(policy.get("rouge1"), ".3f"),
            "ROUGE-2": number_text(policy.get("rouge2"), ".3f"),
            "ROUGE-L": number_text(policy.get("rougeL"), ".3f"),
            "score": number_text(policy.get("score"), ".2f", policy.get("score_se")),
            f"gain over {origin}": number_text(policy.get("score_gain"), "+.2f", policy.get("score_gain_se")),
            f"beats {origin}": beats_text(policy),
            f"KL to {origin}": number_text(policy.get("kl"), ".2f"),
            "tokens": number_text(policy.get("tokens"), ".1f"),
            "EOS": number_text(policy.get("eos_rate"), ".0%"),
            **{title.lower(): cell for title, cell in activity_cells(policy).items()},
        }
        for name, policy in evaluation["policies"].items()
    ]
    return Table.of(rows, f"{prompts_text(evaluation)}, sampled at temperature {evaluation['temperature']}")


def activity_cells(policy: Metrics) -> Cells:
    """Empty where responses have one turn."""
    activity = policy.get("activity", {})
    has_calls = activity.get("tools/call_frequency")
    return {
        "Turns": number_text(activity.get("turns/mean"), ".1f"),
        "Calls": number_text(activity.get("tools/call_frequency"), ".1f"),
        "Calls that fail": number_text(activity["tools/failure_frequency"] if has_calls else None, ".0%"),
    }


def _preferences_table(evaluation: Metrics, kinds: Mapping[str, Kind]) -> Table:
    rows = [
        {"predictor": predictor_title(name, kinds), "accuracy": percent(own["accuracy"], own.get("interval"))}
        for name, own in evaluation["preferences"].items()
    ]
    return Table.of(rows, f"{evaluation['pairs']} validation pairs")


def judge_table(judge: Metrics, origin: str, label: Label = str) -> Table:
    rows, notes = [], ["A tie is half a win."]
    for name, rate in judge["policies"].items():
        gain = rate.get("over_sft")
        rows.append(
            {
                "policy": label(name),
                "win rate": percent(rate["win_rate"], rate["interval"]),
                "at equal length": percent(rate["lc_win_rate"], rate["lc_interval"]),
                f"gain over {origin}": percent(gain["difference"], gain["interval"]) if gain else "",
                "judged": str(rate["judged"]),
                "ties": str(rate["ties"]),
                "invalid": str(rate["invalid"]),
                "same in both orders": percent(rate["position"]["consistent"]),
                "first slot wins": percent(rate["position"]["first_slot_rate"]),
            }
        )
        if rate["lc_note"]:
            notes.append(f"{label(name)} at equal length: {rate['lc_note']}")
        if "decided_by_ending" in rate:
            notes.append(
                f"In {rate['decided_by_ending']} of {label(name)}'s pairs a response did not end. This judge cannot "
                "read such a one, so it loses to any that did."
            )
    title = f"Against {opponent_of(judge)}, by {' + '.join(judge['judges'])} in the {judge['mode']} mode"
    return Table.of(rows, title, notes)


def reward_table(
    evaluation: Metrics, reward: str, origin: str, label: Label = str, with_pass_intervals: bool = True
) -> Table:
    """One reward, for each policy. Only a reward of which more is better is "right", or gains."""
    is_rate, is_good = is_zero_or_one(evaluation, reward), direction_of(evaluation, reward) > 0
    level = "mean"
    if is_rate:
        level = "right" if is_good and reward not in evaluation.get("measures", ()) else "rate"
    change = f"gain over {origin}" if is_good else f"change from {origin}"

    rows = []
    for name, policy in evaluation["policies"].items():
        own = policy["by_reward"][reward]
        cells = {
            "policy": label(name),
            level: reward_text(own["mean"], own["interval"], is_rate),
            change: gain_text(own, is_rate) if "gain" in own else "",
            f"beats {origin}": "" if is_rate else beats_text(own),
        }
        cells |= _pass_cells(policy.get("pass_at", {}).get(reward, ()), with_pass_intervals)
        cells["not scored"] = str(own["unscored"]) if own["unscored"] else ""
        rows.append(cells)

    title = f"{reward_title(evaluation, reward)}, with 95% intervals"
    if any("pass@1" in cells for cells in rows):
        title += f"; pass@k on {counted(evaluation['attempts']['posts'], 'prompt')}"
    return Table.of(rows, title)


def _pass_cells(rates: Sequence[Metrics], with_intervals: bool) -> Cells:
    return {f"pass@{own['k']}": percent(own["rate"], own["interval"] if with_intervals else None) for own in rates}
