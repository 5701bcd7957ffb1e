"""CPU stand-ins for the two FlashAttention operators, from their documented contract and as strict about it.

With them registered, the real `varlen_attn` runs on a CPU, and the product takes its CUDA path there.
"""

from contextlib import contextmanager
from itertools import pairwise

import torch


def require_contract(query, key, value, query_offsets, key_offsets, longest_query, longest_key, dropout):
    assert query.dtype in (torch.float16, torch.bfloat16) and query.dtype == key.dtype == value.dtype
    assert query.dim() == 3 and key.shape == value.shape and query.shape[1] % key.shape[1] == 0
    assert query.shape[2] == key.shape[2] <= 256 and query.shape[2] % 8 == 0 and dropout == 0
    assert all(part.stride(2) == 1 for part in (query, key, value))
    assert query_offsets.shape == key_offsets.shape and len(query_offsets) > 1
    for offsets, rows, longest in ((query_offsets, query, longest_query), (key_offsets, key, longest_key)):
        assert offsets.dtype == torch.int32 and offsets.is_contiguous()
        assert (
            offsets[0] == 0
            and offsets[-1] == len(rows)
            and 0 <= offsets.diff().min() <= offsets.diff().max() <= longest
        )


class StandIn:
    """`fault` is "top left", for the causal alignment of SDPA, or "backward", for that in the backward pass only."""

    def __init__(self, fault=None):
        self.fault, self.calls = fault, {"forward": 0, "backward": 0, "decoding": 0}

    def weights(self, query, key, offsets, causal, scale, left, right, used, top_left):
        """For each sequence: its queries, its keys, and their (heads, queries, keys) logits."""
        key = key.float().repeat_interleave(query.shape[1] // key.shape[1], 1)
        for number, (queries, keys) in enumerate(zip(*(pairwise(part.tolist()) for part in offsets), strict=True)):
            if used is not None:
                assert used.dtype == torch.int32 and len(used) == len(offsets[0]) - 1 and used.is_contiguous()
                assert 0 < used[number] <= keys[1] - keys[0]
                keys = keys[0], keys[0] + int(used[number])
            rows, columns = slice(*queries), slice(*keys)
            logits = torch.einsum("qhw,khw->hqk", query[rows].float(), key[columns]) * scale
            _, height, width = logits.shape
            ahead = torch.arange(width) - torch.arange(height)[:, None] - (0 if top_left else width - height)
            most_ahead = 0 if causal else torch.inf if right in (None, -1) else right
            most_behind = torch.inf if left in (None, -1) else left
            yield rows, columns, logits.masked_fill((ahead > most_ahead) | (-ahead > most_behind), -torch.inf)

    def forward(
        self, query, key, value, query_offsets, key_offsets, longest_query, longest_key, dropout, causal, debug, *,
        scale=None, window_size_left=None, window_size_right=None, seqused_k=None, **others,
    ):  # fmt: skip
        require_contract(query, key, value, query_offsets, key_offsets, longest_query, longest_key, dropout)
        assert not debug and all(other is None for other in others.values())
        self.calls["forward" if seqused_k is None else "decoding"] += 1
        output, sums = torch.empty_like(query), torch.empty(query.shape[1], len(query))
        value = value.float().repeat_interleave(query.shape[1] // value.shape[1], 1)
        settings = causal, scale or query.shape[2] ** -0.5, window_size_left, window_size_right, seqused_k
        with torch.autocast("cpu", enabled=False):
            for rows, columns, logits in self.weights(
                query, key, (query_offsets, key_offsets), *settings, self.fault == "top left"
            ):
                output[rows] = torch.einsum("hqk,khw->qhw", logits.softmax(2), value[columns]).to(query.dtype)
                sums[:, rows] = logits.logsumexp(2)
        return output, sums, torch.zeros(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)

    def backward(
        self, upstream, query, key, value, output, sums, query_offsets, key_offsets, longest_query, longest_key,
        dropout, causal, random_state, unused, *, scale=None, window_size_left=None, window_size_right=None,
    ):  # fmt: skip
        require_contract(query, key, value, query_offsets, key_offsets, longest_query, longest_key, dropout)
        assert upstream.dtype == output.dtype == query.dtype and upstream.shape == output.shape == query.shape
        assert sums.dtype == torch.float32 and sums.shape == (query.shape[1], len(query))
        self.calls["backward"] += 1
        per_key, scale = query.shape[1] // key.shape[1], scale or query.shape[2] ** -0.5
        keys, values = (part.float().repeat_interleave(per_key, 1) for part in (key, value))
        to_query, to_key, to_value = (torch.zeros(part.shape) for part in (query, keys, values))
        settings = causal, scale, window_size_left, window_size_right, None, self.fault is not None
        with torch.autocast("cpu", enabled=False):
            for rows, columns, logits in self.weights(query, key, (query_offsets, key_offsets), *settings):
                weights, given = (logits - sums[:, rows, None]).exp(), upstream[rows].float()
                to_weights = torch.einsum("qhw,khw->hqk", given, values[columns])
                to_logits = scale * weights * (to_weights - (weights * to_weights).sum(2, keepdim=True))
                to_query[rows] = torch.einsum("hqk,khw->qhw", to_logits, keys[columns])
                to_key[columns] = torch.einsum("hqk,qhw->khw", to_logits, query[rows].float())
                to_value[columns] = torch.einsum("hqk,qhw->khw", weights, given)
        to_key, to_value = (part.unflatten(1, (-1, per_key)).sum(2) for part in (to_key, to_value))
        return tuple(part.to(query.dtype) for part in (to_query, to_key, to_value))


@contextmanager
def registered(fault=None):
    stand_in, library = StandIn(fault), torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", stand_in.forward, "CPU")
    library.impl("_flash_attention_backward", stand_in.backward, "CPU")
    try:
        yield stand_in
    finally:
        library._destroy()
