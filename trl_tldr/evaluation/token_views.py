"""What a reward model or critic says along a response, and how its score depends on the side that is padded."""

from typing import Any

import torch
from torch import nn

from trl_tldr.models.compute.forward import head_outputs, in_passes, token_values
from trl_tldr.models.inspection import backbone_of, computes_in, evaluation_mode, unwrap_model
from trl_tldr.models.sequences import Sequences, Tokens

PAD_TOKENS = 32


def token_texts(tokenizer: Any, tokens: Tokens) -> list[str]:
    """Each token's text. A character that spans several tokens goes to the last of them."""
    texts, shown = [], ""
    for end in range(1, len(tokens) + 1):
        so_far = tokenizer.decode(list(tokens[:end]))
        so_far = so_far.rstrip("\ufffd") if end < len(tokens) else so_far
        texts.append(so_far[len(shown) :])
        shown = max(shown, so_far, key=len)
    return texts


def outputs_by_token(scorer: nn.Module, sequences: Sequences, max_tokens: int | None) -> list[list[float]]:
    """The centred output after each completion token. A reward model was trained only at the last."""
    lengths = sequences.lengths().tolist()

    def outputs(part: Sequences) -> torch.Tensor:
        values = token_values(scorer, part)[:, 1:]
        return nn.functional.pad(values, (0, max(lengths) - values.shape[1]))

    with evaluation_mode(scorer):
        rows = in_passes(outputs, scorer, sequences, max_tokens).tolist()
    return [row[:length] for row, length in zip(rows, lengths, strict=True)]


@torch.no_grad()
def padding_gaps(scorer: nn.Module, sequences: Sequences) -> list[float]:
    """Each text's score with padding on its left, minus that with padding on its right.

    As in the paper's code, and unlike anywhere else here, the model gets no position ids, so left padding shifts them.
    """
    device, limit = computes_in(scorer)[0], getattr(unwrap_model(scorer).config, "max_position_embeddings", None)

    def score(tokens: Tokens, left: int, right: int) -> float:
        ids, mask = (
            torch.tensor([[*[0] * left, *row, *[0] * right]], device=device) for row in (tokens, [1] * len(tokens))
        )
        states = backbone_of(scorer)(input_ids=ids, attention_mask=mask, use_cache=False).last_hidden_state
        return head_outputs(scorer, states[:, left + len(tokens) - 1]).item()

    gaps = []
    with evaluation_mode(scorer):
        for tokens in (prompt + rest for prompt, rest in zip(sequences.prompts, sequences.completions, strict=True)):
            pads = PAD_TOKENS if limit is None else max(min(PAD_TOKENS, limit - len(tokens)), 0)
            gaps.append(score(tokens, pads, 0) - score(tokens, 0, pads))
    return gaps
