"""The shared-prompt forward pass: log-probabilities, values and scores of completions.

Each function takes `Sequences`, computes every distinct prompt once, and returns one row per completion.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn

from trl_tldr.models.inspection import backbone, bare, shares_prompts
from trl_tldr.models.layout import Layout, lay_out, plan_passes
from trl_tldr.models.sequences import Sequences, Tokens, pad_right

Result = TypeVar("Result")

# Keys in a reward model's config.json.
SCORE_OFFSET = "score_offset"  # subtracted from every output
SCORE_SKIPS = "score_skips_token_id"  # the model was trained to score the token before this closing one


class TokenStats(NamedTuple):
    """Each is (entries, time) and zero where the mask is False. Only `logprobs` carries a gradient."""

    logprobs: Tensor
    entropy: Tensor
    is_top1: Tensor
    mean_logit: Tensor


def completion_logits(model: nn.Module, sequences: Sequences, mask: Tensor, multiple_of: int | None = None) -> Tensor:
    """(masked-in tokens, vocabulary) fp32 logits of the completion tokens that the (entries, time) mask selects."""
    layout = _layout(model, sequences, multiple_of)
    places = layout.places[:, :-1][mask[:, : layout.places.shape[1] - 1].to(layout.places.device)]

    def keep_read_states(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        return inputs[0].flatten(0, 1)[places.to(inputs[0].device)][None]

    # Narrowing the head's input, rather than calling the head ourselves, leaves the model's own forward in charge:
    # gradient synchronisation, autocast and any scaling or capping of logits all still happen.
    with bare(model).get_output_embeddings().register_forward_pre_hook(keep_read_states):
        return model(**layout.inputs).logits[0].float()


def token_logprobs(
    model: nn.Module, sequences: Sequences, mask: Tensor, temperature: float = 1.0, multiple_of: int | None = None
) -> Tensor:
    """(entries, time) log-probabilities of the masked-in completion tokens, zero elsewhere."""
    logits = completion_logits(model, sequences, mask, multiple_of)
    targets = _targets(sequences, mask, logits.device)
    return _spread(_log_softmax(logits, temperature).gather(1, targets)[:, 0], mask)


def token_stats(
    model: nn.Module,
    sequences: Sequences,
    mask: Tensor,
    temperature: float = 1.0,
    multiple_of: int | None = None,
    labels: Tensor | None = None,
) -> TokenStats:
    """As `token_logprobs`, with the figures that the trainers log. (entries, time) `labels` replace the tokens."""
    logits = completion_logits(model, sequences, mask, multiple_of)
    targets = _targets(sequences, mask, logits.device) if labels is None else labels[mask][:, None].to(logits.device)
    distribution = _log_softmax(logits, temperature)
    with torch.no_grad():
        entropy = -distribution.exp().mul_(distribution).nansum(1)  # an impossible token gives 0 × −inf
        is_top1 = logits.argmax(1) == targets[:, 0]
        mean_logit = logits.mean(1)
    flat = (distribution.gather(1, targets)[:, 0], entropy, is_top1.float(), mean_logit)
    return TokenStats(*(_spread(values, mask) for values in flat))


def token_values(scorer: nn.Module, sequences: Sequences, multiple_of: int | None = None) -> Tensor:
    """A reward model's or critic's centred output along each completion.

    Returns:
        (entries, longest completion + 1). Column `t` is the output after `t` completion tokens. Past an entry's end
        its last output repeats.
    """
    layout, inner = _layout(scorer, sequences, multiple_of), bare(scorer)

    def values() -> Tensor:
        states = backbone(inner)(**layout.inputs).last_hidden_state.flatten(0, 1)
        return inner.score(states[layout.places.to(states.device)])[..., 0].float()

    return _through_wrapper(scorer, values) - score_offset(scorer)


def scores(scorer: nn.Module, sequences: Sequences, multiple_of: int | None = None) -> Tensor:
    """(entries,) a reward model's centred output at each completion's last token, which is EOS if it has ended."""
    skipped = getattr(getattr(bare(scorer), "config", None), SCORE_SKIPS, None)
    ends = torch.tensor([_length_without(completion, skipped) for completion in sequences.completions])
    values = token_values(scorer, sequences, multiple_of)
    return values.gather(1, ends.to(values.device)[:, None])[:, 0]


def score_offset(scorer: nn.Module) -> float:
    return getattr(getattr(bare(scorer), "config", None), SCORE_OFFSET, 0.0)


@torch.no_grad()
def in_passes(
    function: Callable[[Sequences], Tensor],
    model: nn.Module,
    sequences: Sequences,
    max_tokens: int,
    progress: Callable[[int], object] | None = None,
) -> Tensor:
    """Apply a per-entry function of `model` to any number of entries, in passes of bounded size and in their order."""
    passes = plan_passes(sequences, shares_prompts(model), max_tokens)
    results = []
    for entries in passes:
        results.append(function(sequences.select(entries)))
        if progress is not None:
            progress(len(entries))
    return torch.cat(results)[torch.tensor([entry for entries in passes for entry in entries]).argsort()]


def _layout(model: nn.Module, sequences: Sequences, multiple_of: int | None) -> Layout:
    weight = next(parameter for parameter in backbone(model).parameters() if parameter.is_floating_point())
    autocast = torch.is_autocast_enabled(weight.device.type)
    dtype = torch.get_autocast_dtype(weight.device.type) if autocast else weight.dtype
    return lay_out(sequences, shares_prompts(model), weight.device, dtype, multiple_of)


def _targets(sequences: Sequences, mask: Tensor, device: torch.device) -> Tensor:
    return pad_right(sequences.completions, mask.shape[1])[mask.cpu()][:, None].to(device)


def _log_softmax(logits: Tensor, temperature: float) -> Tensor:
    return (logits if temperature == 1.0 else logits / temperature).log_softmax(1)


def _spread(values: Tensor, mask: Tensor) -> Tensor:
    return values.new_zeros(mask.shape).masked_scatter(mask.to(values.device), values)


def _length_without(completion: Tokens, closing_token: int | None) -> int:
    length = len(completion)
    while length and completion[length - 1] == closing_token:
        length -= 1
    return length


def _through_wrapper(model: nn.Module, function: Callable[[], Result]) -> Result:
    """Run `function` as the model's forward. Calling a submodule directly would skip DDP's gradient sync."""
    inner = extract_model_from_parallel(model, keep_torch_compile=False)
    if inner is model:
        return function()
    forward = inner.forward
    inner.forward = lambda _: function()
    try:
        return model(None)  # DDP needs at least one argument
    finally:
        inner.forward = forward
