"""How sequences are laid out in a forward pass.

A packed pass is one row: `prompt, completion 1, completion 2, next prompt, ...`. Each completion restarts its positions
at the end of its prompt and attends to that prompt and to itself, so it sees exactly what it would see alone. A long
opening that all the prompts share, such as a description of tools, comes first and only once. The
plain pass, for a model that cannot be packed, is a right-padded row for each entry.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trl_tldr.data.tokens import common_prefix
from trl_tldr.models.compute.attention import KEYWORD, AttentionParams
from trl_tldr.models.devices import send
from trl_tldr.models.sequences import Sequences, Tokens, pad_right

LEAST_OPENING = 64  # tokens. A shorter one would not repay the gathering of keys


class Packing(NamedTuple):
    """Who sees whom in a packed row, which is a series of spans. A span's keys are its parent's and then its own.

    Attributes:
        query_offsets: (spans + 1,) int32, where each span starts in the row.
        key_offsets: (spans + 1,) int32, where each span's keys start in `key_index`.
        key_index: (keys,) the index of each key in the row. None if no prompt is shared, so that it is the row itself.
        longest_query: No span is longer.
        longest_key: No span has more keys.
        spans: (2 · spans,) on the host: each one's length, and the number of the span that it follows or −1.
    """

    query_offsets: Tensor
    key_offsets: Tensor
    key_index: Tensor | None
    longest_query: int
    longest_key: int
    spans: Tensor


Kernel = Callable[[Packing, Tensor, Tensor, Tensor, AttentionParams], Tensor]


@dataclass(frozen=True)
class Layout:
    """A model's inputs, and where each entry's states will be in its output.

    Attributes:
        inputs: Keyword arguments for the model.
        token_indices: (entries, longest completion + 1) into the output, flattened over rows and time, on the CPU.
            Column `t` is the state after `t` completion tokens, so column 0 is the prompt's last. Past an entry's
            end, its last index repeats.
        attended: How many pairs of a token and a token that it sees there are.
        opening: The number of tokens at the start of a packed row, with which every prompt begins.
    """

    inputs: dict[str, Any]
    token_indices: Tensor
    attended: int = 0
    opening: int = 0

    @property
    def is_packed(self) -> bool:
        return KEYWORD in self.inputs


@dataclass(frozen=True)
class Group:
    prompt: Tokens
    completions: dict[Tokens, list[int]]  # each distinct completion, with the entries that hold it

    def __len__(self) -> int:
        return len(self.prompt) + sum(map(len, self.completions))


def group_entries(sequences: Sequences, share: bool) -> list[Group]:
    """One group per prompt with `share`, else one per entry."""
    groups: dict[Any, Group] = {}
    for entry, (prompt, completion) in enumerate(zip(sequences.prompts, sequences.completions, strict=True)):
        # A prompt far shorter than its completion would not repay the gathering of keys.
        key = prompt if 4 * len(prompt) >= len(completion) else (prompt, completion)
        groups.setdefault(key if share else entry, Group(prompt, {})).completions.setdefault(completion, []).append(
            entry
        )
    return list(groups.values())


def lay_out(
    sequences: Sequences, kernel: Kernel | None, device: torch.device, multiple_of: int | None = None
) -> Layout:
    """Build the inputs of one pass: packed for `kernel`, or without one padded."""
    if kernel is None:
        return _padded(sequences, device, multiple_of or 1)
    groups = group_entries(sequences, share=True)
    tokens = list(shared_opening([group.prompt for group in groups]))
    opening, root = len(tokens), 0 if tokens else -1
    spans = [(opening, -1)] if opening else []
    starts = [(0, 0)] * len(sequences)
    for group in groups:
        tokens += group.prompt[opening:]
        prompt_end = len(tokens) - 1
        for completion, entries in group.completions.items():
            for entry in entries:
                starts[entry] = (prompt_end, len(tokens))
            tokens += completion
        lengths = [len(completion) for completion in group.completions if completion]
        if len(lengths) > 1:
            spans += [(len(group.prompt) - opening, root), *((length, len(spans)) for length in lengths)]
        else:
            spans.append((len(group) - opening, root))
    if padding := -len(tokens) % (multiple_of or 1):
        tokens += [0] * padding
        spans.append((padding, -1))

    seen = [sum(spans[earlier][0] for earlier in before) for before in spans_before(spans)]
    positions = np.concatenate([np.arange(first, first + size) for first, (size, _) in zip(seen, spans, strict=True)])
    inputs = {
        "input_ids": send(torch.from_numpy(np.array([tokens], dtype=np.int64)), device),
        "position_ids": send(torch.from_numpy(positions).long()[None], device),
        "use_cache": False,
        KEYWORD: partial(kernel, packing_of(spans, device)),
    }
    return Layout(inputs, _token_indices(sequences, starts), int(positions.sum()) + len(positions), opening)


def shared_opening(prompts: list[Tokens]) -> Sequence[int]:
    """What several prompts begin with, if it is long. Each keeps a token of its own."""
    opening = common_prefix(min(prompts), max(prompts))[: min(map(len, prompts)) - 1]
    return opening if len(prompts) > 1 and len(opening) >= LEAST_OPENING else ()


def spans_before(spans: Sequence[Sequence[int]]) -> list[list[int]]:
    """For each span, the numbers of the earlier ones that it sees, in order."""
    before: list[list[int]] = []
    for _, parent in spans:
        before.append([] if parent < 0 else [*before[parent], parent])
    return before


def packing_of(spans: list[tuple[int, int]], device: torch.device) -> Packing:
    """From each span's length, and the number of the span that it follows or −1."""
    lengths = [length for length, _ in spans]
    starts = list(accumulate(lengths, initial=0))
    seen = [[*before, own] for own, before in enumerate(spans_before(spans))]
    key_lengths = [sum(lengths[span] for span in parts) for parts in seen]
    key_index = None
    if key_lengths != lengths:
        token_indices = np.concatenate([np.arange(starts[span], starts[span + 1]) for parts in seen for span in parts])
        key_index = send(torch.from_numpy(token_indices).long(), device)
    offsets = (torch.tensor(list(accumulate(sizes, initial=0)), dtype=torch.int32) for sizes in (lengths, key_lengths))
    query_offsets, key_offsets = (send(on_host, device) for on_host in offsets)
    longest = max(*lengths, 2), max(*key_lengths, 2)  # a compiler would take 1 for a constant
    return Packing(query_offsets, key_offsets, key_index, *longest, torch.tensor(spans).flatten())


def _padded(sequences: Sequences, device: torch.device, multiple_of: int) -> Layout:
    rows = [prompt + completion for prompt, completion in zip(sequences.prompts, sequences.completions, strict=True)]
    width = max(map(len, rows))
    width += -width % multiple_of
    inputs = {
        "input_ids": send(pad_right(rows, width), device),
        "attention_mask": send(pad_right([[1] * len(row) for row in rows], width), device),
        "use_cache": False,
    }
    firsts = (number * width + len(prompt) for number, prompt in enumerate(sequences.prompts))
    token_indices = _token_indices(sequences, [(first - 1, first) for first in firsts])
    return Layout(inputs, token_indices, sum(len(row) * (len(row) + 1) // 2 for row in rows))


def _token_indices(sequences: Sequences, starts: list[tuple[int, int]]) -> Tensor:
    """From the index of each entry's last prompt token, and of its first completion token."""
    lengths, (prompt_ends, firsts) = sequences.lengths()[:, None], torch.tensor(starts).split(1, dim=1)
    steps = torch.arange(int(lengths.max()) + 1).minimum(lengths)
    return torch.where(steps == 0, prompt_ends, firsts + steps - 1)
