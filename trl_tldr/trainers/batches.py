"""Joining and dividing TRL's padded batches.

A row of the data has one or two `sides`. With two, a tensor of tokens holds the chosen rows and then the rejected. A
tensor of one dimension has one entry for each row of the data.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

Batch = dict[str, Tensor]

IGNORED = -100  # a label that takes no loss


def count_rows(batch: Batch, sides: int) -> int:
    return len(batch["input_ids"]) // sides


def join_batches(batches: Sequence[Batch], sides: int) -> Batch:
    width = max(batch["input_ids"].shape[1] for batch in batches)
    joined = {}
    for name, first in batches[0].items():
        parts = [batch[name] for batch in batches]
        if first.dim() == 1:
            joined[name] = torch.cat(parts)
            continue
        fill = IGNORED if name == "labels" else 0
        padded = [nn.functional.pad(part, (0, width - part.shape[1]), value=fill) for part in parts]
        joined[name] = torch.cat([part.view(sides, -1, width) for part in padded], dim=1).flatten(0, 1)
    return joined


def select_rows(batch: Batch, rows: Sequence[int], sides: int) -> Batch:
    count = count_rows(batch, sides)
    token_rows = [side * count + row for side in range(sides) for row in rows]
    return {name: values[list(rows) if values.dim() == 1 else token_rows] for name, values in batch.items()}


def first_rows(batch: Batch, count: int, sides: int) -> Batch:
    return select_rows(batch, range(min(count, count_rows(batch, sides))), sides)


def without_spare_padding(batch: Batch) -> Batch:
    """Cut off the last columns, where no row has a token."""
    width = int(batch["attention_mask"].any(0).nonzero().max()) + 1
    return {name: values if values.dim() == 1 else values[:, :width] for name, values in batch.items()}
