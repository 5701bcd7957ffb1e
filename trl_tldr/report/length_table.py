"""The length study's table, for the terminal and for the page."""

from collections.abc import Iterator

from trl_tldr.audits.intervals import Estimate
from trl_tldr.records import Metrics, Row
from trl_tldr.report.formats import beats_text, estimate_text, percent, signed
from trl_tldr.report.sentences import circular_text
from trl_tldr.report.tables import Cells, Table


def length_table(study: Metrics) -> Table:
    rows = [_cells(row, bool(study["judges"])) for row in study["rows"]]
    return Table.of(rows, f"{study['recipe']}, seed {study['seed']}", list(_notes(study)))


def _cells(row: Row, has_judge: bool) -> Cells:
    gain = row.get("gain")
    rate = row.get("judged") if has_judge else None
    return {
        "policy": row["policy"],
        "prompts": str(row.get("posts", row["samples"])),
        "tokens": estimate_text(Estimate(row["tokens"], row["tokens_interval"]), ".1f"),
        "end": f"{row['eos_rate']:.0%}",
        "reward": signed(row["reward"], row["reward_interval"]),
        "beats SFT": beats_text(row),
        "non-length gain": signed(gain["non_length_gain"], gain["interval"]) if gain else "",
        "coverage": f"{gain['coverage']:.0%}" if gain else "",
        "win rate": percent(rate["win_rate"], rate["interval"]) if rate else "",
        "at equal length": percent(rate["lc_win_rate"], rate["lc_interval"]) if rate else "",
    }


def _notes(study: Metrics) -> Iterator[str]:
    yield f"Rewards are by the reward model of `{study['scored_by']}`, which favours the policies that trained on it."
    if study["judges"]:
        yield f"Wins over the references are by {' + '.join(study['judges'])}."
    if study.get("circular"):
        yield circular_text("The judge", study["circular"])
    elif not study["judges"]:
        yield "Win rates need an `eval.judge` that passes its report card."
    if study["pool_temperature"] not in (None, study["temperature"]):
        yield (
            f"Longest-of-n is sampled at temperature {study['pool_temperature']} and the others at "
            f"{study['temperature']}, so its row differs from SFT's by more than length."
        )
    for row in study["rows"]:
        if doubts := " ".join(_doubts(row, bool(study["judges"]))):
            yield f"{row['policy']}: {doubts}"
    yield "Ranges are 95% intervals over prompts, not over training runs."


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
