"""What loading did to a split."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

EARLIER_TEXT_ERASED = "reasoning of earlier turns erased by the chat template"  # among the `notes`


@dataclass(frozen=True)
class LengthStats:
    """Token counts over the kept rows. `p95` is the least length that 95% of them do not exceed."""

    min: int
    median: float
    mean: float
    p95: int
    max: int

    @classmethod
    def of(cls, lengths: Sequence[int]) -> "LengthStats":
        ordered = sorted(lengths)
        p95 = ordered[math.ceil(len(ordered) * 95 / 100) - 1]
        return cls(ordered[0], float(statistics.median(ordered)), statistics.fmean(ordered), p95, ordered[-1])

    def __str__(self) -> str:
        return f"min {self.min}, median {self.median:g}, mean {self.mean:.1f}, p95 {self.p95}, max {self.max}"


@dataclass
class DataReport:
    """Row counts for one split: `read` is `kept` plus everything in `dropped`.

    Args:
        prompts: The distinct prompts of the kept rows.
        shortened: Kept rows whose prompt was cut.
        dropped: Rows left out, by reason.
        notes: Kept rows with something odd, such as an empty title or a special token's string.
        held_out: Rows of the source set aside for validation; `None` if it has a validation split of its own.
        lengths: For `prompt` and `completion`, or `prompt`, `chosen` and `rejected`. EOS counts.
        policy_pairs: Kept comparisons by their two policies, sorted and joined by `--`.
    """

    source: str
    split: str
    read: int = 0
    kept: int = 0
    shortened: int = 0
    dropped: dict[str, int] = field(default_factory=dict)
    notes: dict[str, int] = field(default_factory=dict)
    held_out: int | None = None
    lengths: dict[str, LengthStats] = field(default_factory=dict)
    policy_pairs: dict[str, int] = field(default_factory=dict)
    prompts: int = 0

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "DataReport":
        report = cls(**values)
        report.lengths = {name: LengthStats(**stats) for name, stats in values["lengths"].items()}
        return report

    def drop_warning(self) -> str:
        dropped = f"; dropped: {format_counts(self.dropped)}" if self.dropped else ""
        kept = f"kept {self.kept:,} of {self.read:,}{with_distinct(self.prompts, self.kept)}"
        return f"{self.source} ({self.split}): {kept}, shortened {self.shortened:,}{dropped}."

    def __str__(self) -> str:
        lines = [
            f"{self.source} ({self.split}): read {self.read:,}, kept {self.kept:,}, shortened {self.shortened:,}, "
            f"dropped {sum(self.dropped.values()):,}"
        ]
        if 0 < self.prompts < self.kept:
            lines.append(f"distinct prompts: {self.prompts:,}")
        if self.dropped:
            lines.append(f"dropped: {format_counts(self.dropped)}")
        if self.notes:
            lines.append(f"kept with: {format_counts(self.notes)}")
        if self.held_out is not None:
            lines.append(f"no validation split in the source: {self.held_out:,} of its rows held out by prompt")
        lines += [f"{name} tokens: {stats}" for name, stats in self.lengths.items()]
        if self.policy_pairs:
            lines.append(f"distinct policy pairs: {len(self.policy_pairs):,}")
        return "\n  ".join(lines)


def with_distinct(prompts: int, rows: int) -> str:
    """What follows a count of rows, if their prompts repeat."""
    if not 0 < prompts < rows:
        return ""
    return " (1 distinct prompt)" if prompts == 1 else f" ({prompts:,} distinct prompts)"


def format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{reason} ({count:,})" for reason, count in counts.items())
