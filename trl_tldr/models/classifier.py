"""A score head as a pairwise classifier: one row holds a prompt and both answers, and gives a logit for each choice.

The row is the prompt, then each answer with an EOS after it, and then one more EOS if ties are a choice. The head's
output at each EOS is that choice's logit. Read only at the end, a small model learns little but which answer is longer.
"""

from typing import Any

import torch
from torch import Tensor, nn

from trl_tldr.data.tokens import TextEncoder
from trl_tldr.models.compute.forward import token_values
from trl_tldr.models.devices import send
from trl_tldr.models.sequences import Sequences, Tokens

JUDGE_FORMAT = "judge_format"  # in the model's config: the arguments of its `PairFormat`


class PairFormat:
    """Plain text, whatever chat template the tokenizer has. A conversation is its transcript."""

    def __init__(self, tokenizer: Any, prompt_tokens: int, has_ties: bool) -> None:
        self.prompt_tokens, self.has_ties = prompt_tokens, has_ties
        self._encoder, self._eos = TextEncoder(tokenizer), tokenizer.eos_token_id

    @property
    def settings(self) -> dict[str, Any]:
        return {"prompt_tokens": self.prompt_tokens, "has_ties": self.has_ties}

    def prompt(self, text: str) -> tuple[Tokens, bool]:
        """Its ids, and whether it was too long. It then loses its middle."""
        [ids] = self._encoder.prompts([text.strip() + "\n"])
        lost, half = max(len(ids) - self.prompt_tokens, 0), self.prompt_tokens // 2
        return (*ids[:half], *ids[half + lost :]), lost > 0

    def answers(self, first: str, second: str) -> Tokens:
        texts = self._encoder.continuations(["\n"] * 2, [f" {answer.strip()}" for answer in (first, second)])
        one, other = ([token for token in ids if token != self._eos] for ids in texts)  # it may be the unknown token
        ending = (self._eos, self._eos) if self.has_ties else (self._eos,)
        return (*one, self._eos, *other, *ending)


def choice_logits(scorer: nn.Module, sequences: Sequences, eos: int, multiple_of: int | None = None) -> Tensor:
    """(entries, choices) for first, second and perhaps tie, where each completion is from `PairFormat.answers`."""
    ends = [[at for at, token in enumerate(answers, 1) if token == eos] for answers in sequences.completions]
    outputs = token_values(scorer, sequences, multiple_of)
    return outputs.gather(1, send(torch.tensor(ends), outputs.device))
