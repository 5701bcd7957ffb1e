"""Which pairs a reward model learns confidently, from its margins while it trained (Singhal et al. 2023)."""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from trl_tldr.errors import UserError
from trl_tldr.records import Metrics, Row

MARGINS_FILE = "margins.jsonl"
FULL_EPOCHS = 3  # from this many on, the first is left out: its margins mostly tell when a pair came up
DEFAULT_BIN_WIDTH = 0.5


class Position(NamedTuple):
    """A pair on the map."""

    confidence: float  # the mean of its margins
    variability: float | None  # their sample standard deviation
    length_difference: int  # chosen minus rejected


def pair_id(chosen: Sequence[int], rejected: Sequence[int]) -> str:
    """From the token ids of both whole rows, so that it survives shuffling and filtering."""
    return hashlib.sha256(repr((list(chosen), list(rejected))).encode()).hexdigest()[:16]


def margins_file(source: str | Path) -> Path:
    """From the file, a reward model's folder or a run folder."""
    path = Path(source).expanduser()
    for place in (path, path / MARGINS_FILE, path / "reward" / MARGINS_FILE):
        if place.is_file():
            return place
    raise UserError(f"'{source}' has no {MARGINS_FILE}. A reward model that trains with `record_margins` writes one.")


def read_margins(source: str | Path) -> list[Row]:
    file = margins_file(source)
    try:
        rows = [json.loads(line) for line in file.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        return [{name: row[name] for name in ("id", "length_difference", "margins")} for row in rows]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{file} is not a {MARGINS_FILE} as `record_margins` writes it.") from error


def positions(rows: Sequence[Row]) -> dict[str, Position]:
    """By pair id. A row's `margins` has one list for each epoch, of the times that the pair came up in it."""
    first = int(_epochs(rows) >= FULL_EPOCHS)
    found = {}
    for row in rows:
        if margins := [fmean(seen) for seen in row["margins"][first:] if seen]:
            variability = stdev(margins) if len(margins) > 1 else None
            found[row["id"]] = Position(fmean(margins), variability, row["length_difference"])
    return found


def cartography(rows: Sequence[Row], bin_width: float = DEFAULT_BIN_WIDTH) -> Metrics:
    """For each bin of confidence: its pairs, their mean variability, and how often the longer answer was chosen."""
    if not 0 < bin_width < math.inf:
        raise UserError(f"The bin width is {bin_width}, but must be above 0.")
    placed, bins = positions(rows), defaultdict(list)
    for position in placed.values():
        bins[math.floor(position.confidence / bin_width)].append(position)
    return {
        "pairs": len(placed),
        "left_out": len(rows) - len(placed),  # seen in the first epoch only
        "epochs": _epochs(rows),
        "bins": [
            {"from": number * bin_width, "to": (number + 1) * bin_width} | _metrics(bins[number])
            for number in sorted(bins)
        ],
    }


def _metrics(group: list[Position]) -> Metrics:
    spreads = [position.variability for position in group if position.variability is not None]
    return {
        "pairs": len(group),
        "variability": fmean(spreads) if spreads else None,
        "longer_wins": fmean(position.length_difference > 0 for position in group),
    }


def _epochs(rows: Iterable[Row]) -> int:
    return max((len(row["margins"]) for row in rows), default=0)
