"""How sequences are laid out in the rows of a forward pass, and divided among passes.

A shared row is `prompt, completion 1, completion 2, ...`. Each completion restarts its positions at the end of the
prompt and attends to the prompt and to itself, so it sees exactly what it would see in a row of its own.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trl_tldr.models.sequences import Sequences, Tokens, pad_right

DEFAULT_TOKENS_PER_PASS = 4096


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
    sequences: Sequences, share: bool, device: torch.device, dtype: torch.dtype, multiple_of: int | None = None
) -> Layout:
    """Build the inputs of one pass. Without `share` they are the plain right-padded batch."""
    rows = arrange_rows(sequences, share)
    width = max(map(len, rows))
    width += -width % (multiple_of or 1)
    tokens, positions, segments = [], [], []
    starts = torch.zeros(len(sequences), 2, dtype=torch.long)  # the prompt's last place, the completion's first
    for number, row in enumerate(rows):
        tokens.append(list(row.prompt))
        positions.append(list(range(len(row.prompt))))
        segments.append([0] * len(row.prompt))
        for segment, (completion, entries) in enumerate(row.completions.items(), start=1):
            starts[entries] = number * width + torch.tensor([len(row.prompt) - 1, len(tokens[-1])])
            tokens[-1] += completion
            positions[-1] += range(len(row.prompt), len(row.prompt) + len(completion))
            segments[-1] += [segment] * len(completion)

    inputs = {"input_ids": pad_right(tokens, width).to(device), "use_cache": False}
    segment_ids = pad_right(segments, width, fill=-1).to(device)
    if any(len(row.completions) > 1 for row in rows):
        inputs["position_ids"] = pad_right(positions, width).to(device)
        inputs["attention_mask"] = shared_prompt_mask(segment_ids, dtype)
    elif not share:  # a model that can share is causal, so right padding needs no mask and takes the fastest kernel
        inputs["attention_mask"] = (segment_ids >= 0).long()

    lengths = sequences.lengths()[:, None]
    steps = torch.arange(int(lengths.max()) + 1).minimum(lengths)
    return Layout(inputs, torch.where(steps == 0, starts[:, :1], starts[:, 1:] + steps - 1), share)


def shared_prompt_mask(segments: Tensor, dtype: torch.dtype, queries: int | None = None) -> Tensor:
    """Let a token see earlier tokens of the prompt and of its own segment.

    Args:
        segments: (rows, time) 0 on the prompt, 1, 2, ... on the completions and -1 on padding.
        dtype: Of the activations.
        queries: How many of the last tokens are new, if the others are in a KV cache.

    Returns:
        (rows, 1, queries, time) additive mask. Eager attention would misread a boolean one.
    """
    cached = segments.shape[1] - (queries or segments.shape[1])
    keys = segments[:, None, :]
    visible = ((keys == 0) | (keys == segments[:, cached:, None])).tril(cached)
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)[:, None]


def plan_passes(
    sequences: Sequences, share: bool, max_tokens: int, paired: bool = False, max_padding: float = math.inf
) -> list[list[int]]:
    """Divide entries among passes of at most `max_tokens` tokens, padding included, keeping each prompt's together.

    An entry that exceeds the cap by itself gets a pass of its own. With `paired`, entries `i` and `i + n/2` stay in
    one pass, and only the first is listed. A prompt that would need over `max_padding` pad tokens opens a new pass.
    """
    count = len(sequences) // 2 if paired else len(sequences)

    def blocks(group: list[int]) -> Iterator[tuple[int, int, list[int]]]:
        rows = arrange_rows(sequences.select(both_sides(group, count) if paired else group), share)
        width = max(map(len, rows))
        if len(group) == 1 or width * len(rows) <= max_tokens:
            yield width, len(rows), group
        else:
            yield from blocks(group[: len(group) // 2])
            yield from blocks(group[len(group) // 2 :])

    groups = defaultdict(list)
    for entry in range(count):
        groups[sequences.prompts[entry]].append(entry)
    widest_first = sorted((block for group in groups.values() for block in blocks(group)), key=lambda b: -b[0])

    passes: list[list[int]] = []
    pass_width, free_rows, prompts = 0, 0, set[Tokens]()
    for width, height, entries in widest_first:
        prompt = sequences.prompts[entries[0]]
        # Two parts of a split group must not meet, or they would merge into one wide row again.
        if height > free_rows or prompt in prompts or (pass_width - width) * height > max_padding:
            passes.append([])
            pass_width, free_rows, prompts = width, max_tokens // width, set()
        passes[-1] += entries
        prompts.add(prompt)
        free_rows -= height
    return passes


def both_sides(pairs: Sequence[int], count: int) -> list[int]:
    """The entries of the given pairs, in a batch of `count` chosen entries followed by `count` rejected ones."""
    return [*pairs, *(pair + count for pair in pairs)]
