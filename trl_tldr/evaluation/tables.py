"""The evaluation's figures as terminal tables."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

PREDICTORS = {"reward": "reward model", "dpo": "DPO's implicit reward", "longer_wins": "the longer summary wins"}


def print_evaluation(figures: dict[str, Any]) -> None:
    console = Console(width=max(Console().width, 110))
    if policies := figures["policies"]:
        columns = ("policy", "ROUGE-1", "ROUGE-2", "ROUGE-L", "score", "gain over SFT", "KL to SFT", "tokens", "EOS")
        title = f"{figures['posts']} validation posts, sampled at temperature {figures['temperature']}"
        table = Table(*columns, title=title, box=box.SIMPLE_HEAD)
        for name, row in policies.items():
            rouge = (_cell(row, metric, ".3f") for metric in ("rouge1", "rouge2", "rougeL"))
            scores = _cell(row, "score", ".2f", error=True), _cell(row, "score_gain", "+.2f", error=True)
            rest = _cell(row, "kl", ".2f"), _cell(row, "tokens", ".1f"), _cell(row, "eos_rate", ".0%")
            table.add_row(name, *rouge, *scores, *rest)
        console.print(table)
    if preferences := figures["preferences"]:
        table = Table("predictor", "accuracy", title=f"{figures['pairs']} validation pairs", box=box.SIMPLE_HEAD)
        for name, row in preferences.items():
            table.add_row(PREDICTORS[name], _cell(row, "accuracy", ".1%", error=True))
        console.print(table)
        if "reward" in preferences and preferences["reward"]["accuracy"] <= preferences["longer_wins"]["accuracy"]:
            console.print("The reward model does no better than picking the longer summary.")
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
