"""What a language model makes of given completions."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from trl_tldr.models.compute.forward import completion_logits, token_logprobs
from trl_tldr.models.scoring import measure_all
from trl_tldr.models.sequences import Sequences, pad_right
from trl_tldr.rollouts.episode import Episode, sequences_of

Masks = Sequence[Sequence[int]]  # for each token of each completion


def completion_logprobs(
    model: nn.Module, sequences: Sequences, max_tokens: int | None, title: str | None
) -> list[float]:
    """Each completion's log-probability."""
    return measure_all(
        lambda part: token_logprobs(model, part, part.mask()).sum(1), model, sequences, max_tokens, title
    )


def summary_loss(model: nn.Module, sequences: Sequences, title: str | None = None, masks: Masks | None = None) -> float:
    """Nats per completion token, EOS included and the prompt left out. `masks` leave out others, as of a tool."""
    mask_of = Sequences.mask if masks is None else _by_entry(sequences, masks)
    sums = measure_all(lambda part: token_logprobs(model, part, mask_of(part)).sum(1), model, sequences, None, title)
    return -sum(sums) / mask_of(sequences).sum().item()


def _by_entry(sequences: Sequences, masks: Masks) -> Callable[[Sequences], Tensor]:
    """Gives the (entries, time) mask of any part of these sequences."""
    known = dict(zip(zip(sequences.prompts, sequences.completions, strict=True), masks, strict=True))
    return lambda part: pad_right([known[ids] for ids in zip(part.prompts, part.completions, strict=True)]).bool()


def eos_loss(model: nn.Module, sequences: Sequences, eos_token_id: int, count: int = 8) -> float:
    """The mean loss of EOS where the first few completions end."""
    rows = zip(sequences.prompts[:count], sequences.completions[:count], strict=True)
    texts = [prompt + tuple(token for token in completion if token != eos_token_id) for prompt, completion in rows]
    return summary_loss(model, Sequences.of(texts, [[eos_token_id]] * len(texts)))


def kl_to_reference(
    policy: nn.Module,
    reference: nn.Module,
    episodes: Sequence[Episode],
    temperature: float,
    max_tokens: int | None,
    title: str | None,
    vocabulary_size: int | None = None,
) -> list[float]:
    """For each episode, KL(policy ‖ reference) summed over the places where the policy wrote. It is exact there."""
    sequences = sequences_of(episodes)
    mask_of = _by_entry(sequences, [episode.loss_mask for episode in episodes])

    def divergence(part: Sequences) -> Tensor:
        mask = mask_of(part)
        ours, theirs = (
            (completion_logits(model, part, mask)[:, :vocabulary_size] / temperature).log_softmax(1)
            for model in (policy, reference)
        )
        shared = min(ours.shape[1], theirs.shape[1])  # models of one tokenizer may pad their vocabularies differently
        per_token = (ours[:, :shared].exp() * (ours[:, :shared] - theirs[:, :shared])).nansum(1)
        return torch.stack([tokens.sum() for tokens in per_token.split(mask.sum(1).tolist())])

    return measure_all(divergence, policy, sequences, max_tokens, title)
