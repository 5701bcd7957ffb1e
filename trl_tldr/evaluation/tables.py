"""The evaluation's figures as terminal tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trl_tldr.kinds import DEFAULT_REWARD, REFERENCES, Kind, baseline_title, title_of

COLUMNS = {
    **{"rouge1": ("ROUGE-1", ".3f"), "rouge2": ("ROUGE-2", ".3f"), "rougeL": ("ROUGE-L", ".3f")},
    **{"score": ("score", ".2f"), "score_gain": ("gain over {}", "+.2f"), "kl": ("KL to {}", ".2f")},
    **{"tokens": ("tokens", ".1f"), "eos_rate": ("EOS", ".0%")},
}


def predictor_title(name: str, kinds: Mapping[str, Kind]) -> str:
    if name not in kinds:
        return "the longer response wins"
    return str(kinds[name].predictor).format("reward model" if name == DEFAULT_REWARD else title_of(name))


def print_evaluation(figures: dict[str, Any], kinds: Mapping[str, Kind]) -> None:
    console = Console(width=max(Console().width, 130))
    origin = baseline_title(figures.get("baseline"))
    if policies := figures["policies"]:
        shown = {key: column for key, column in COLUMNS.items() if any(key in row for row in policies.values())}
        title = f"{figures['posts']} validation prompts, sampled at temperature {figures['temperature']}"
        table = Table("policy", *(name.format(origin) for name, _ in shown.values()), title=title, box=box.SIMPLE_HEAD)
        for name, row in policies.items():
            cells = (_cell(row, key, style, error=key.startswith("score")) for key, (_, style) in shown.items())
            table.add_row(name, *cells)
        console.print(table)
        rewards = list(next(iter(policies.values())).get("by_reward", ()))
        for reward in rewards if len(rewards) > 1 or kinds.keys().isdisjoint(rewards) else ():
            console.print(_reward_table(figures, reward, origin))
    if preferences := figures["preferences"]:
        table = Table("predictor", "accuracy", title=f"{figures['pairs']} validation pairs", box=box.SIMPLE_HEAD)
        for name, row in preferences.items():
            table.add_row(predictor_title(name, kinds), percent(row["accuracy"], row.get("interval")))
        console.print(table)
    console.print("± is one standard error, and brackets hold a 95% interval.")
    if card := figures.get("judge", {}).get("card"):
        from trl_tldr.audits.sentences import report_card_text  # which imports this module

        console.print(Text(report_card_text(card) + " Its win rates are withheld." * (not card["passes"])))
    if (judge := figures.get("judge")) and judge["policies"]:
        headings = (
            "policy",
            "win rate",
            "at equal length",
            f"gain over {origin}",
            "judged",
            "invalid",
            "first slot wins",
        )
        title = f"Against {opponent_of(judge)}, by {' + '.join(judge['judges'])}"
        table = Table(*headings, title=Text(title), box=box.SIMPLE_HEAD)
        for name, row in judge["policies"].items():
            gain = row.get("over_sft", {})
            rates = percent(row["win_rate"], row["interval"]), percent(row["lc_win_rate"], row["lc_interval"])
            counts = str(row["judged"]), str(row["invalid"]), percent(row["position"]["first_slot_rate"])
            table.add_row(name, *rates, percent(gain["difference"], gain["interval"]) if gain else "", *counts)
        console.print(table)
        console.print("Ranges are 95% intervals.")


def _reward_table(figures: dict[str, Any], reward: str, origin: str) -> Table:
    is_rate, policies = reward in figures["right_or_wrong"], figures["policies"]
    passes = {
        name: {row["k"]: row["rate"] for row in own.get("pass_at", {}).get(reward, ())}
        for name, own in policies.items()
    }
    sizes = sorted({k for rates in passes.values() for k in rates})
    headings = "policy", "right" if is_rate else "mean", f"gain over {origin}", *(f"pass@{k}" for k in sizes)
    title = f"{reward}, with 95% intervals" + (f"; pass@k on {figures['attempts']['posts']} prompts" if sizes else "")
    table = Table(*headings, title=Text(title), box=box.SIMPLE_HEAD)
    for name, policy in policies.items():
        own, rates = policy["by_reward"][reward], (percent(passes[name][k]) if k in passes[name] else "" for k in sizes)
        gain = gain_text(own, is_rate) if "gain" in own else ""
        table.add_row(name, reward_text(own["mean"], own["interval"], is_rate), gain, *rates)
    return table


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


def _cell(row: dict[str, Any], name: str, style: str, error: bool = False) -> str:
    if name not in row:
        return ""
    standard_error = row[f"{name}_se"] if error else None
    return format(row[name], style) + ("" if standard_error is None else f" ± {standard_error:{style.lstrip('+')}}")
