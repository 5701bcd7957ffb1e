"""Work that a forward pass can leave out. Whether a model allows it is found by trying, not from its architecture."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from trl_tldr.models.devices import send
from trl_tldr.models.inspection import evaluation_mode

Answer = TypeVar("Answer")


def _once_per_model(probe: Callable[[Any, Tensor], Answer]) -> Callable[[Any], Answer]:
    answers: WeakKeyDictionary[nn.Module, Answer] = WeakKeyDictionary()

    @wraps(probe)
    def cached(model: Any) -> Answer:
        if model not in answers:
            with torch.no_grad(), evaluation_mode(model):
                answers[model] = probe(model, torch.zeros(1, 1, dtype=torch.long, device=model.device))
            torch.clear_autocast_cache()  # it would hand the next pass weights that were cast without a gradient
        return answers[model]

    return cached


@_once_per_model
def has_plain_head(model: Any, token: Tensor) -> bool:
    """Whether the logits are one linear map of the head's input: not adapted, offloaded, scaled or capped."""
    head = model.get_output_embeddings()
    if type(head) is not nn.Linear or hasattr(head, "_hf_hook"):
        return False
    planted = torch.linspace(-100, 100, head.out_features, device=head.weight.device).round()[None, None]
    with head.register_forward_hook(lambda *_: planted.clone()):
        return torch.equal(model(input_ids=token, use_cache=False).logits.float(), planted)


@_once_per_model
def _last_layer_name(body: Any, token: Tensor) -> str | None:
    """The layer that runs last, if it runs once and has an `mlp` that takes and returns just the states."""
    calls: list[tuple[str, bool]] = []

    def note(name: str) -> Callable[..., None]:
        return lambda _, inputs, output: calls.append(
            (name, len(inputs) == 1 and isinstance(output, Tensor) and inputs[0].dim() == output.dim() == 3)
        )

    layers = {name: layer for name, layer in body.named_modules() if isinstance(layer, GradientCheckpointingLayer)}
    if not layers or not all(isinstance(getattr(layer, "mlp", None), nn.Module) for layer in layers.values()):
        return None
    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.mlp.register_forward_hook(note(name)))
        body(input_ids=token, use_cache=False)
    name, is_plain = calls[-1] if calls else (None, False)
    return name if is_plain and calls.count(calls[-1]) == 1 else None


@contextmanager
def last_mlp_only_at(body: Any, places: Tensor) -> Iterator[None]:
    """Run the last layer's MLP only at these distinct flat places. No later attention reads it at the others."""
    name = _last_layer_name(body)
    if name is None:
        yield
        return
    layer, shapes = body.get_submodule(name), []

    def narrow(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        shapes.append(inputs[0].shape[:2])
        return inputs[0].flatten(0, 1)[send(places, inputs[0].device)][None]

    def widen(_: nn.Module, __: tuple[Tensor], output: Tensor) -> Tensor:
        blank = output.new_zeros(shapes[0].numel(), output.shape[2])
        return blank.index_copy_(0, send(places, output.device), output[0]).unflatten(0, shapes[0])

    # Recomputed later, the layer would run without these hooks. Its activations are the first that the backward pass
    # needs, so checkpointing it lowers no peak.
    checkpointed, layer.gradient_checkpointing = layer.gradient_checkpointing, False
    try:
        with layer.mlp.register_forward_pre_hook(narrow), layer.mlp.register_forward_hook(widen):
            yield
    finally:
        layer.gradient_checkpointing = checkpointed


def sparse_embedding_gradient(body: Any) -> AbstractContextManager[Any]:
    """Add a pass's embedding gradient row by row. On a CPU, a fresh table for each pass costs a small model 10%."""
    table = body.get_input_embeddings()
    is_plain = type(table) is nn.Embedding and table.max_norm is None and not table.scale_grad_by_freq
    if not (is_plain and table.weight.is_cpu and table.weight.requires_grad and torch.is_grad_enabled()):
        return nullcontext()

    def look_up(_: nn.Module, inputs: tuple[Tensor], __: Tensor) -> Tensor:
        tokens, places = inputs[0].unique(return_inverse=True)
        return nn.functional.embedding(places, _Rows.apply(table.weight, tokens, table.padding_idx))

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
