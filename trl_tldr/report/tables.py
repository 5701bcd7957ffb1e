"""The evaluation's figures as terminal tables."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from trl_tldr.kinds import DEFAULT_REWARD, REFERENCES, Kind, baseline_title, title_of

COLUMNS = {
    **{"rouge1": ("ROUGE-1", ".3f"), "rouge2": ("ROUGE-2", ".3f"), "rougeL": ("ROUGE-L", ".3f")},
    **{"score": ("score", ".2f"), "score_gain": ("gain over {}", "+.2f"), "beats_start": ("beats {}", "")},
    **{"kl": ("KL to {}", ".2f"), "tokens": ("tokens", ".1f"), "eos_rate": ("EOS", ".0%")},
}


def predictor_title(name: str, kinds: Mapping[str, Kind]) -> str:
    if name not in kinds:
        return "the longer response wins"
    return str(kinds[name].predictor).format("reward model" if name == DEFAULT_REWARD else title_of(name))


def plain_console(width: int) -> Console:
    """One that prints a name such as `[/b]` or `:x:` as it is, and is at least so wide."""
    return Console(width=max(Console().width, width), markup=False, emoji=False)


def print_evaluation(figures: dict[str, Any], kinds: Mapping[str, Kind]) -> None:
    console = plain_console(150)
    origin = baseline_title(figures.get("baseline"))
    if policies := figures["policies"]:
        console.print(_policy_table(figures, origin))
        rewards = list(next(iter(policies.values())).get("by_reward", ()))
        for reward in rewards if len(rewards) > 1 or kinds.keys().isdisjoint(rewards) else ():
            console.print(_reward_table(figures, reward, origin))
        for note in floor_notes(figures):
            console.print(note)
    if preferences := figures["preferences"]:
        table = Table("predictor", "accuracy", title=f"{figures['pairs']} validation pairs", box=box.SIMPLE_HEAD)
        for name, row in preferences.items():
            table.add_row(predictor_title(name, kinds), percent(row["accuracy"], row.get("interval")))
        console.print(table)
    console.print("± is one standard error, and brackets hold a 95% interval.")
    judge = figures.get("judge", {})
    if judge.get("circular"):
        console.print(circular_text("The judge", judge["circular"]))
    elif card := judge.get("card"):
        from trl_tldr.report.sentences import report_card_text  # which imports this module

        console.print(report_card_text(card) + " Its win rates are withheld." * (not card["passes"]))
    if judge.get("policies"):
        console.print(_judge_table(judge, origin))
        console.print("Ranges are 95% intervals.")


def _policy_table(figures: dict[str, Any], origin: str) -> Table:
    policies = figures["policies"]
    shown = {key: column for key, column in COLUMNS.items() if any(key in row for row in policies.values())}
    title = f"{prompts_text(figures, 'validation prompt')}, sampled at temperature {figures['temperature']}"
    table = Table("policy", *(name.format(origin) for name, _ in shown.values()), title=title, box=box.SIMPLE_HEAD)
    for name, row in policies.items():
        table.add_row(name, *(_cell(row, key, style) for key, (_, style) in shown.items()))
    return table


def _judge_table(judge: dict[str, Any], origin: str) -> Table:
    headings = "policy", "win rate", "at equal length", f"gain over {origin}", "judged", "invalid", "first slot wins"
    title = f"Against {opponent_of(judge)}, by {' + '.join(judge['judges'])}"
    table = Table(*headings, title=title, box=box.SIMPLE_HEAD)
    for name, row in judge["policies"].items():
        gain = row.get("over_sft", {})
        rates = percent(row["win_rate"], row["interval"]), percent(row["lc_win_rate"], row["lc_interval"])
        counts = str(row["judged"]), str(row["invalid"]), percent(row["position"]["first_slot_rate"])
        table.add_row(name, *rates, percent(gain["difference"], gain["interval"]) if gain else "", *counts)
    return table


def _reward_table(figures: dict[str, Any], reward: str, origin: str) -> Table:
    rows = {
        name: reward_cells(figures, name, reward, origin, with_pass_intervals=False) for name in figures["policies"]
    }
    columns = columns_of(rows.values())
    title = f"{reward_title(figures, reward)}, with 95% intervals"
    if any(column.startswith("pass@") for column in columns):
        title += f"; pass@k on {counted(figures['attempts']['posts'], 'prompt')}"
    table = Table("policy", *columns, title=title, box=box.SIMPLE_HEAD)
    for name, cells in rows.items():
        table.add_row(name, *(cells.get(column, "") for column in columns))
    return table


def reward_cells(
    figures: dict[str, Any], policy: str, reward: str, origin: str, with_pass_intervals: bool = True
) -> dict[str, str]:
    """One policy's line in a reward's table, by column. Only a reward of which more is better is "right", or gains."""
    own, is_rate = figures["policies"][policy]["by_reward"][reward], is_zero_or_one(figures, reward)
    is_good = direction_of(figures, reward) > 0
    level = ("right" if is_good else "rate") if is_rate else "mean"
    cells = {level: reward_text(own["mean"], own["interval"], is_rate)}
    if "gain" in own:
        cells[f"gain over {origin}" if is_good else f"change from {origin}"] = gain_text(own, is_rate)
    if "beats_start" in own and not is_rate:
        cells[f"beats {origin}"] = beats_text(own)
    for row in figures["policies"][policy].get("pass_at", {}).get(reward, ()):
        cells[f"pass@{row['k']}"] = percent(row["rate"], row["interval"] if with_pass_intervals else None)
    return cells | ({"not scored": str(own["unscored"])} if own["unscored"] else {})


def columns_of(lines: Iterable[dict[str, str]]) -> list[str]:
    """In the order of the fullest line, for the start's has no gain."""
    return list(dict.fromkeys(column for cells in sorted(lines, key=len, reverse=True) for column in cells))


