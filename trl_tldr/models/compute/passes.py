"""Dividing entries among forward passes."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import nn

from trl_tldr.models.compute.layout import group_entries, shared_opening
from trl_tldr.models.compute.routes import kernel_for
from trl_tldr.models.inspection import computes_in
from trl_tldr.models.sequences import Sequences


class PassSizes(NamedTuple):
    """In tokens, however much memory is free."""

    full: int  # a larger pass takes more memory, and no less time per token
    largest: int  # one prompt's completions stay together up to this size
    padding: int  # beyond this much, one more pass is cheaper


CPU_PASSES = PassSizes(full=1024, largest=4096, padding=64)
CPU_HALF_PASSES = CPU_PASSES._replace(full=2048)  # each pass rounds the weights, and widens their gradients
GPU_PASSES = PassSizes(full=16384, largest=16384, padding=1024)


def largest_pass(model: nn.Module, sequences: Sequences, limit: int | None) -> int:
    """In tokens, if memory is no obstacle: what the user allows, what the device gains from, and what there is."""
    return min(limit or _sizes(model).largest, _sizes(model).largest, len(sequences) * sequences.longest())


def _sizes(model: nn.Module) -> PassSizes:
    device, dtype = computes_in(model)
    if device.type != "cpu":
        return GPU_PASSES
    return CPU_HALF_PASSES if dtype.itemsize == 2 else CPU_PASSES


def passes_for(
    models: list[nn.Module], sequences: Sequences, max_tokens: int, paired: bool = False, max_entries: float = math.inf
) -> list[list[int]]:
    """Divide entries among passes that suit these models and their device. See `plan_passes`."""
    sizes = _sizes(models[0])
    pack_to = sizes.full if all(map(kernel_for, models)) else None
    return plan_passes(sequences, max_tokens, paired, sizes.padding, pack_to, max_entries)


def plan_passes(
    sequences: Sequences,
    max_tokens: int,
    paired: bool = False,
    max_padding: float = math.inf,
    pack_to: int | None = None,
    max_entries: float = math.inf,
) -> list[list[int]]:
    """Divide entries among passes of at most `max_tokens` tokens, padding included, keeping each prompt's together.

    An entry that exceeds the cap by itself gets a pass of its own.

    Args:
        paired: Entries `i` and `i + n/2` stay in one pass, and only the first is listed.
        max_padding: A prompt that would need more pad tokens opens a new pass.
        pack_to: The passes will be packed, and take a further prompt only while they stay within this many tokens.
        max_entries: The most that a pass lists.
    """
    count, packed = len(sequences) // 2 if paired else len(sequences), pack_to is not None

    opening = len(shared_opening(list(set(sequences.prompts)))) if packed and count else 0  # once in each pass

    def parts(entries: list[int]) -> Iterator[_Part]:
        rows = group_entries(sequences.select(both_sides(entries, count) if paired else entries), packed)
        width, height = (sum(map(len, rows)), 1) if packed else (max(map(len, rows)), len(rows))
        if len(entries) == 1 or (width * height <= max_tokens and len(entries) <= max_entries):
            yield _Part(width - opening * len(rows), height, entries)
        else:
            yield from parts(entries[: len(entries) // 2])
            yield from parts(entries[len(entries) // 2 :])

    groups = defaultdict(list)
    for entry in range(count):
        groups[sequences.prompts[entry]].append(entry)
    widest_first = sorted((part for group in groups.values() for part in parts(group)), key=lambda part: -part.width)
    if pack_to is not None:
        return _fill_packed(widest_first, min(pack_to, max_tokens) - opening, max_entries)
    return _fill_padded(widest_first, max_tokens, max_padding, max_entries)


class _Part(NamedTuple):
    """Entries of one prompt that fit in a pass."""

    width: int
    height: int
    entries: list[int]


def _fill_packed(widest_first: list[_Part], size: int, max_entries: float) -> list[list[int]]:
    """Open each pass with the widest part left, and add the widest that still fit."""
    waiting, passes = widest_first[::-1], list[list[int]]()
    while waiting:
        first = waiting.pop()
        passes.append(first.entries)
        free = size - first.width
        while fitting := bisect_right(waiting, free, key=lambda part: part.width):
            if len(passes[-1]) + len(waiting[fitting - 1].entries) > max_entries:
                break
            part = waiting.pop(fitting - 1)
            passes[-1] += part.entries
            free -= part.width
    return passes


def _fill_padded(widest_first: list[_Part], max_tokens: int, max_padding: float, max_entries: float) -> list[list[int]]:
    passes: list[list[int]] = []
    pass_width, free_rows = 0, 0
    for width, height, entries in widest_first:
        is_full = height > free_rows or len(passes[-1]) + len(entries) > max_entries
        if is_full or (pass_width - width) * height > max_padding:
            passes.append([])
            pass_width, free_rows = width, max_tokens // width
        passes[-1] += entries
        free_rows -= height
    return passes


def both_sides(pairs: Sequence[int], count: int) -> list[int]:
    """The entries of the given pairs, in a batch of `count` chosen entries followed by `count` rejected ones."""
    return [*pairs, *(pair + count for pair in pairs)]
