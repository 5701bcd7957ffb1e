"""Changes to a set of preference pairs that weaken its bias towards length (Singhal et al. 2023)."""

import logging
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from datasets import Dataset, concatenate_datasets

from trl_tldr.audits.cartography import pair_id, positions, read_margins
from trl_tldr.errors import UserError

logger = logging.getLogger(__name__)


def balanced_rows(differences: Sequence[int], bin_width: int, seed: int) -> list[int]:
    """Rows such that each bin of (chosen − rejected) length has as many as its mirror: (0, w] as many as (−w, 0]."""
    bins, generator = defaultdict(list), random.Random(seed)
    for row, difference in enumerate(differences):
        bins[math.ceil(difference / bin_width)].append(row)
    sizes = {number: min(len(rows), len(bins.get(1 - number, ()))) for number, rows in sorted(bins.items())}
    return sorted(row for number, size in sizes.items() for row in generator.sample(bins[number], size))


def unconfident_rows(confidences: Sequence[float | None], low: float | None, high: float | None) -> list[int]:
    """Rows with low < confidence < high. One without a confidence stays.

    Without `low`, it mirrors `high`. A cut from above alone would leave mostly the pairs that the model gets wrong.
    """
    if low is None and high is not None and high > 0:
        low = -high
    low, high = -math.inf if low is None else low, math.inf if high is None else high
    return [row for row, confidence in enumerate(confidences) if confidence is None or low < confidence < high]


def random_pairs(dataset: Dataset, groups: list[list[int]], count: int, seed: int) -> Dataset:
    """Copies of pairs, each with another prompt's chosen answer as its rejected one. `groups` holds rows by prompt."""
    if len(groups) < 2:
        raise UserError("`random_pair_share` takes answers from other prompts, and the data has only one.")
    generator, order = random.Random(seed), [row for group in groups for row in group]
    spans, start = dict[int, tuple[int, int]](), 0
    for group in groups:
        spans |= dict.fromkeys(group, (start, len(group)))
        start += len(group)
    copied = generator.sample(range(len(dataset)), count, counts=[math.ceil(count / len(dataset))] * len(dataset))
    donors = [order[(sum(spans[row]) + generator.randrange(len(order) - spans[row][1])) % len(order)] for row in copied]
    pairs, answers = dataset.select(copied).flatten_indices(), dataset.select(donors)
    for chosen, rejected in (("chosen", "rejected"), ("chosen_ids", "rejected_ids")):
        if rejected in dataset.column_names:
            pairs = pairs.remove_columns(rejected).add_column(rejected, answers[chosen][:])
    return pairs


def controlled(
    given: Any, prepare: Callable[[Any], Any], group: Callable[[Dataset], list[list[int]]], args: Any
) -> tuple[Dataset, dict[str, int]]:
    """Tokenise the pairs with `prepare`, truncate by confidence, balance, and add random pairs. Counts each step."""
    if not isinstance(given, Dataset):
        raise UserError("The controls on preference data have to see all rows, so they cannot take a streamed dataset.")
    pairs = prepare(given)
    counts = {"given": len(pairs)}

    def keep(rows: list[int], step: str) -> Dataset:
        if not rows:
            raise UserError(f"None of the {len(pairs)} pairs is left after {step}. Loosen that, or turn it off.")
        counts[f"dropped_by_{step}"] = len(pairs) - len(rows)
        return pairs.select(rows)

    if args.truncates_by_confidence:
        confidences = _confidences(pairs, args.confidence_from)
        counts["without_confidence"] = confidences.count(None)
        pairs = keep(unconfident_rows(confidences, args.min_confidence, args.max_confidence), "truncation")
    if args.balance_lengths:
        differences = [len(chosen) - len(rejected) for chosen, rejected in _whole_rows(pairs)]
        pairs = keep(balanced_rows(differences, args.balance_bin_width, args.seed), "balancing")
    if args.random_pair_share:
        if {"prompt", "prompt_ids"}.isdisjoint(given.column_names):
            raise UserError("`random_pair_share` moves answers between prompts, so it needs a `prompt` column.")
        added = prepare(random_pairs(given, group(given), math.ceil(args.random_pair_share * len(pairs)), args.seed))
        counts["added_at_random"] = len(added)
        pairs = concatenate_datasets([pairs, added.select_columns(pairs.column_names).cast(pairs.features)])
    counts["used"] = len(pairs)
    logger.warning("Training pairs: %s.", ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in counts.items()))
    return pairs, counts


def _confidences(pairs: Dataset, source: str | None) -> list[float | None]:
    if source is None:
        raise UserError(
            "Truncation by confidence needs `confidence_from`: a reward model trained with `record_margins`."
        )
    known = {pair: position.confidence for pair, position in positions(read_margins(source)).items()}
    confidences = [known.get(pair_id(*rows)) for rows in _whole_rows(pairs)]
    if confidences.count(None) == len(confidences):
        raise UserError(f"'{source}' has a margin for none of these pairs. It needs the same data and tokenizer.")
    return confidences


def _whole_rows(pairs: Dataset) -> Iterator[tuple[list[int], list[int]]]:
    for row in pairs.select_columns([name for name in pairs.column_names if name.endswith("_ids")]):
        yield row.get("prompt_ids", []) + row["chosen_ids"], row.get("prompt_ids", []) + row["rejected_ids"]