def direction_of(figures: dict[str, Any], reward: str) -> int:
    """1 if more of this reward is better, -1 if less is, and 0 if the recipe does not say."""
    return figures.get("directions", {}).get(reward, 1)


def is_zero_or_one(figures: dict[str, Any], reward: str) -> bool:
    return reward in figures.get("zero_or_one", figures.get("right_or_wrong", ()))


def reward_title(figures: dict[str, Any], reward: str) -> str:
    direction = direction_of(figures, reward)
    if direction < 0:
        return f"{reward} (lower is better{', so 0 passes' if is_zero_or_one(figures, reward) else ''})"
    return reward if direction else f"{reward} (no weight says which way is better)"


def prompts_text(figures: dict[str, Any], noun: str = "prompt") -> str:
    """The distinct prompts of an evaluation, and its rows if some repeat a prompt."""
    rows = next(iter(figures["policies"].values()))["samples"]
    return counted(figures["posts"], noun) + (f" in {rows:,} rows" if rows > figures["posts"] else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def floor_notes(figures: dict[str, Any]) -> list[str]:
    """For each reward model, what the responses that did not end count as."""
    notes = []
    for reward, floor in figures.get("floors", {}).items():
        count = sum(policy["by_reward"][reward].get("floored", 0) for policy in figures["policies"].values())
        if count and floor is not None:
            notes.append(
                f"{counted(count, 'response')} did not end, and a reward model reads only whole ones. By {reward} each "
                f"counts as {floor:.2f}, the worst score of any that ended."
            )
    return notes


def circular_text(subject: str, reason: str) -> str:
    return f"{subject} is circular: {reason}. What it says of the policies is withheld. Name an independent one."


def beats_text(figures: dict[str, Any]) -> str:
    return percent(figures["beats_start"]["rate"], figures["beats_start"]["interval"])


def opponent_of(judge: dict[str, Any]) -> str:
    return "the references" if judge.get("against", REFERENCES) == REFERENCES else baseline_title(judge["against"])


def reward_text(mean: float | None, interval: Sequence[float] | None, is_rate: bool) -> str:
    if is_rate or mean is None:
        return percent(mean, interval)
    return f"{mean:.2f}" + ("" if interval is None else " ({:.2f} to {:.2f})".format(*interval))


def gain_text(figures: dict[str, Any], is_rate: bool) -> str:
    scale, style, unit = (100, "+.1f", " points") if is_rate else (1, "+.2f", "")
    limits = " to ".join(format(scale * end, style) for end in figures["gain_interval"] or ())
    return format(scale * figures["gain"], style) + unit + (limits and f" ({limits})")


def percent(rate: float | None, interval: Sequence[float] | None = None) -> str:
    if rate is None:
        return "none"
    return f"{rate:.1%}" + ("" if interval is None else f" ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})")


def _cell(row: dict[str, Any], name: str, style: str) -> str:
    if name not in row:
        return ""
    if name == "beats_start":
        return beats_text(row)
    standard_error = row[f"{name}_se"] if name.startswith("score") else None
    return format(row[name], style) + ("" if standard_error is None else f" ± {standard_error:{style.lstrip('+')}}")
