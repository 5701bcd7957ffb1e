"""The evaluation's figures as terminal tables."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from trl_tldr.kinds import DEFAULT_REWARD, Kind, title_of

COLUMNS = {
    **{"rouge1": ("ROUGE-1", ".3f"), "rouge2": ("ROUGE-2", ".3f"), "rougeL": ("ROUGE-L", ".3f")},
    **{"score": ("score", ".2f"), "score_gain": ("gain over SFT", "+.2f"), "kl": ("KL to SFT", ".2f")},
    **{"tokens": ("tokens", ".1f"), "eos_rate": ("EOS", ".0%")},
}


def predictor_title(name: str, kinds: Mapping[str, Kind]) -> str:
    if name not in kinds:
        return "the longer summary wins"
    return str(kinds[name].predictor).format("reward model" if name == DEFAULT_REWARD else title_of(name))


def print_evaluation(figures: dict[str, Any], kinds: Mapping[str, Kind]) -> None:
    console = Console(width=max(Console().width, 130))
    if policies := figures["policies"]:
        shown = {key: column for key, column in COLUMNS.items() if any(key in row for row in policies.values())}
        further = list(next(iter(policies.values())).get("rewards", ()))[1:]
        title = f"{figures['posts']} validation posts, sampled at temperature {figures['temperature']}"
        table = Table("policy", *(column[0] for column in shown.values()), *further, title=title, box=box.SIMPLE_HEAD)
        for name, row in policies.items():
            cells = (_cell(row, key, style, error=key.startswith("score")) for key, (_, style) in shown.items())
            table.add_row(name, *cells, *(f"{row['rewards'][reward]:.2f}" for reward in further))
        console.print(table)
    if preferences := figures["preferences"]:
        table = Table("predictor", "accuracy", title=f"{figures['pairs']} validation pairs", box=box.SIMPLE_HEAD)
        for name, row in preferences.items():
            table.add_row(predictor_title(name, kinds), _cell(row, "accuracy", ".1%", error=True))
        console.print(table)
        for name in (name for name in preferences if name in kinds and kinds[name].makes == "reward model"):
            if preferences[name]["accuracy"] <= preferences["longer_wins"]["accuracy"]:
                subject = "The reward model" if name == DEFAULT_REWARD else name
                console.print(f"{subject} does no better than picking the longer summary.")
    console.print("± is one standard error.")
    if judge := figures.get("judge"):
        headings = ("policy", "win rate", "at equal length", "gain over SFT", "judged", "invalid", "first slot wins")
        table = Table(
            *headings, title=Text(f"Against the references, by {' + '.join(judge['judges'])}"), box=box.SIMPLE_HEAD
        )
        for name, row in judge["policies"].items():
            gain = row.get("over_sft", {})
            rates = percent(row["win_rate"], row["interval"]), percent(row["lc_win_rate"], row["lc_interval"])
            counts = str(row["judged"]), str(row["invalid"]), percent(row["position"]["first_slot_rate"])
            table.add_row(name, *rates, percent(gain["difference"], gain["interval"]) if gain else "", *counts)
        console.print(table)
        console.print("Ranges are 95% intervals.")


def percent(rate: float | None, interval: Sequence[float] | None = None) -> str:
    if rate is None:
        return "none"
    return f"{rate:.1%}" + ("" if interval is None else f" ({100 * interval[0]:.1f} to {100 * interval[1]:.1f})")


def _cell(row: dict[str, Any], name: str, style: str, error: bool = False) -> str:
    if name not in row:
        return ""
    standard_error = row[f"{name}_se"] if error else None
    return format(row[name], style) + ("" if standard_error is None else f" ± {standard_error:{style.lstrip('+')}}")
