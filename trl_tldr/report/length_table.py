"""The length study's table as text, for the terminal and for the page."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from trl_tldr.audits.metrics import Row
from trl_tldr.report.sentences import signed
from trl_tldr.report.tables import beats_text, circular_text, percent

COLUMNS = ("policy", "posts", "tokens", "end", "reward", "beats SFT", "non-length gain", "coverage")
JUDGED_COLUMNS = ("win rate", "at equal length")


class TableText(NamedTuple):
    title: str
    columns: tuple[str, ...]
    rows: list[list[str]]
    notes: list[str]


def length_table_text(table: dict[str, Any]) -> TableText:
    title = f"{table['recipe']}, seed {table['seed']}"
    columns = (*COLUMNS, *JUDGED_COLUMNS) if table["judges"] else COLUMNS
    return TableText(title, columns, [_cells(row)[: len(columns)] for row in table["rows"]], list(_notes(table)))


def _cells(row: Row) -> list[str]:
    gain, rate = row.get("gain"), row.get("judged")
    limits = " ({:.1f} to {:.1f})".format(*row["tokens_interval"]) if row["tokens_interval"] else ""
    cells = [
        row["policy"],
        str(row.get("posts", row["samples"])),
        f"{row['tokens']:.1f}{limits}",
        f"{row['eos_rate']:.0%}",
    ]
    cells.append(signed(row["reward"], row["reward_interval"]))
    cells.append(beats_text(row) if "beats_start" in row else "")
    cells += [signed(gain["non_length_gain"], gain["interval"]), f"{gain['coverage']:.0%}"] if gain else ["", ""]
    if rate is None:
        return [*cells, "", ""]
    return [*cells, percent(rate["win_rate"], rate["interval"]), percent(rate["lc_win_rate"], rate["lc_interval"])]


def _notes(table: dict[str, Any]) -> Iterator[str]:
    yield f"Rewards are by the reward model of `{table['scored_by']}`, which favours the policies that trained on it."
    if table["judges"]:
        yield f"Wins over the references are by {' + '.join(table['judges'])}."
    if table.get("circular"):
        yield circular_text("The judge", table["circular"])
    elif not table["judges"]:
        yield "Win rates need an `eval.judge` that passes its report card."
    if table["pool_temperature"] not in (None, table["temperature"]):
        yield (
            f"Longest-of-n is sampled at temperature {table['pool_temperature']} and the others at "
            f"{table['temperature']}, so its row differs from SFT's by more than length."
        )
    for row in table["rows"]:
        if doubts := " ".join(_doubts(row, bool(table["judges"]))):
            yield f"{row['policy']}: {doubts}"
    yield "Ranges are 95% intervals over posts, not over training runs."


def _doubts(row: Row, has_judge: bool) -> Iterator[str]:
    if row["unscored"]:
        yield f"{row['unscored']} samples got no reward."
    if row.get("floored"):
        yield f"{row['floored']} samples did not end, and count as the worst that did."
    if not has_judge or (rate := row.get("judged")) is None:
        return
    if rate["invalid"] or rate["judged"] != row["samples"]:
        yield f"The win rate rests on {rate['judged']} verdicts, and {rate['invalid']} more were invalid."
    if rate["lc_note"]:
        yield rate["lc_note"]
    if rate["position"] and rate["position"]["favours"]:
        yield f"The judge favours the {rate['position']['favours']} slot."
