"""Work that a forward pass can leave out. Whether a model allows it is found by trying, not from its architecture."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from trl_tldr.models.compute.attention import without_cudnn
from trl_tldr.models.compute.layers import layers_of, running_layers
from trl_tldr.models.devices import send
from trl_tldr.models.inspection import evaluation_mode, once_per_model, unwrap_model
from trl_tldr.models.sharding import is_sharded


@contextmanager
def probing(model: Any) -> Iterator[Tensor]:
    """Around a pass that only looks at how a model is built. Gives one token to run it on."""
    try:
        with torch.no_grad(), evaluation_mode(model), without_cudnn():
            yield torch.zeros(1, 1, dtype=torch.long, device=model.device)
    finally:
        torch.clear_autocast_cache()  # it would hand the next pass weights that were cast without a gradient


def can_bypass_head(model: nn.Module) -> bool:
    return not is_sharded(model) and has_plain_head(unwrap_model(model))


@once_per_model
def has_plain_head(model: Any) -> bool:
    """Whether the logits are one linear map of the head's input: not adapted, offloaded, scaled or capped."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or hasattr(head, "_hf_hook"):
        return False
    planted = torch.linspace(-100, 100, head.out_features, device=head.weight.device).round()[None, None]
    with probing(model) as token, head.register_forward_hook(lambda *_: planted.clone()):
        return torch.equal(model(input_ids=token, use_cache=False).logits.float(), planted)


@once_per_model
def last_layer(backbone: Any) -> nn.Module | None:
    """The layer that runs last, if it runs once and has an `mlp` that takes and returns just the states."""
    calls: list[tuple[nn.Module, bool]] = []

    def note(layer: nn.Module) -> Callable[..., None]:
        return lambda _, inputs, output: calls.append(
            (layer, len(inputs) == 1 and isinstance(output, Tensor) and inputs[0].dim() == output.dim() == 3)
        )

    layers = layers_of(backbone)
    if not layers or not all(isinstance(getattr(layer, "mlp", None), nn.Module) for layer in layers):
        return None
    with probing(backbone) as token, ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.mlp.register_forward_hook(note(layer)))
        backbone(input_ids=token, use_cache=False)
    last, is_plain = calls[-1] if calls else (None, False)
    return last if is_plain and calls.count(calls[-1]) == 1 else None


@contextmanager
def running_for(backbone: Any, token_indices: Tensor) -> Iterator[None]:
    """Around a packed pass whose output is read only at these distinct flat indices, given on the host.

    The last layer's MLP runs only there, since no later attention reads it at the others. That layer is not
    checkpointed, which would lower no peak: its activations are the first that the backward pass needs.
    """
    layer: Any = last_layer(backbone)
    seen = []

    def narrow(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        seen.append((inputs[0].shape[1], send(token_indices, inputs[0].device)))
        return inputs[0].index_select(1, seen[0][1])

    def widen(_: nn.Module, __: tuple[Tensor], output: Tensor) -> Tensor:
        tokens, read = seen[0]
        return output.new_zeros(1, tokens, output.shape[2]).index_copy_(1, read.to(output.device), output)

    with running_layers(backbone, True, layer), sparse_embedding_gradient(backbone), ExitStack() as hooks:
        if layer is not None:
            hooks.enter_context(layer.mlp.register_forward_pre_hook(narrow))
            hooks.enter_context(layer.mlp.register_forward_hook(widen))
        yield


def sparse_embedding_gradient(backbone: Any) -> AbstractContextManager[Any]:
    """Add a pass's embedding gradient row by row. On a CPU, a fresh table for each pass costs a small model 10%."""
    table = backbone.get_input_embeddings()
    is_plain = type(table) is nn.Embedding and table.max_norm is None and not table.scale_grad_by_freq
    if not (is_plain and table.weight.is_cpu and table.weight.requires_grad and torch.is_grad_enabled()):
        return nullcontext()

    def look_up(_: nn.Module, inputs: tuple[Tensor], __: Tensor) -> Tensor:
        tokens, rows = inputs[0].unique(return_inverse=True)
        return nn.functional.embedding(rows, _Rows.apply(table.weight, tokens, table.padding_idx))

    return table.register_forward_hook(look_up, prepend=True)


class _Rows(torch.autograd.Function):
    """`weight[tokens]` for distinct tokens. The gradient is sparse only where there is a dense one to add it to."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, tokens: Tensor, untrained_token: int | None) -> Tensor:
        ctx.weight, ctx.tokens = weight, tokens
        ctx.trained = tokens != (-1 if untrained_token is None else untrained_token)
        return weight[tokens]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        rows = ctx.tokens[ctx.trained][None], upstream[ctx.trained]
        gradient = torch.sparse_coo_tensor(*rows, ctx.weight.shape, check_invariants=False, is_coalesced=True)
        return gradient.to_dense() if ctx.weight.grad is None else gradient, None, None
