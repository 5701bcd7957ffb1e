"""How sequences are laid out in the rows of a forward pass, and divided among passes.

A shared row is `prompt, completion 1, completion 2, ...`. Each completion restarts its positions at the end of the
prompt and attends to the prompt and to itself, so it sees exactly what it would see in a row of its own. A pass's rows
are either packed end to end, or padded to one width.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trl_tldr.models.compute.attention import Block, PackedMask, shared_prompt_mask
from trl_tldr.models.devices import send
from trl_tldr.models.sequences import Sequences, Tokens, pad_right

DEFAULT_TOKENS_PER_PASS = 4096
COMPLETION_TOKENS_PER_BLOCK = 192  # more would waste attention on one another, fewer would copy the prompt more often


@dataclass(frozen=True)
class Row:
    prompt: Tokens
    completions: dict[Tokens, list[int]]  # each distinct completion, with the entries that hold it

    def __len__(self) -> int:
        return len(self.prompt) + sum(map(len, self.completions))


@dataclass(frozen=True)
class Layout:
    """A model's inputs, and where each entry's states will be in its output.

    Attributes:
        inputs: Keyword arguments for the model.
        places: (entries, longest completion + 1) indices into the output, flattened over rows and time, on the CPU.
            Column `t` is the state after `t` completion tokens, so column 0 is the prompt's last. Past an entry's
            end, its last place repeats.
        share: Whether the model can share prompts, and so is a plain decoder without dropout.
    """

    inputs: dict[str, Any]
    places: Tensor
    share: bool


def arrange_rows(sequences: Sequences, share: bool) -> list[Row]:
    """One row per prompt with `share`, else one per entry."""
    rows: dict[Tokens | int, Row] = {}
    for entry, (prompt, completion) in enumerate(zip(sequences.prompts, sequences.completions, strict=True)):
        # Attention costs the square of a row's width, which a prompt far shorter than its completions cannot repay.
        key = prompt if share and 4 * len(prompt) >= len(completion) else entry
        rows.setdefault(key, Row(prompt, {})).completions.setdefault(completion, []).append(entry)
    return list(rows.values())


def lay_out(
    sequences: Sequences,
    share: bool,
    device: torch.device,
    dtype: torch.dtype,
    multiple_of: int | None = None,
    pack: bool = False,
) -> Layout:
    """Build the inputs of one pass. Without `share` they are the plain right-padded batch."""
    rows = arrange_rows(sequences, share)
    lines = [rows] if pack else [[row] for row in rows]
    width = max(sum(map(len, line)) for line in lines)
    width += -width % (multiple_of or 1)
    tokens: list[list[int]] = [[] for _ in lines]
    positions: list[list[int]] = [[] for _ in lines]
    starts = [(0, 0)] * len(sequences)  # the prompt's last place, the completion's first
    for number, row in ((number, row) for number, line in enumerate(lines) for row in line):
        tokens[number] += row.prompt
        positions[number] += range(len(row.prompt))
        prompt_end = number * width + len(tokens[number]) - 1
        for completion, entries in row.completions.items():
            for entry in entries:
                starts[entry] = (prompt_end, number * width + len(tokens[number]))
            tokens[number] += completion
            positions[number] += range(len(row.prompt), len(row.prompt) + len(completion))

    inputs = {"input_ids": send(pad_right(tokens, width), device), "use_cache": False}
    if pack or any(len(row.completions) > 1 for row in rows):
        inputs["position_ids"] = send(pad_right(positions, width), device)
        inputs["attention_mask"] = (_packed_mask if pack else _padded_mask)(rows, width, device, dtype)
    elif not share:  # a model that can share is causal, so right padding needs no mask and takes the fastest kernel
        inputs["attention_mask"] = send(pad_right([[1] * len(row) for row in rows], width), device)

    lengths, (prompt_ends, firsts) = sequences.lengths()[:, None], torch.tensor(starts).split(1, dim=1)
    steps = torch.arange(int(lengths.max()) + 1).minimum(lengths)
    return Layout(inputs, torch.where(steps == 0, prompt_ends, firsts + steps - 1), share)


def _segments(*parts: Tokens) -> list[int]:
    return [number for number, part in enumerate(parts) for _ in part]


def _padded_mask(rows: list[Row], width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    segments = pad_right([_segments(row.prompt, *row.completions) for row in rows], width, fill=-1)
    return shared_prompt_mask(send(segments, device), dtype)


def _packed_mask(rows: list[Row], width: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    blocks = []
    for row in rows:
        if len(row.completions) == 1:
            blocks.append(Block(len(row)))
            continue
        prompt = len(blocks)
        blocks.append(Block(len(row.prompt)))
        runs: list[list[Tokens]] = []
        for completion in filter(None, row.completions):
            if not runs or sum(map(len, runs[-1])) + len(completion) > COMPLETION_TOKENS_PER_BLOCK:
                runs.append([])
            runs[-1].append(completion)
        for run in runs:
            segments, length = send(torch.tensor([_segments(row.prompt, *run)]), device), sum(map(len, run))
            blocks.append(Block(length, prompt, shared_prompt_mask(segments, dtype, queries=length)))
    if padding := width - sum(map(len, rows)):
        blocks.append(Block(padding))
    return PackedMask.of(blocks, device, dtype)


def plan_passes(
    sequences: Sequences,
    share: bool,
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
    count = len(sequences) // 2 if paired else len(sequences)

    def parts(entries: list[int]) -> Iterator[_Part]:
        rows = arrange_rows(sequences.select(both_sides(entries, count) if paired else entries), share)
        width, height = (max(map(len, rows)), len(rows)) if pack_to is None else (sum(map(len, rows)), 1)
        if len(entries) == 1 or (width * height <= max_tokens and len(entries) <= max_entries):
            yield _Part(width, height, rows[0].prompt, entries)
        else:
            yield from parts(entries[: len(entries) // 2])
            yield from parts(entries[len(entries) // 2 :])

    groups = defaultdict(list)
    for entry in range(count):
        groups[sequences.prompts[entry]].append(entry)
    widest_first = sorted((part for group in groups.values() for part in parts(group)), key=lambda part: -part.width)
    if pack_to is not None:
        return _fill_packed(widest_first, min(pack_to, max_tokens), max_entries)
    return _fill_padded(widest_first, max_tokens, max_padding, max_entries)


class _Part(NamedTuple):
    """Entries of one prompt that fit in a pass."""

    width: int
    height: int
    prompt: Tokens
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
    pass_width, free_rows, prompts = 0, 0, set[Tokens]()
    for width, height, prompt, entries in widest_first:
        is_full = height > free_rows or len(passes[-1]) + len(entries) > max_entries
        # Two parts of a split group must not meet, or they would merge into one wide row again.
        if is_full or prompt in prompts or (pass_width - width) * height > max_padding:
            passes.append([])
            pass_width, free_rows, prompts = width, max_tokens // width, set()
        passes[-1] += entries
        prompts.add(prompt)
        free_rows -= height
    return passes


def both_sides(pairs: Sequence[int], count: int) -> list[int]:
    """The entries of the given pairs, in a batch of `count` chosen entries followed by `count` rejected ones."""
    return [*pairs, *(pair + count for pair in pairs)]
